"""The scikit-learn interface: validate parameters, call a training function, publish attributes."""

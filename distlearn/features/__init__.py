"""Feature maps, as scikit-learn transformers and as operators for linear models."""

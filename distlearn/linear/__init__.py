"""Training of a linear model on a feature map. `fit.py` shows the whole algorithm."""

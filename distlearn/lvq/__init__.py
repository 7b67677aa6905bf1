"""Training of learning vector quantization. `fit.py` shows the whole algorithm."""

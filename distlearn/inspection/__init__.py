"""Scores, importances and uncertainty of fitted models."""

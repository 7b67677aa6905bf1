"""Fourier features that are learned from the targets."""

from distlearn.feature_learning.transformer import AdaptiveFourier

__all__ = ["AdaptiveFourier"]

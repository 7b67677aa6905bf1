"""Model files: plain arrays and JSON, which run no code when they are loaded."""

from distlearn.persistence.archive import load, save

__all__ = ["load", "save"]

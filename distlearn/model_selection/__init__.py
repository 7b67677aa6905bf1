"""A cross-validated grid search whose candidates share their reads of the data."""

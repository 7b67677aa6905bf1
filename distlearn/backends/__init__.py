"""Computation on one block of rows: plain specifications, and the kernels that compile them."""

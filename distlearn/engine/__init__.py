"""Runs functions over blocks of rows, on a Dask cluster or on local threads."""

"""Storage formats: Zarr, Parquet and plain files."""

"""Read and write Zarr arrays."""

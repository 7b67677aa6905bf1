"""`python -m benchmarks`. Start reading at `cases/__init__.py`."""

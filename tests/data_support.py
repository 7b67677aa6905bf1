"""Helpers for the tests of datasets and storage."""

import dask
import numpy as np
import zarr

import distlearn as dl
from distlearn.data.block import concatenate_blocks
from distlearn.data.dataset import BlockedDataset
from distlearn.engine.engine import Engine
from distlearn.engine.reduction import Reduction

TABLE = np.random.default_rng(0).normal(size=(250, 6)).astype(np.float32)


def create_zarr_array(path, data=TABLE, **options):
    """Write `data` with Zarr itself, as another program would, and return `path`."""
    zarr.create_array(path, data=data, **options)
    return path


def load_block(*arrays, **options):
    """Return X, y and the sample weights as one block, as a fit receives them."""
    with Engine(BlockedDataset(*arrays, **options), reused=False) as engine:
        return engine.reduce(
            Reduction("concatenate_blocks/1", concatenate_blocks, concatenate_blocks)
        )


def build_regressor():
    return dl.RandomFeatureRegressor(dl.RandomFourier(16), alpha=1e-3, random_state=0)


def build_classifier():
    return dl.RandomFeatureClassifier(dl.RandomFourier(16), alpha=1e-3, random_state=0)


def forbid_computation():
    """Return a context in which computing a Dask collection fails the test."""

    def reject_graph(*_, **__):
        raise AssertionError("A Dask collection was computed.")

    return dask.config.set(scheduler=reject_graph)


def record_chunk_reads(array, row_counts):
    """Return a Dask array that appends each computed chunk's length to `row_counts`."""

    def record_chunk(chunk):
        row_counts.append(len(chunk))
        return chunk

    return array.map_blocks(record_chunk, meta=array)


def read_files(directory):
    """Return the contents of the files below `directory`, by relative path."""
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}

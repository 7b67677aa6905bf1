"""The CPU time to read a whole store, one block of rows after another."""

from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

import numcodecs
import numpy as np
import zarr

import distlearn as dl
from benchmarks.data import Dataset
from benchmarks.results import Row, format_seconds
from benchmarks.runner import Runner
from benchmarks.timing import measure_cpu_seconds

type Reader = Callable[[Path], Iterator[np.ndarray]]


def _read_with_distlearn(path: Path) -> Iterator[np.ndarray]:
    for block in dl.read_zarr(path).to_delayed().ravel():
        yield block.compute(scheduler="synchronous")


def _decompress_chunks(path: Path) -> Iterator[np.ndarray]:
    """A lower bound for any reader: no validation, no copy, and one buffer for all chunks."""
    array = zarr.open_array(path, mode="r")
    chunk = np.empty(array.chunks, array.dtype)
    for index in np.ndindex(array.cdata_shape):
        numcodecs.Zstd().decode(path.joinpath("c", *map(str, index)).read_bytes(), out=chunk)
        yield chunk


def _read_with_zarr(path: Path) -> Iterator[np.ndarray]:
    """Read two chunks at a time, as distlearn does for this store."""
    array = zarr.open_array(path, mode="r")
    for start in range(0, array.cdata_shape[0], 2):
        yield array.blocks[start : start + 2]


def _read_with_zarrs(path: Path) -> Iterator[np.ndarray]:
    """Strict mode prevents a fallback to Zarr's own pipeline."""
    pipeline = {"codec_pipeline.path": "zarrs.ZarrsCodecPipeline", "codec_pipeline.strict": True}
    with zarr.config.set(pipeline):
        yield from _read_with_zarr(path)


READERS = {
    "distlearn": _read_with_distlearn,
    "zstd alone": _decompress_chunks,
    "Zarr's pipeline": _read_with_zarr,
    "The zarrs pipeline": _read_with_zarrs,
}


def measure_read_seconds(dataset: Dataset, reader: Reader = _read_with_distlearn) -> float:
    dataset.prepare_storage()
    paths = dataset.path / "X", dataset.path / "y"
    return measure_cpu_seconds(lambda: [deque(reader(path), maxlen=0) for path in paths])


def time_decoding(runner: Runner) -> Iterator[Row]:
    dataset = runner.make_problem(2_000_000).dataset
    for name, reader in READERS.items():
        cells = {"Reader": name, "CPU time": format_seconds(measure_read_seconds(dataset, reader))}
        yield Row(f"Decoding a store of {dataset}", cells)

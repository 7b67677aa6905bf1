"""Synthetic data, written once to the working directory.

The columns are noisy mixtures of a few latent factors, and the target is a noisy, nonlinear
function of those factors.
"""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

import dask.array as da
import numpy as np
import zarr
from scipy import sparse

import distlearn as dl

FACTOR_COUNT, SINUSOID_COUNT = 6, 24
COLUMN_NOISE, TARGET_NOISE, LOGIT_SCALE = 0.3, 0.3, 3.0
SPARSE_NONZEROS_PER_ROW = 20
MAX_CHUNK_SIZE, MIN_CHUNK_COUNT = 2_000_000, 8


@dataclass(frozen=True)
class Dataset:
    directory: Path
    row_count: int
    column_count: int = 32
    class_count: int = 0  # 0 for regression
    storage: str = "zarr"  # or "numpy" or "sparse", which are in memory before timing starts
    dtype: str = "float32"
    is_sorted: bool = False  # by target
    seed: int = 0  # of the rows; the target function is the same for every seed

    @property
    def path(self) -> Path:
        _, *parameters = vars(self).values()
        return self.directory / f"{'-'.join(map(str, parameters))}.zarr"

    @property
    def chunk_row_count(self) -> int:
        return min(MAX_CHUNK_SIZE // self.nonzeros_per_row, -(-self.row_count // MIN_CHUNK_COUNT))

    @property
    def nonzeros_per_row(self) -> int:
        return SPARSE_NONZEROS_PER_ROW if self.storage == "sparse" else self.column_count

    @property
    def canonical(self) -> Dataset:
        """The same rows, unsorted and in float32."""
        return replace(self, dtype="float32", is_sorted=False)

    def __str__(self) -> str:
        return f"{self.row_count:,} × {self.column_count:,}"

    def open_arrays(self) -> tuple:
        """Return X and y as a user would pass them to `fit`."""
        if self.storage != "zarr":
            return _generate_cached_rows(self)
        return dl.read_zarr(self.path, "X"), dl.read_zarr(self.path, "y")

    def open_dask_arrays(self) -> tuple[da.Array, da.Array]:
        """Return X and y as Dask's own readers open them."""
        if self.storage == "zarr":
            return da.from_zarr(str(self.path), "X"), da.from_zarr(str(self.path), "y")
        X, y = self.open_arrays()
        X = da.from_array(X, {0: self.chunk_row_count, 1: -1}, name=False, asarray=False)
        return X, da.from_array(y, self.chunk_row_count)

    def load_arrays(self) -> tuple:
        if self.storage != "zarr":
            return self.open_arrays()
        group = zarr.open_group(self.path, mode="r")
        return group["X"][:], group["y"][:]

    def prepare_storage(self) -> None:
        """Write the store if it is missing, or generate the in-memory arrays."""
        if self.storage != "zarr":
            self.open_arrays()
        elif not self.path.exists():
            temporary_path = self.path.with_suffix(".tmp")
            self._write_arrays(zarr.open_group(temporary_path, mode="w"))
            temporary_path.rename(self.path)

    def _write_arrays(self, group: zarr.Group) -> None:
        n, step = self.row_count, self.chunk_row_count
        X_shape, X_chunks = (n, self.column_count), (step, self.column_count)
        X = group.create_array("X", shape=X_shape, chunks=X_chunks, dtype=self.dtype)
        y = group.create_array(
            "y",
            shape=(n,),
            chunks=(step,),
            dtype="int32" if self.class_count else self.dtype,
            config={"write_empty_chunks": True},
        )
        if self.is_sorted:
            self.canonical.prepare_storage()
            rows, targets = self.canonical.load_arrays()
            order = targets.argsort()
            X[:], y[:] = rows[order], targets[order]
            return
        for start in range(0, n, 4 * step):
            stop = min(start + 4 * step, n)
            X[start:stop], y[start:stop] = self.generate_rows(start, stop)

    def generate_rows(self, start: int, stop: int) -> tuple:
        n, d = stop - start, self.column_count
        function_rng, rng = np.random.default_rng(0), np.random.default_rng([1, self.seed, start])
        mixing = function_rng.standard_normal((min(FACTOR_COUNT, d), d), np.float32)
        mixing /= np.linalg.norm(mixing, axis=0)
        if self.storage == "sparse":
            density = self.nonzeros_per_row / d
            X = sparse.random_array((n, d), density=density, dtype="f", format="csr", rng=rng)
            factors = X @ mixing.T
        else:
            factors = rng.standard_normal((n, len(mixing)), np.float32)
            X = factors @ mixing + COLUMN_NOISE * rng.standard_normal((n, d), np.float32)
        directions = function_rng.standard_normal((len(mixing), SINUSOID_COUNT))
        frequencies = directions * 1.5 / len(mixing) ** 0.5
        phases = function_rng.uniform(0, 6, SINUSOID_COUNT)
        sinusoids = np.sin((factors @ frequencies + phases).astype("f"))
        output_count = max(self.class_count, 1)
        loadings = function_rng.standard_normal((SINUSOID_COUNT, output_count), np.float32)
        signal = sinusoids @ loadings * (2 / SINUSOID_COUNT) ** 0.5
        if self.class_count:  # Gumbel-max sampling from the softmax of the signal
            return X, (LOGIT_SCALE * signal + rng.gumbel(size=signal.shape)).argmax(axis=1)
        return X, signal[:, 0] + TARGET_NOISE * rng.standard_normal(n, np.float32)


@functools.lru_cache(2)
def _generate_cached_rows(dataset: Dataset) -> tuple:
    return dataset.generate_rows(0, dataset.row_count)

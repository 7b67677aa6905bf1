"""Names for the types that pass between the layers."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.floating[Any]]
type IntArray = NDArray[np.integer[Any]]
type BoolArray = NDArray[np.bool_]

type Matrix = Any
"""Rows in memory: a 2-D NumPy array or a SciPy CSR array."""

type ArrayLike = Any
"""Whatever a user may pass: NumPy, SciPy, pandas, Dask, Zarr or xarray."""

type Seed = int | np.random.RandomState | None

type Callback = Callable[[dict[str, Any]], bool | None]

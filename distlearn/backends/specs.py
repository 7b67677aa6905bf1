"""Plain data that describes a computation. It is the same on every machine, so it can be stored
and sent to workers, where a backend packs it for the local hardware."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distlearn.losses import Loss
from distlearn.utils.types import FloatArray, IntArray

# Kernels process features in panels of this many columns.
PANEL_WIDTH = 64

# Floating-point operations for one cosine or exponential.
ACTIVATION_FLOPS = 28

# Added to a feature's standard deviation before dividing by it.
MIN_DEVIATION = 1e-6

# LVQ kernels hold prototype indices as floats, and float32 represents no larger integer exactly.
MAX_PROTOTYPES = 2**24

# The length of an embedding vector.
EMBEDDING_SIZE = 8

# The lowest bits of a cell's key, which hold the index of a cross-fitting fold.
FOLD_BITS = 3


class Position(IntEnum):
    """The positions of values that lie between no two knots. All others are at least 0."""

    MISSING = -1
    BELOW_RANGE = -2
    ABOVE_RANGE = -3


type PiecewiseFunctions = Sequence[tuple[IntArray, FloatArray, FloatArray]]
"""Groups of piecewise-linear functions, as (sources, knots, values) with one row per function.
A function reads column `source` and is constant beyond its outer knots. Unused knots are inf."""


class _ScaledInputs:
    """Base of the specs that start from (x − shift)·scale."""

    shift: FloatArray
    scale: FloatArray

    def __post_init__(self) -> None:
        _check_shapes(self, shift=(None,), scale=np.shape(self.shift))

    @property
    def input_count(self) -> int:
        return len(self.shift)


@dataclass(frozen=True, eq=False)
class FourierSpec(_ScaledInputs):
    """√(2/D)·cos((x − shift)·scale @ frequencies + phases). Faster after `pair_features`."""

    frequencies: FloatArray
    phases: FloatArray
    shift: FloatArray
    scale: FloatArray

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_shapes(self, phases=(None,))
        _check_shapes(self, frequencies=(self.input_count, self.feature_count))

    @property
    def feature_count(self) -> int:
        return len(self.phases)

    @property
    def flops_per_feature(self) -> float:
        return 2 * self.input_count / (1 + self.is_paired) + ACTIVATION_FLOPS

    @cached_property
    def is_paired(self) -> bool:
        """Whether the features have the layout that `pair_features` returns."""
        arrays, phases = (self.frequencies, self.phases), self.phases
        if len(phases) <= PANEL_WIDTH or phases[PANEL_WIDTH] != phases[0] - math.tau / 4:
            return False
        return all(map(np.array_equal, arrays, pair_features(*arrays), strict=True))


@dataclass(frozen=True, eq=False)
class RBFSpec(_ScaledInputs):
    """exp(−‖(x − center)·scale‖²) for each row of `centers`. `shift` should lie among them."""

    centers: FloatArray
    shift: FloatArray
    scale: FloatArray

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_shapes(self, centers=(None, self.input_count))

    @property
    def feature_count(self) -> int:
        return len(self.centers)

    @property
    def flops_per_feature(self) -> float:
        return 2 * self.input_count + ACTIVATION_FLOPS


@dataclass(frozen=True, eq=False)
class HadamardSpec(_ScaledInputs):
    """√(2/D)·cos(radii·t + phases), where t concatenates rotations of the zero-padded row
    (x − shift)·scale. Each round of a rotation multiplies by signs and by a Hadamard matrix."""

    signs: IntArray  # (block, round, size), each ±1
    radii: FloatArray
    phases: FloatArray
    shift: FloatArray
    scale: FloatArray

    def __post_init__(self) -> None:
        _check_shapes(self, phases=(None,), radii=np.shape(self.phases))
        super().__post_init__()
        size = compute_hadamard_size(self.input_count)
        _check_shapes(self, signs=(math.ceil(self.feature_count / size), None, size))

    @property
    def feature_count(self) -> int:
        return len(self.phases)

    @property
    def flops_per_feature(self) -> float:
        rotation_flops = 2 * self.signs.size * math.log2(self.signs.shape[2])
        return rotation_flops / self.feature_count + ACTIVATION_FLOPS


@dataclass(frozen=True, eq=False)
class PiecewiseFourierSpec:
    """amplitudes·cos(u @ frequencies + phases), where u is the values of `functions` followed by
    the row, which must be dense and standardized."""

    functions: PiecewiseFunctions
    frequencies: FloatArray
    phases: FloatArray
    amplitudes: FloatArray

    def __post_init__(self) -> None:
        _check_shapes(self, phases=(None,), amplitudes=np.shape(self.phases))
        _check_shapes(self, frequencies=(None, self.feature_count))
        if self.input_count < 0:
            raise ValueError(
                f"PiecewiseFourierSpec.frequencies has {len(self.frequencies)} rows, "
                f"expected at least one for each of the {self.function_count} functions."
            )
        check_piecewise_functions(self.functions, self.input_count)

    @cached_property
    def function_count(self) -> int:
        return sum(np.size(sources) for sources, _, _ in self.functions)

    @property
    def input_count(self) -> int:
        return len(self.frequencies) - self.function_count

    @property
    def feature_count(self) -> int:
        return len(self.phases)

    @cached_property
    def flops_per_feature(self) -> float:
        return 2 * (float(np.diff(self.panel_ranges).mean()) + self.input_count) + ACTIVATION_FLOPS

    @cached_property
    def panel_ranges(self) -> IntArray:
        """(start, stop) of the functions that have a nonzero frequency in each panel."""
        boundaries = range(PANEL_WIDTH, self.feature_count, PANEL_WIDTH)
        panels = np.split(self.frequencies[: self.function_count], boundaries, axis=1)
        used = (np.flatnonzero(panel.any(axis=1)) for panel in panels)
        return np.array([(rows[0], rows[-1] + 1) if rows.size else (0, 0) for rows in used])


type FeatureSpec = FourierSpec | RBFSpec | HadamardSpec | PiecewiseFourierSpec


def _check_shapes(spec: object, **expected_shapes: tuple[int | None, ...]) -> None:
    """Kernels check no bounds, and specs come from model files. None matches any length above 0."""
    for field, expected in expected_shapes.items():
        shape = np.shape(getattr(spec, field))
        if len(shape) != len(expected) or any(
            actual == 0 if length is None else actual != length
            for actual, length in zip(shape, expected, strict=True)
        ):
            raise ValueError(
                f"{type(spec).__name__}.{field} has shape {shape}, "
                f"expected {str(expected).replace('None', 'at least 1')}."
            )


def check_piecewise_functions(functions: PiecewiseFunctions, input_count: int) -> None:
    for index, (sources, knots, values) in enumerate(functions):
        is_integer_vector = sources.ndim == 1 and sources.dtype.kind in "iu"
        if not is_integer_vector or ((sources < 0) | (sources >= input_count)).any():
            raise ValueError(
                f"functions[{index}]: sources must be a vector of indices below {input_count}."
            )
        if knots.ndim != 2 or len(knots) != len(sources) or knots.shape[1] < 2:
            raise ValueError(
                f"functions[{index}]: knots has shape {knots.shape}, "
                f"expected ({len(sources)}, at least 2)."
            )
        if values.shape != knots.shape:
            raise ValueError(
                f"functions[{index}]: values has shape {values.shape}, expected {knots.shape}."
            )


def pair_features(frequencies: FloatArray, phases: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Replace every second panel by the preceding one, with its phases shifted by −π/2.

    A cosine and a sine then share one projection, which is most of their cost.
    """
    is_sine = compute_sine_mask(len(phases))
    sources = np.arange(len(phases)) - PANEL_WIDTH * is_sine
    return frequencies.take(sources, axis=1), phases[sources] - is_sine * math.tau / 4


def compute_sine_mask(feature_count: int) -> NDArray[np.bool_]:
    """Return which features `pair_features` turns into sines."""
    return np.arange(feature_count) // PANEL_WIDTH % 2 == 1


def compute_hadamard_size(column_count: int) -> int:
    """Return the power of two to which rows are padded.

    Below PANEL_WIDTH, the rotations take too few values to approximate random directions.
    """
    return max(PANEL_WIDTH, 1 << (column_count - 1).bit_length())


class StepSchedule(NamedTuple):
    name: str  # "constant", "pegasos", "inv_scaling" or "optimal"
    eta0: float
    power: float


class SGDRule(NamedTuple):
    """The parameters of sequential SGD that are the same for every row."""

    loss: Loss
    schedule: StepSchedule
    l1: float
    l2: float
    intercept_decay: float  # inf freezes the intercept
    normalize: bool
    average_after: float  # up to this t, the average equals the iterate
    max_hessian: float  # unless 0, limits the step size to be stable for this second derivative


class SGDState(NamedTuple):
    """`iterate` and `average` have one row per output, with the intercept last."""

    iterate: FloatArray
    average: FloatArray
    moments: FloatArray  # two rows: the running means and variances of the features
    t: int = 1
    loss: float = 0.0  # summed over rows, each before its step, with the coefficient penalty
    violation: float = 0.0  # the sum of the L1 norms of the steps


def compute_penalty_hessian(l2: float, intercept_decay: float) -> float:
    """Return the largest second derivative of the penalty in any trained parameter."""
    return max(l2, intercept_decay) if math.isfinite(intercept_decay) else l2


class MarginSpec(NamedTuple):
    """The LVQ cost φ((d₊ − d₋)/(d₊ + d₋)) of a row, from distances that are `squared` or not."""

    activation: str  # "identity", "sigmoid", "soft_plus" or "swish"
    beta: float
    squared: bool


class LVQSpec(NamedTuple):
    """A stack of LVQ models of one shape. Kernels work on (x − center)·scale, in `dtype`."""

    center: FloatArray
    scale: float
    labels: IntArray  # the class of each prototype, in ascending order
    matrix_offsets: IntArray  # matrix m applies to the prototypes from entry m to entry m + 1
    prototypes: FloatArray  # (model, prototype, column)
    omegas: FloatArray  # (model, matrix, component, column); without matrices, Ω is the identity
    dtype: str

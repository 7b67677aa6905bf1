"""The initial prototypes and matrices."""

from typing import Any

import numpy as np
from scipy import sparse

from distlearn.data.block import Block
from distlearn.engine.engine import Engine
from distlearn.engine.reduction import Reduction
from distlearn.lvq.model import LVQStructure
from distlearn.utils.types import FloatArray

# Prototypes start this many deviations from their class's mean, so that no two coincide.
JITTER = 1e-4
# A column may matter even if the class means agree in it, so it starts with this relevance.
MIN_RELEVANCE = 0.01


def initialize_prototypes(
    structure: LVQStructure, engine: Engine, class_weights: FloatArray, rng: np.random.RandomState
) -> FloatArray:
    """Return prototypes near the class means, from one pass. `class_weights` are summed weights."""
    center, deviations, *_ = structure.columns
    (sums,) = engine.reduce(Reduction("class_sums/1", _sum_class_rows), center, len(class_weights))
    means = (center + sums / class_weights[:, None])[structure.labels]
    return means + JITTER * deviations * rng.uniform(-1, 1, means.shape)


def _sum_class_rows(block: Block, center: FloatArray, class_count: int) -> tuple[FloatArray]:
    entries = block.sample_weight, block.y[:, 0].astype(int), np.arange(block.row_count + 1)
    return (sparse.csc_array(entries, shape=(class_count, block.row_count)) @ (block.X - center),)


def initialize_omegas(
    structure: LVQStructure,
    init: Any,
    prototypes: FloatArray,
    standardize: bool,
    rng: np.random.RandomState,
) -> FloatArray:
    """`init` is "auto", "identity", "random", or an array of one matrix or of all."""
    shape, (_, deviations, is_varying, _) = structure.omega_shape, structure.columns
    if not isinstance(init, str):
        omegas = init
    elif init == "random":
        omegas = rng.uniform(size=shape) / (deviations if standardize else 1)
    elif init == "auto" and standardize:
        axes = _find_discriminant_axes(prototypes / deviations, shape[1])
        omegas = axes / deviations * is_varying
    else:
        omegas = np.eye(*shape[1:])
    return structure.constrain_matrices(np.broadcast_to(omegas, shape))


def _find_discriminant_axes(points: FloatArray, count: int) -> FloatArray:
    """Return rows that weight the columns, or the few directions, in which `points` differ."""
    if count == points.shape[1]:
        return np.diag(np.sqrt(np.minimum(points.var(axis=0), 1) + MIN_RELEVANCE))
    return np.linalg.svd(points - points.mean(axis=0)).Vh[:count]

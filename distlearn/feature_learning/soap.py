"""Local SOAP: replicas take a few steps each, and the driver averages them and the preconditioner.

SOAP (Vyas et al., 2024) is Adam in the eigenbases of Shampoo's two factors for each weight matrix.
Embeddings take RMSprop steps, and only the entries that a replica changed are sent.
"""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from distlearn.backends import cpu
from distlearn.feature_learning.network import Architecture
from distlearn.utils.threads import map_in_threads
from distlearn.utils.types import FloatArray, IntArray

# The weight of the latest gradient in each moving average.
MOMENTUM_RATE, VARIANCE_RATE, FACTOR_RATE, EMBEDDING_VARIANCE_RATE = 0.1, 0.05, 0.03, 0.01
FACTOR_INTERVAL = 2  # in steps
# A larger side of a matrix is not rotated, since its eigenbasis would cost more than the gradient.
MAX_FACTOR_SIZE = 512
EMBEDDING_RATE_RATIO = 2.0
MAX_DECAY = 0.1  # in one step


class OptimizerState(NamedTuple):
    """What replicas need. The weights' moments are in the `bases`: left and right, per matrix."""

    step: int
    parameters: FloatArray
    momentum: FloatArray
    variance: FloatArray
    bases: list[FloatArray]  # one without rows is the identity

    @classmethod
    def from_parameters(cls, architecture: Architecture, parameters: FloatArray) -> OptimizerState:
        sizes = itertools.chain.from_iterable(itertools.pairwise(architecture.widths))
        bases = [np.eye(size * (size <= MAX_FACTOR_SIZE), dtype=np.float32) for size in sizes]
        momentum = np.zeros(architecture.weight_count, np.float32)
        return cls(0, parameters, momentum, np.zeros_like(parameters), bases)


class StepSizes(NamedTuple):
    """For each step of a round. A decay is the fraction by which the parameters shrink."""

    rates: FloatArray
    weight_decays: FloatArray
    embedding_decays: FloatArray


class Update(NamedTuple):
    """Sums over replicas. The embeddings' changes are sparse, as pairs of entries and values."""

    replica_count: int
    weights: FloatArray  # rows of the weights, their momentum and their variance
    factors: list[FloatArray]
    entries: IntArray
    changes: FloatArray  # of the embeddings and of their variance, side by side


def add_updates(left: Update, right: Update) -> Update:
    entries, changes = np.r_[left.entries, right.entries], np.r_[left.changes, right.changes]
    factors = list(map(np.add, left.factors, right.factors, strict=True))
    count, weights = left.replica_count + right.replica_count, left.weights + right.weights
    return Update(count, weights, factors, *cpu.sum_by_key(entries, changes))


class Replica:
    """A copy of the state, which takes the steps of one round."""

    def __init__(
        self, architecture: Architecture, state: OptimizerState, rates: FloatArray
    ) -> None:
        self.architecture, self.start, self.entry_rates = architecture, state, rates
        self.step, self.parameters, self.momentum, self.variance = (
            state.step,
            *map(np.copy, state[1:4]),
        )
        self.gradient = np.zeros_like(self.parameters)
        self.factors = [np.zeros_like(basis) for basis in state.bases]
        vectors = self.parameters, self.gradient, self.momentum, self.variance
        self.matrices = list(zip(*map(architecture.split_weights, vectors), strict=True))

    def take_step(self, rate: float, decay: float) -> None:
        """Descend along `gradient`, which is then ready for the next one."""
        self.step += 1
        # A weight of 1 / step at first makes the moments plain means, so they have no bias.
        rates = np.array(
            [max(MOMENTUM_RATE, 1 / self.step), max(VARIANCE_RATE, 1 / self.step), rate], "f4"
        )
        for index, (weights, gradient, momentum, variance) in enumerate(self.matrices):
            left, right = self.start.bases[2 * index : 2 * index + 2]
            if self.step % FACTOR_INTERVAL:
                for side, matrix in enumerate((gradient, gradient.T), 2 * index):
                    if len(self.factors[side]):
                        self.factors[side] += matrix @ matrix.T
            step = _rotate_matrix(left.T, gradient, right)
            cpu.normalize_gradient(step.ravel(), (momentum.ravel(), variance.ravel()), rates)
            weights[:-1] *= np.float32(1 - min(decay, MAX_DECAY))
            weights -= _rotate_matrix(left, step, right.T)
        correction = np.sqrt(1 - (1 - EMBEDDING_VARIANCE_RATE) ** self.step)
        scalars = np.array(
            [EMBEDDING_RATE_RATIO * rate * correction, EMBEDDING_VARIANCE_RATE], "f4"
        )
        vectors = self.parameters, self.gradient, self.variance
        cpu.update_embeddings(
            *map(self.architecture.get_embeddings, vectors), (self.entry_rates, *scalars)
        )

    def build_update(self) -> Update:
        count, get_embeddings = self.architecture.weight_count, self.architecture.get_embeddings
        weights = np.array([self.parameters[:count], self.momentum, self.variance[:count]])
        pairs = (self.parameters, self.start.parameters), (self.variance, self.start.variance)
        changes = np.hstack([get_embeddings(new) - get_embeddings(old) for new, old in pairs])
        entries = np.flatnonzero(changes.any(axis=1))
        return Update(1, weights, self.factors, entries.astype(np.uint32), changes[entries])


def apply_update(
    architecture: Architecture, state: OptimizerState, update: Update, sizes: StepSizes
) -> OptimizerState:
    """Return the mean of the replicas' states, with the embeddings' decay of that round."""
    step_count, count = len(sizes.rates), architecture.weight_count
    parameters, variance = state.parameters.copy(), state.variance.copy()
    parameters[:count], momentum, variance[:count] = update.weights / update.replica_count
    changes = np.hsplit(update.changes / update.replica_count, 2)
    shrinkage = np.prod(1 - sizes.embedding_decays.clip(max=MAX_DECAY))
    factors = shrinkage, (1 - EMBEDDING_VARIANCE_RATE) ** step_count
    for vector, change, factor in zip((parameters, variance), changes, factors, strict=True):
        # Half of the decay precedes the steps, on average.
        values, root = architecture.get_embeddings(vector), np.float32(factor**0.5)
        values *= root
        values[update.entries] += change
        values *= root
    return OptimizerState(state.step + step_count, parameters, momentum, variance, state.bases)


def average_factors(
    factors: Iterable[FloatArray], update: Update, step_count: int
) -> list[FloatArray]:
    decay = np.float32((1 - FACTOR_RATE) ** step_count)
    return [decay * old + new for old, new in zip(factors, update.factors, strict=True)]


def refresh_bases(
    architecture: Architecture, state: OptimizerState, factors: list[FloatArray]
) -> OptimizerState:
    """Return `state` in the eigenbases of the `factors`."""
    bases = map_in_threads(lambda factor: np.linalg.eigh(np.nan_to_num(factor))[1], factors)
    changes = [old.T @ new for old, new in zip(state.bases, bases, strict=True)]
    momentum, variance = state.momentum.copy(), state.variance.copy()
    moments = map(architecture.split_weights, (momentum, variance))
    for first, second, left, right in zip(*moments, changes[::2], changes[1::2], strict=True):
        first[:] = _rotate_matrix(left.T, first, right)
        second[:] = _rotate_matrix(left.T**2, second, right**2)
    return state._replace(momentum=momentum, variance=variance, bases=bases)


def _rotate_matrix(left: FloatArray, matrix: FloatArray, right: FloatArray) -> FloatArray:
    matrix = left @ matrix if len(left) else matrix
    return matrix @ right if len(right) else matrix

"""A beam search for the crosses in whose cells a model's residuals are correlated.

The cells are sparser in the driver sample than in all rows. So a cross is scored by the intraclass
correlation of the residuals, which does not depend on the number of rows, and by the fraction of
it that the cells' means over all rows would recover.
"""

import itertools
from functools import partial
from typing import NamedTuple

import numpy as np

from distlearn.backends import cpu
from distlearn.feature_learning.crosses import MAX_ENTRIES, Cross
from distlearn.utils.threads import map_in_threads
from distlearn.utils.types import BoolArray, FloatArray, IntArray

FIRST_BEAM_WIDTH, BEAM_WIDTH = 8, 4
MAX_DEPTH = 6
MAX_VARIABLES = 48
RESOLUTIONS = (4, 16, 64, 256, 1024, 4096)  # bins per variable
MIN_DEPTH_GAIN = 1.02  # the factor by which a further variable must raise the best gain
# Candidates are screened on whole cells with about this many rows, and the best ones rescored.
SCREENING_ROWS, RESCORED_COUNT = 24576, 8
MAX_RESIDUAL = 5.0  # in standard deviations
STANDARD_ERRORS = 3.0  # are subtracted from a correlation, since thousands of crosses are tried
MIN_GAIN = 0.003  # as a fraction of the residuals' variance
MAX_OVERLAP = 0.5  # of the pairs of rows that share a cell in two selected crosses
# Means are shrunk by this fraction of the optimal pseudocount, since the network also has counts.
SHRINKAGE, MAX_PSEUDOCOUNT = 0.3, 20.0


class Candidate(NamedTuple):
    gain: float
    correlation: float
    binnings: tuple[int, ...]


class CrossSearch:
    """`positions` are of distinct rows, sampled from `row_count` rows."""

    def __init__(self, positions: FloatArray, is_category: BoolArray, row_count: int) -> None:
        self.row_ratio = max(row_count / len(positions), 1)
        pairs = [
            (variable, scale)
            for variable in np.argsort(~is_category, kind="stable")[:MAX_VARIABLES]
            for scale in ([1.0] if is_category[variable] else _list_scales(positions[:, variable]))
        ]
        self.variables = np.array([variable for variable, _ in pairs], int)
        self.scales = np.array([scale for _, scale in pairs], float)
        self.bins = np.empty((len(pairs), len(positions)), np.uint16)
        for bins, (variable, scale) in zip(self.bins, pairs, strict=True):
            column = positions[:, variable]
            bins[:] = np.where(column < 0, column, column * scale).astype(int)
        self.positions = positions

    def find_crosses(self, residuals: FloatArray, max_count: int) -> list[Cross]:
        """Return up to `max_count` crosses with different cells, the most useful first."""
        residuals = _standardize_values(
            _standardize_values(residuals).clip(-MAX_RESIDUAL, MAX_RESIDUAL)
        )
        beam, found = [Candidate(0.0, 0.0, ())], dict[tuple[int, ...], Candidate]()
        for depth in range(MAX_DEPTH):
            previous = max((each.gain for each in found.values()), default=0)
            refinements = map_in_threads(
                partial(self._refine_cross, residuals), [each.binnings for each in beam]
            )
            children = {child.binnings: child for each in refinements for child in each}
            found |= children
            # One candidate for each set of variables keeps the beam diverse.
            distinct = {
                frozenset(self.variables[[*c.binnings]]): c for c in sorted(children.values())
            }
            beam = sorted(distinct.values(), reverse=True)[
                : BEAM_WIDTH if depth else FIRST_BEAM_WIDTH
            ]
            if not beam or (depth > 1 and beam[0].gain < max(MIN_DEPTH_GAIN * previous, MIN_GAIN)):
                break
        found |= {
            each.binnings: each
            for each in self._prune_cross(residuals, max(found.values(), default=None))
        }
        ranked = sorted(found.values(), key=lambda each: (-each.gain, len(each.binnings)))
        return self._select_crosses([each for each in ranked if each.gain > MIN_GAIN], max_count)

    def _hash_cells(self, binnings: tuple[int, ...]) -> IntArray:
        return cpu.hash_cells(self.positions, self.variables[[*binnings]], self.scales[[*binnings]])

    def _prune_cross(self, residuals: FloatArray, best: Candidate | None) -> list[Candidate]:
        """Return subsets of `best`, since a pure interaction is first found in a superset."""
        if not best or best.gain < MIN_GAIN or len(best.binnings) < 2:
            return []
        subsets = itertools.combinations(best.binnings, len(best.binnings) - 1)
        scored = map_in_threads(lambda s: self._refine_cross(residuals, s[1:], s[:1])[0], subsets)
        return scored + self._prune_cross(residuals, max(scored) if max(scored) > best else None)

    def _refine_cross(
        self, residuals: FloatArray, parent: tuple[int, ...], choices: tuple[int, ...] = ()
    ) -> list[Candidate]:
        """Return the best crosses of `parent` with one of the `choices`, or with any."""
        keys = self._hash_cells(parent) | 1
        rows = np.sort(keys.astype(np.uint64) << 32 | np.arange(len(keys), dtype=np.uint64)).astype(
            np.uint32
        )
        keys, residuals = keys[rows], residuals[rows]
        is_unused = ~np.isin(self.variables, self.variables[[*parent]])
        candidates = np.array(choices) if choices else np.flatnonzero(is_unused)
        count = keys.searchsorted(keys[min(SCREENING_ROWS, len(keys) - 1)], "right")
        for size in dict.fromkeys([count, len(keys)]):
            moments, histograms = cpu.compute_cell_covariances(
                self.bins, candidates, rows[:size], keys, residuals
            )
            gains, correlations = self._estimate_gains(moments, histograms, size / len(keys))
            best = np.argsort(-gains, kind="stable")[:RESCORED_COUNT]
            candidates = candidates[best]
        return [
            Candidate(gain, correlation, tuple(sorted((*parent, int(index)))))
            for gain, correlation, index in zip(
                gains[best], correlations[best], candidates, strict=True
            )
        ]

    def _estimate_gains(
        self, moments: FloatArray, histograms: IntArray, fraction: float
    ) -> tuple[FloatArray, FloatArray]:
        """Return the explained fraction of the variance and the intraclass correlation."""
        row_count, cell_count = histograms.sum(axis=1), histograms[:, 0]
        margin = STANDARD_ERRORS * np.sqrt(moments[:, 1] * fraction)
        pair_count = np.maximum(row_count - cell_count, 1)
        correlations = np.minimum((moments[:, 0] - margin) / pair_count, 0.95)
        # The rows in cells of each size, and their expected neighbors among all rows.
        sizes = np.arange(1, histograms.shape[1] - 1)
        rows = sizes * (histograms[:, :-2] - histograms[:, 1:-1])
        rows = np.c_[rows, row_count - rows.sum(axis=1)]
        neighbors = self.row_ratio * np.tile(np.r_[sizes - 1.0, 4 * sizes[-1]], (len(rows), 1))
        neighbors[:, 0] = (self.row_ratio - 1) * rows[:, 1] / np.maximum(rows[:, 0], 1)  # Turing's
        positive = np.maximum(correlations, 0)[:, None]
        recovered = neighbors * positive / (neighbors * positive + 1 - positive)
        entry_count = (rows / fraction * self.row_ratio / (1 + neighbors / 8)).sum(axis=1)
        stored = np.minimum(MAX_ENTRIES / entry_count, 1)
        gains = correlations * stored * np.vecdot(rows, recovered + 1e-3) / row_count
        return gains, correlations

    def _select_crosses(self, ranked: list[Candidate], max_count: int) -> list[Cross]:
        selected: list[tuple[Cross, IntArray, float]] = []
        for _, correlation, binnings in ranked:
            keys = self._hash_cells(binnings)
            pair_count = _count_pairs(keys)
            if all(
                _count_pairs(keys + 3 * other) <= MAX_OVERLAP * max(pair_count, other_count)
                for _, other, other_count in selected
            ):
                pseudocount = float(min(SHRINKAGE / correlation, MAX_PSEUDOCOUNT))
                cross = Cross(self.variables[[*binnings]], self.scales[[*binnings]], pseudocount)
                selected.append((cross, keys, pair_count))
            if len(selected) == max_count:
                break
        return [cross for cross, _, _ in selected]


def _list_scales(positions: FloatArray) -> list[float]:
    """Return the scales that give each of `RESOLUTIONS`, up to one that separates all values."""
    levels = np.unique(positions[positions >= 0])
    if len(levels) < 2:
        return [1.0]
    scales = [count / (levels[-1] + 1) for count in RESOLUTIONS if 2 * count <= len(levels)]
    if len(levels) < 2 * RESOLUTIONS[-1]:
        scales.append(min(1 / np.diff(levels).min(), 2**14 / levels[-1]))
    return scales


def _standardize_values(values: FloatArray) -> FloatArray:
    return ((values - values.mean()) / (values.std() or 1)).astype(np.float32)


def _count_pairs(keys: IntArray) -> float:
    counts = np.diff(np.flatnonzero(np.diff(np.sort(keys), prepend=-1, append=-1)))
    return float(counts @ (counts - 1.0))

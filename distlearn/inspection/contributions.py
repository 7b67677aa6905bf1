"""Shapley values of the source columns, from a bounded number of predictions per row.

They are sampled along permutations of the columns (Štrumbelj and Kononenko), each of which moves a
background row to the explained row, one column at a time. Every permutation is paired with its
reverse, which divides an interaction of two columns equally. All rows share the permutations and
the background rows, so a row's values do not depend on other rows.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np

from distlearn.engine.targets import squeeze_single_output
from distlearn.features.operator import FeatureOperator
from distlearn.inspection.marginals import (
    STRATUM_COUNT,
    convert_to_dense_numbers,
    draw_latin_hypercube,
)
from distlearn.linalg.statistics import normalize_to_unit_sum
from distlearn.linear.model import FittedLinearModel
from distlearn.schema.schema import Schema
from distlearn.utils.partitions import generate_slices
from distlearn.utils.threads import limit_blas_threads
from distlearn.utils.types import FloatArray, IntArray

# Predictions per row, beside that of the row itself.
MAX_COALITIONS = 32
# The most for which one pair of permutations fits. The least important columns share the last.
MAX_PLAYERS = MAX_COALITIONS // 2 + 1
REFERENCE_ROWS = 16 * STRATUM_COUNT
TILE_VALUES = 2**18


class MainEffect(NamedTuple):
    """The raw prediction as a piecewise-linear function of one column of a background row."""

    knots: FloatArray
    values: FloatArray  # as (output, knot)
    missing_value: FloatArray  # of each output

    def interpolate_values(self, column: FloatArray) -> FloatArray:
        """Return the effect as (row, output)."""
        values = np.array([np.interp(column, self.knots, output) for output in self.values]).T
        values[np.isnan(column)] = self.missing_value
        return values


@dataclass(frozen=True, eq=False)
class ShapleyExplainer:
    """A player is one of the `single_columns`, or else all `grouped_columns` together."""

    operator: FeatureOperator
    parameters: FloatArray
    masks: Any  # as (coalition, column): whether the value is the explained row's
    backgrounds: FloatArray  # as (coalition, column): the value otherwise
    weights: FloatArray  # as (player, coalition): maps predictions to Shapley values
    single_columns: IntArray
    grouped_columns: IntArray
    group_fractions: FloatArray  # each grouped column's part of what main effects leave
    main_effects: list[MainEffect]  # of the grouped columns
    shifts: FloatArray | float = 0.0  # as (output, column + 1): centering, and the base value

    @classmethod
    def from_model(
        cls,
        operator: FeatureOperator,
        parameters: FloatArray,
        schema: Schema,
        quantiles: FloatArray,
        importances: FloatArray,
    ) -> Self:
        column_count, rng = len(quantiles), np.random.default_rng(0)
        player_count = min(column_count, MAX_PLAYERS)
        order = np.argsort(-importances, kind="stable")
        single, grouped = np.split(order, [player_count - (column_count > player_count)])
        pair_count = MAX_COALITIONS // (2 * max(player_count - 1, 1))
        rows = draw_latin_hypercube(quantiles, pair_count, rng)
        masks, row_indices, weights = _sample_coalitions(player_count, pair_count, rng)
        players = np.minimum(order.argsort(), player_count - 1)
        knots = {c.column_index: np.r_[: c.code_count, np.nan] for c in schema.categorical_columns}
        effects = [
            _tabulate_main_effect(operator, parameters, rows[0], j, knots.get(j, quantiles[j]))
            for j in grouped.tolist()
        ]
        coalitions = masks[:, players], rows[row_indices], weights
        fractions = normalize_to_unit_sum(importances[grouped])
        explainer = cls(operator, parameters, *coalitions, single, grouped, fractions, effects)
        # Centering removes the error that so few background rows add to every row alike.
        reference = draw_latin_hypercube(quantiles, REFERENCE_ROWS, rng)
        shifts = -explainer.compute_contributions(reference).mean(axis=0)
        shifts[:, -1] = -shifts.sum(axis=1)
        return replace(explainer, shifts=shifts)

    def __call__(self, X: Any) -> FloatArray:
        return squeeze_single_output(self.compute_contributions(X))

    def compute_contributions(self, X: Any) -> FloatArray:
        """Return the contributions of encoded rows, as (row, output, column + 1)."""
        X = convert_to_dense_numbers(X)
        player_values = np.empty((len(X), len(self.parameters), len(self.weights)))
        for rows in generate_slices(len(X), max(TILE_VALUES // self.masks.size, 16)):
            player_values[rows] = self._compute_player_values(X[rows])
        contributions = np.zeros((len(X), len(self.parameters), X.shape[1] + 1))
        contributions[..., self.single_columns] = player_values[..., : len(self.single_columns)]
        if self.main_effects:
            pairs = zip(self.main_effects, self.grouped_columns, strict=True)
            effects = np.array([effect.interpolate_values(X[:, j]) for effect, j in pairs])
            remainder = player_values[..., -1] - effects.sum(axis=0)
            effects += self.group_fractions[:, None, None] * remainder
            contributions[..., self.grouped_columns] = effects.transpose(1, 2, 0)
        contributions += self.shifts
        return contributions

    def _compute_player_values(self, X: FloatArray) -> FloatArray:
        inputs = np.where(self.masks, X[:, None], self.backgrounds.astype(X.dtype))
        raw = self.operator.predict_raw(inputs.reshape(-1, X.shape[1]), self.parameters)
        raw = raw.reshape(len(X), len(self.masks), len(self.parameters))
        return np.tensordot(raw, self.weights, (1, 1))


# Kept outside the estimators, which predicting must not change.
_EXPLAINERS: WeakKeyDictionary[FittedLinearModel, ShapleyExplainer] = WeakKeyDictionary()


def get_explainer(
    model: FittedLinearModel, parameters: FloatArray, *columns: Any
) -> ShapleyExplainer:
    """Return the cached explainer, unless a user has assigned other `parameters` since."""
    explainer = _EXPLAINERS.get(model)
    if explainer is None or not np.array_equal(explainer.parameters, parameters):
        with limit_blas_threads():
            explainer = ShapleyExplainer.from_model(model.operator, parameters, *columns)
        _EXPLAINERS[model] = explainer
    return explainer


def _sample_coalitions(
    player_count: int, pair_count: int, rng: np.random.Generator
) -> tuple[Any, IntArray, FloatArray]:
    """Return each coalition's players and pair, and the `weights`. The last one has all players.

    The empty coalition is left out, since its prediction is a constant.
    """
    ranks = np.array([rng.permutation(player_count) for _ in range(pair_count)])
    ranks = np.stack([ranks, player_count - 1 - ranks], axis=1).reshape(-1, 1, player_count)
    sizes = np.arange(1, player_count)[:, None]
    masks = np.vstack([*(ranks < sizes), np.ones(player_count, bool)])
    # A prediction counts for the player that joined last, and against the one that joins next.
    signs = (ranks == sizes - 1).astype(float) - (ranks == sizes)
    weights = np.vstack([*signs, np.sum(ranks == player_count - 1, axis=0)]).T / len(ranks)
    return masks, np.r_[np.arange(pair_count).repeat(2 * len(sizes)), 0], weights


def _tabulate_main_effect(
    operator: FeatureOperator, parameters: FloatArray, row: FloatArray, index: int, knots: Any
) -> MainEffect:
    """A missing value has no effect unless NaN is among the `knots`."""
    knots, is_varied = np.unique(knots), np.arange(len(row)) == index
    tiles = generate_slices(len(knots), TILE_VALUES // len(row))
    inputs = (np.where(is_varied, knots[tile, None], row) for tile in tiles)
    values = np.vstack([operator.predict_raw(X, parameters) for X in inputs])
    values -= operator.predict_raw(row[None], parameters)
    is_missing = np.isnan(knots)
    is_knot = ~is_missing | is_missing.all()
    return MainEffect(knots[is_knot], values[is_knot].T, values[is_missing].sum(axis=0))

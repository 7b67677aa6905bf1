"""The sketches of ROC AUC and average precision, against scikit-learn on all rows."""

import math

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from distlearn.engine import tree
from distlearn.inspection import ranking

ROW_COUNT = 400_000


def round_half_of_rows(scores):
    return np.where(np.arange(len(scores)) % 2, scores, scores.round())


TRANSFORMS = {
    "tied": round_half_of_rows,
    "clustered": lambda scores: np.sign(scores) + 1e-9 * scores,
    "extreme": lambda scores: np.sign(scores) * 10.0 ** np.minimum(100 * abs(scores) - 300, 308),
}


def compute_errors(name, positive_rate, signal, is_weighted, is_sorted, block_count, row_count):
    rng = np.random.default_rng(0)
    y = rng.random(row_count) < positive_rate
    scores = TRANSFORMS[name](rng.normal(size=row_count) + signal * y)
    weights = np.ones(row_count)
    if is_weighted:
        weights = rng.lognormal(0, 2, row_count) * np.where(y, 1 / positive_rate, 1)
    blocks = np.array_split(scores.argsort() if is_sorted else np.arange(row_count), block_count)

    def sketch_class(mask):
        sketches = (
            ranking.build_sketch(scores[rows], weights[rows] * mask[rows]) for rows in blocks
        )
        leaves = enumerate(sketches, tree.get_first_leaf(block_count))
        merge = ranking.merge_sketches
        return tree.finalize_reduction(merge, tree.reduce_nodes(merge, leaves))

    sketches = sketch_class(y), sketch_class(~y)
    assert max(each.shape[1] for each in sketches) <= ranking.MAX_SKETCH_SIZE
    return (
        ranking.compute_roc_auc(*sketches) - roc_auc_score(y, scores, sample_weight=weights),
        ranking.compute_average_precision(*sketches)
        - average_precision_score(y, scores, sample_weight=weights),
    )


@pytest.mark.parametrize(
    "case",
    [
        ("tied", 0.5, 0, False, False, 7),
        ("clustered", 1e-5, 3, True, False, 4),
        ("extreme", 0.3, 1, True, True, 3),
    ],
    ids=lambda case: case[0],
)
def test_compacted_sketches_are_within_tolerance(case):
    assert compute_errors(*case, ROW_COUNT) == pytest.approx((0, 0), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize(("positive_rate", "signal"), [(0.5, 0), (0.01, 2), (1e-6, 3), (0.999, 1)])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_deep_merges_are_within_tolerance(name, positive_rate, signal, is_weighted):
    errors = compute_errors(name, positive_rate, signal, is_weighted, False, 300, 4_000_000)
    assert errors == pytest.approx((0, 0), abs=1e-4)


def test_sketch_size_is_bounded_for_weights_of_any_magnitude():
    weights = np.geomspace(1e150, 1e-150, 300_000)
    sketch = ranking.build_sketch(np.arange(len(weights), dtype=float), weights)
    assert sketch[1].sum() == pytest.approx(weights.sum())
    log_range = -math.log(ranking.MIN_RANK_FRACTION)
    bin_count = ranking.UNIFORM_BIN_COUNT + ranking.BINS_PER_LOG_RANK * log_range + 2
    assert sketch.shape[1] <= bin_count < ranking.MAX_SKETCH_SIZE

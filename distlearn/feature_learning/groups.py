"""Detects groups of rows that share attributes, as after a join with a table of stores.

Learned features would take such attributes for identifiers, and validation by rows would reward it.
"""

import itertools
from dataclasses import replace

import numpy as np
lazy from scipy import stats

from distlearn.data.sampling import hash_rows
from distlearn.engine.training_data import TrainingData
from distlearn.utils.reporting import logger
from distlearn.utils.types import FloatArray, IntArray

# With more rows, or larger groups, each group's effect is well known and worth keeping.
MAX_ROWS, MAX_GROUP_SIZE = 20000, 100
MIN_GROUP_COUNT = 16
MAX_COMPARED_COLUMNS = 32
# Of ranks. More correlated columns are one quantity in two forms, which may well be rounded.
MAX_CORRELATION = 0.9


def attach_inferred_groups(data: TrainingData) -> TrainingData:
    """Return `data` with groups in its driver sample, if it is small and shows any."""
    rows = data.sample.rows
    is_small = data.sample.is_complete and rows.row_count <= MAX_ROWS
    is_split_given = rows.groups is not None or data.validation_sample is not None
    if is_split_given or not (is_small and isinstance(rows.X, np.ndarray)):
        return data
    if (groups := find_groups(rows.X)) is None:
        return data
    logger.debug("Rows share attributes in %d groups.", len(np.unique(groups)))
    return replace(data, sample=data.sample._replace(rows=rows._replace(groups=groups)))


def find_groups(X: FloatArray) -> IntArray | None:
    """Return a key per row, if two columns of fractional numbers repeat in the same rows."""
    counts = 1 + np.count_nonzero(np.diff(np.sort(X, axis=0), axis=0), axis=0)
    is_repeated = (counts >= max(MIN_GROUP_COUNT, len(X) / MAX_GROUP_SIZE)) & (2 * counts <= len(X))
    columns = np.flatnonzero(is_repeated & (X % 1 > 0).any(axis=0))[:MAX_COMPARED_COLUMNS]
    for first, second in itertools.combinations(columns, 2):
        if counts[first] == counts[second]:
            keys = hash_rows(pair := X[:, [first, second]])
            is_same_partition = len(np.unique(keys)) == counts[first]
            if is_same_partition and abs(stats.spearmanr(pair).statistic) < MAX_CORRELATION:
                return keys
    return None

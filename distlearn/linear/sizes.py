"""The sizes of samples and matrices. They follow from shapes alone, never from the cluster."""

from distlearn.engine.driver_sample import DriverSample
from distlearn.linear.problem import LinearProblem

MAX_DENSE_FEATURES = 8192
MAX_DENSE_FEATURES_IF_SPARSE = 2048
MAX_LOW_RANK_BYTES = 2**30
MAX_LOW_RANK_ROWS = 8192
# Outputs have separate Hessians while these fit, and otherwise share them.
MAX_HESSIAN_BYTES = 2**29
# For a float64 feature matrix on the driver.
MAX_FEATURE_BYTES = 2**28
# Enough to estimate the magnitude of a cost.
COST_SAMPLE_ROWS = 512


def select_hessian_sample_size(feature_count: int) -> int:
    """Return the rows that estimate a Hessian: eight per feature, or more if they are cheap."""
    cheap_row_count = min(2**33 // feature_count**2, 65536)
    return min(max(8 * feature_count, cheap_row_count), max(4 * feature_count, 32768), 65536)


def has_dense_hessian(problem: LinearProblem) -> bool:
    """Return whether a D × D matrix is affordable."""
    limit = MAX_DENSE_FEATURES_IF_SPARSE if problem.operator.is_sparse else MAX_DENSE_FEATURES
    return problem.feature_count <= limit


def has_low_rank_hessian(problem: LinearProblem, row_count: int) -> bool:
    """Return whether a Hessian from `row_count` rows is better stored as their features."""
    needs_matrix = problem.penalty.l1 or problem.summary or problem.operator.is_sparse
    return row_count < problem.feature_count and not needs_matrix


def get_max_hessian_rows(problem: LinearProblem, sample: DriverSample, matrix_count: int) -> int:
    feature_count = problem.feature_count
    if not has_dense_hessian(problem) and not problem.operator.is_sparse:
        return min(MAX_LOW_RANK_ROWS, MAX_LOW_RANK_BYTES // (4 * feature_count))
    size = select_hessian_sample_size(feature_count)
    if sample.is_complete and problem.loss.is_quadratic:
        return 2 * size  # the exact Hessian saves the solver all its passes
    if matrix_count == 1:
        return size
    return min(size // 2, max(2 * size // matrix_count, 4 * feature_count))


def is_on_driver(problem: LinearProblem, sample: DriverSample) -> bool:
    """Return whether `sample` has all rows, and few enough for an exact Hessian on the driver."""
    row_count = sample.rows.row_count
    has_hessian = has_dense_hessian(problem) or has_low_rank_hessian(problem, row_count)
    max_row_count = get_max_hessian_rows(problem, sample, matrix_count=1)
    return has_hessian and sample.is_complete and row_count <= max_row_count


def is_solved_by_sample(problem: LinearProblem, sample: DriverSample) -> bool:
    """Return whether the initial solution on `sample` is that of all rows."""
    max_row_count = 2 * select_hessian_sample_size(problem.feature_count)
    return sample.is_complete and sample.rows.row_count <= max_row_count

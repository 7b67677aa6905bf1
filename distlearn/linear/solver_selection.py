"""What `solver="auto"` runs. Shapes alone decide, so the cluster cannot change a result."""

from scipy import sparse

from distlearn.engine.training_data import TrainingData
from distlearn.linear.problem import LinearProblem
from distlearn.linear.sizes import has_dense_hessian, is_solved_by_sample
from distlearn.solvers.averaged_sgd import MIN_ROWS_FOR_BATCHES, AveragedSGD
from distlearn.solvers.base import Solver
from distlearn.solvers.direct import Direct
from distlearn.solvers.lbfgs import LBFGS

# With a good preconditioner, SGD converges within this many passes. Otherwise L-BFGS does better.
SGD_PASSES = 3
SGD_ROUNDS = 5
# The passes of each stage. Unless the loss is quadratic, each stage has a new preconditioner.
QUADRATIC_STAGE_PASSES = [1000]
STAGE_PASSES = [15, 30, *[60] * 16]
# Up to here, Direct's matrices take about 250 MB of a task's memory.
MAX_DIRECT_FEATURES = 3072
# The passes that an iterative solver takes, by the minimum number of rows per feature.
EXPECTED_PASSES = {500: 1, 100: 3, 0: 5}
# The operations per feature for one stored entry of a sparse row.
SPARSE_ENTRY_FLOPS = 16
# Proximal steps are costly on the driver, so a lasso is solved directly up to this ratio.
MAX_DIRECT_LASSO_ROWS_PER_FEATURE = 5000
# The overhead of a round, in floating-point operations.
LAZY_ROUND_FLOPS, LOCAL_ROUND_FLOPS = 5e9, 5e8


def select_solvers(problem: LinearProblem, data: TrainingData, is_on_driver: bool) -> list[Solver]:
    """Return the solvers to run until one converges."""
    is_quadratic, l1 = problem.loss.is_quadratic, problem.penalty.l1
    is_direct = is_on_driver or (is_quadratic and _is_direct_faster(problem, data))
    solvers: list[Solver] = [Direct()] if is_direct else []
    if data.engine.row_count >= MIN_ROWS_FOR_BATCHES and not l1:
        solvers.append(AveragedSGD(SGD_PASSES, random_state=data.seed))
    for passes in QUADRATIC_STAGE_PASSES if is_quadratic else STAGE_PASSES:
        solvers.append(AveragedSGD(passes, random_state=data.seed) if l1 else LBFGS(passes))
    return solvers


def _is_direct_faster(problem: LinearProblem, data: TrainingData) -> bool:
    feature_count, row_count = problem.feature_count, data.engine.row_count
    if feature_count > MAX_DIRECT_FEATURES or not has_dense_hessian(problem):
        return False
    if problem.operator.has_network:  # the Gram matrix costs less than the features
        return True
    if is_solved_by_sample(problem, data.sample):  # one cheap pass confirms the starting point
        return False
    if problem.penalty.l1:
        return row_count < MAX_DIRECT_LASSO_ROWS_PER_FEATURE * feature_count
    flops, X = problem.operator.flops_per_feature, data.sample.rows.X
    if sparse.issparse(X):
        flops = min(flops, SPARSE_ENTRY_FLOPS * (2 + X.nnz / X.shape[0]))
    passes = next(n for ratio, n in EXPECTED_PASSES.items() if row_count >= ratio * feature_count)
    extra_rounds = passes - 1 + (SGD_ROUNDS - 1) * (row_count >= MIN_ROWS_FOR_BATCHES)
    round_flops = LAZY_ROUND_FLOPS if data.engine.rows.is_lazy else LOCAL_ROUND_FLOPS
    extra_pass_flops = (passes - 1) * row_count * feature_count * (flops + 4 * problem.output_count)
    # Beyond one pass, Direct stores and multiplies the features, and factors the result.
    direct_flops = row_count * feature_count * (100 + 1.2 * feature_count) + feature_count**3
    return direct_flops < extra_pass_flops + extra_rounds * round_flops

"""The cases by name, in the order of the report.

A case takes a `Runner` and yields its results: each a `Comparison` with baselines, or a `Row` of
another table. It raises `SkipCase` if an option or a package that it needs is missing.
"""

from benchmarks.cases import (
    accuracy,
    clusters,
    decoding,
    equal_error,
    fitting,
    kernel,
    lvq,
    prediction,
    processes,
    rounds,
    scaling,
    sequential_sgd,
    tables,
    training,
)

CASES = {
    "tables": tables.measure_table_losses,
    "equal-loss": tables.time_equal_loss,
    "learning-curve": tables.measure_learning_curve,
    "later-dates": tables.measure_later_dates,
    "poisson": tables.measure_poisson_deviance,
    "accuracy": accuracy.measure_accuracy,
    "row-order": tables.measure_row_orders,
    "workers": clusters.time_worker_processes,
    "out-of-core": clusters.measure_out_of_core_fit,
    "training-costs": training.measure_training_costs,
    "pairs": fitting.time_paired_features,
    "regression": fitting.time_regression,
    "wide": fitting.time_wide_regression,
    "tall": fitting.time_tall_regression,
    "very-wide": scaling.time_very_wide_regression,
    "variants": fitting.time_regression_variants,
    "sparse": fitting.time_sparse_regression,
    "shapes": fitting.time_odd_shapes,
    "xgpr": equal_error.compare_xgpr,
    "defaults": equal_error.compare_defaults,
    "binary": fitting.time_binary_logistic,
    "10-classes": fitting.time_10_classes,
    "100-classes": fitting.time_100_classes,
    "predict": prediction.time_prediction,
    "small": fitting.time_small_data,
    "command": processes.time_commands,
    "start-up": processes.time_start_up,
    "overhead": scaling.measure_overhead,
    "growth": scaling.measure_row_scaling,
    "decoding": decoding.time_decoding,
    "kernel": kernel.time_kernel,
    "sequential-sgd": sequential_sgd.time_sequential_sgd,
    "lvq": lvq.time_lvq,
    "rounds": rounds.time_rounds,
}

"""Numba kernels. The imports are lazy, so a process loads only the kernels that it calls."""

# ruff: noqa: F401
lazy from distlearn.backends.cpu.cells import (
    compute_cell_covariances,
    gather_cell_sums,
    hash_cells,
    sum_by_key,
)
lazy from distlearn.backends.cpu.features import CompiledFeatures, compile_features
lazy from distlearn.backends.cpu.lasso import run_coordinate_descent
lazy from distlearn.backends.cpu.linear import compute_loss_gradient, predict_raw, transform_rows
lazy from distlearn.backends.cpu.losses import compute_loss_derivatives
lazy from distlearn.backends.cpu.lvq import compute_class_distances, compute_lvq_sums
lazy from distlearn.backends.cpu.network import (
    apply_cosine,
    apply_relu,
    backpropagate_relu,
    gather_embeddings,
    index_embeddings,
    normalize_gradient,
    scatter_embeddings,
    update_embeddings,
)
lazy from distlearn.backends.cpu.piecewise import evaluate_piecewise_functions, standardize_columns
lazy from distlearn.backends.cpu.sgd import compute_step_size, run_sgd_steps

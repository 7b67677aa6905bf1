"""GLVQ, GMLVQ and LGMLVQ through their public interface."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import datasets
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks
from threadpoolctl import threadpool_limits

import distlearn as dl
from distlearn import GLVQ, GMLVQ, LGMLVQ

X, y = datasets.load_iris(return_X_y=True)
each_model = pytest.mark.parametrize("model_class", [GLVQ, GMLVQ, LGMLVQ])
each_solver = pytest.mark.parametrize("solver", ["wgd", "lbfgs", "averaged-sgd"])


def make_sorted_blobs(row_count):
    rng = np.random.default_rng(0)
    labels = np.sort(rng.integers(3, size=row_count))
    return rng.normal(size=(row_count, 4)) * [1, 1, 1, 5] + 3 * np.eye(4)[labels], labels


@parametrize_with_checks([GLVQ(), GMLVQ(), LGMLVQ()])
def test_estimators_pass_scikit_learn_checks(estimator, check):
    if check.func.__name__ == "check_sample_weight_equivalence_on_dense_data":
        # The check's tolerance is 1e-7, below the precision of float32.
        estimator = clone(estimator).set_params(dtype="float64")
    check(estimator)


@each_model
@each_solver
def test_defaults_converge_and_classify(model_class, solver):
    model = model_class(solver_type=solver, random_state=0).fit(X, y)
    assert model.converged_ and model.n_passes_ < 100
    assert model.score(X, y) >= 0.96


@each_solver
def test_convergence_detects_plateau_of_slowly_decreasing_cost(solver):
    data = datasets.load_breast_cancer(return_X_y=True)
    model = LGMLVQ(solver_type=solver, random_state=0).fit(*data)
    assert model.converged_ and model.n_passes_ < 1500
    assert model.score(*data) >= 0.97


@pytest.mark.parametrize("model_class", [GMLVQ, LGMLVQ])
def test_averaged_sgd_does_not_stall_between_prototypes(model_class):
    data = datasets.load_wine(return_X_y=True)
    model = model_class(prototype_n_per_class=2, random_state=0)
    sgd, wgd = (
        min(entry["fun"] for entry in model.set_params(solver_type=name).fit(*data).history_)
        for name in ("averaged-sgd", "wgd")
    )
    assert sgd < wgd + 0.04 * len(data[1])


@pytest.mark.parametrize("model_class", [GMLVQ, LGMLVQ])
@each_solver
def test_learned_metric_handles_unstandardized_columns(model_class, solver):
    data = datasets.load_wine(return_X_y=True)
    X_train, X_test, y_train, y_test = train_test_split(*data, random_state=0)
    model = model_class(solver_type=solver, random_state=0).fit(X_train, y_train)
    assert model.score(X_test, y_test) >= 0.95
    np.testing.assert_allclose(np.trace(model.lambda_, axis1=-2, axis2=-1), 1)


@each_model
@each_solver
def test_solvers_converge_on_sorted_blocks(model_class, solver):
    X, y = make_sorted_blobs(100_000)
    model = model_class(solver_type=solver, random_state=0).fit(X, y)
    assert model.score(X, y) >= np.mean(X[:, :3].argmax(axis=1) == y) - 0.003


@each_model
@pytest.mark.parametrize(
    ("scale", "offset"), [(1e-3, 0), (1e3, 0), (1e-30, 0), (1e30, 0), (1, 1e9)]
)
def test_fit_is_invariant_to_scale_and_offset(model_class, scale, offset):
    baseline = model_class(random_state=0).fit(X, y)
    transformed = model_class(random_state=0).fit(X * scale + offset, y)
    np.testing.assert_allclose(
        (transformed.prototypes_ - offset) / scale, baseline.prototypes_, atol=1e-2
    )
    np.testing.assert_array_equal(transformed.predict(X * scale + offset), baseline.predict(X))


@each_model
def test_sample_weights_equal_repeated_rows(model_class):
    counts = np.arange(len(X)) % 4
    model = model_class(dtype="float64", random_state=0)
    repeated = model.fit(X.repeat(counts, axis=0), y.repeat(counts)).prototypes_
    for unit in (1, 1e-60, 1e60):
        np.testing.assert_allclose(model.fit(X, y, counts * unit).prototypes_, repeated, atol=1e-7)


def test_prototypes_start_at_weighted_class_means():
    X, y = make_sorted_blobs(50_000)
    weight = np.exp(X[:, 0])
    model = GLVQ(solver_params={"callback": lambda state: True}).fit(X, y, weight)
    means = [np.average(X[y == label], axis=0, weights=weight[y == label]) for label in range(3)]
    np.testing.assert_allclose(model.prototypes_, means, atol=1e-3)


@each_model
def test_prototype_without_nearest_rows_does_not_move(model_class):
    start = np.vstack([X[[0, 50, 100]], np.full(4, 1000)])
    model = model_class(prototype_n_per_class=[1, 1, 2], prototype_init=start).fit(X, y)
    np.testing.assert_array_equal(model.prototypes_[3], start[3])
    assert model.score(X, y) > 0.95


@pytest.mark.parametrize("model", [GLVQ(distance_type="euclidean"), GMLVQ(), LGMLVQ()])
def test_rows_equal_to_prototypes_give_finite_outputs(model):
    rows = np.array([[0.0, 0], [0, 0], [1, 1]])
    model.set_params(prototype_init=rows).fit(rows, [0, 1, 2])
    assert model.predict(rows[2:]) == 2
    assert np.isfinite(model.decision_function(rows)).all()


def test_several_prototypes_cover_bimodal_class():
    X, cluster = datasets.make_blobs(400, centers=[[0, 0], [9, 0], [9, 9], [0, 9]], random_state=0)
    for model_class in (GLVQ, GMLVQ, LGMLVQ):
        model = model_class(prototype_n_per_class=2, random_state=0).fit(X, cluster % 2)
        assert model.score(X, cluster % 2) > 0.99


def test_constant_column_has_zero_relevance():
    model = GMLVQ(random_state=0).fit(np.column_stack([X, np.full(len(X), 0.1)]), y)
    assert model.lambda_[-1, -1] < 1e-6


def test_explicit_step_size_selects_sklvq_defaults():
    params = {"solver_params": {"step_size": 0.1, "max_runs": 8}, "random_state": 0}
    explicit = GMLVQ(activation_params={"beta": 1}, relevance_init="identity", **params)
    np.testing.assert_array_equal(GMLVQ(**params).fit(X, y).omega_, explicit.fit(X, y).omega_)


def test_max_runs_are_completed_without_warning():
    for max_runs in (2, 80):
        model = GMLVQ(solver_params={"max_runs": max_runs}).fit(X, y)
        assert (model.n_iter_, model.n_passes_, len(model.history_)) == (
            max_runs,
            max_runs + 1,
            max_runs + 1,
        )


def test_pass_limit_raises_convergence_warning():
    with pytest.warns(ConvergenceWarning, match="3 passes"):
        model = GMLVQ(solver_type="lbfgs", solver_params={"max_passes": 3}).fit(X, y)
    assert not model.converged_


def test_solver_instance_is_not_mutated_and_callback_receives_parameters():
    states = []
    solver = dl.WaypointGradientDescent(step_size="auto", callback=states.append)
    expected = solver.get_params()
    model = GMLVQ(solver_type=solver, solver_params={"max_runs": 5}).fit(X, y)
    assert solver.get_params() == expected
    assert len(states) == 6
    np.testing.assert_array_equal(
        states[-1]["variables"], np.append(model.prototypes_, model.omega_)
    )


def test_scaled_projection_preserves_model_distances():
    model = GMLVQ(relevance_n_components=2, random_state=0)
    points = model.fit_transform(X, y, scale=True)
    offsets = points[:, None] - model.transform(model.prototypes_, scale=True)
    distances = np.sum(offsets[..., :2] ** 2, axis=2)
    margin = distances[:, 1:].min(axis=1) - distances[:, 0]
    np.testing.assert_allclose(model.decision_function(X)[:, 0], margin, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(model.transform(X), X @ model.omega_hat_.T)
    first = model.eigenvectors_[0]
    np.testing.assert_allclose(model.lambda_ @ first, model.eigenvalues_[0] * first)


@pytest.mark.parametrize("model_class", [GMLVQ, LGMLVQ])
@pytest.mark.parametrize("n_components", [1, 2, 3])
def test_eigendecomposition_reconstructs_lambda(model_class, n_components):
    model = model_class(relevance_n_components=n_components, solver_params={"max_runs": 2}).fit(
        X, y
    )
    values, vectors = model.eigenvalues_, model.eigenvectors_
    assert (np.diff(values) <= 0).all()
    np.testing.assert_allclose(vectors @ vectors.mT - np.eye(4), 0, atol=1e-12)
    reconstructed = vectors.mT @ (values[..., None] * vectors)
    np.testing.assert_allclose(reconstructed, model.lambda_, atol=1e-12)


def test_local_projections_stack_along_last_axis():
    model = LGMLVQ(relevance_init="random", random_state=0).fit(X, y)
    projections = model.transform(da.from_array(X, 70), scale=True, omega_hat_index=[0, 2])
    assert projections.shape == (150, 4, 2)
    np.testing.assert_allclose(projections[..., 1], model.transform(X, True, 2), atol=1e-12)
    assert model.transform(X[:1], omega_hat_index=[1]).shape == (1, 4)


@pytest.mark.parametrize("index", [3, [0, -4], 1.0, "a", []], ids=str)
def test_invalid_omega_hat_index_is_rejected(index):
    with pytest.raises(ValueError, match=r"omega_hat_index.*3 matrices"):
        LGMLVQ(random_state=0).fit(X, y).transform(X, omega_hat_index=index)


def test_projection_works_in_pipeline():
    classifier = dl.RandomFeatureClassifier(
        transformer=dl.RandomFourier(n_components=64), alpha=1e-4
    )
    pipeline = make_pipeline(GMLVQ(random_state=0), classifier.set_params(random_state=0))
    assert pipeline.fit(da.from_array(X, 70), y).score(X, y) > 0.95


def test_cluster_fit_on_zarr_equals_single_threaded_fit(request, tmp_path):
    X, y = make_sorted_blobs(70_000)
    dl.write_zarr(da.from_array(X, (10_000, 4)), tmp_path / "X.zarr")
    lazy, names = dl.read_zarr(tmp_path / "X.zarr"), np.array(["a", "b", "c"])[y]
    model = GMLVQ(solver_params={"max_runs": 6}, random_state=0)
    with threadpool_limits(1):
        on_one_thread = model.fit(lazy, names).omega_
    request.getfixturevalue("client")
    np.testing.assert_array_equal(model.fit(lazy, names).omega_, on_one_thread)
    outputs = model.predict(lazy), model.decision_function(lazy), model.transform(lazy)
    assert all(isinstance(output, da.Array) for output in outputs)
    assert np.mean(outputs[0].compute() == names) == model.score(lazy, names) > 0.95


def test_data_frame_column_names_are_kept():
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = GMLVQ().set_output(transform="pandas").fit(frame, y)
    assert model.feature_names_in_.tolist() == list("abcd")
    assert model.transform(frame).columns[0] == "gmlvq0"


def test_verbose_shows_progress(capsys):
    GLVQ(verbose=True).fit(X, y)
    assert "GLVQ" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (GLVQ(solver_type="adam"), "'wgd', 'lbfgs'.*'averaged-sgd'"),
        (GLVQ(solver_type="sgd"), "solver_type must be one of"),
        (GLVQ(solver_type=dl.Direct()), "cannot be Direct"),
        (GLVQ(solver_params={"batch_size": 1}), "solver_params.*max_runs"),
        (GLVQ(solver_params={"step_size": [0.1, 0.2]}), "step_size has 2 entries"),
        (GLVQ(distance_type="adaptive-squared-euclidean"), "distance_type"),
        (GLVQ(activation_type="relu"), "activation_type"),
        (GLVQ(activation_params={"beta": 0}), "beta"),
        (LGMLVQ(activation_params={"beta": 2}), '"identity" takes none'),
        (GLVQ(prototype_n_per_class=[1, 2]), "each of the 3 classes"),
        (GLVQ(prototype_n_per_class=[1, 0, 2]), "at least 1"),
        (GLVQ(prototype_n_per_class=10**9), "3,000,000,000 prototypes; the limit"),
        (GLVQ(prototype_init=np.zeros((2, 4))), r"shape \(3, 4\)"),
        (GLVQ(prototype_init=np.full((3, 4), np.nan)), "NaN"),
        (GLVQ(force_all_finite="allow-nan"), "force_all_finite"),
        (GLVQ(dtype="float16"), "dtype"),
        (GMLVQ(relevance_regularization=0.1), "relevance_regularization"),
        (GMLVQ(relevance_n_components=5), "X has 4 feature"),
        (GMLVQ(relevance_init=np.zeros((4, 4))), "zeros"),
        (LGMLVQ(relevance_localization="row"), "relevance_localization"),
    ],
)
def test_invalid_parameters_are_rejected(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, y)


def test_invalid_data_is_rejected_without_changing_model():
    model = GMLVQ().fit(X, y)
    expected = model.decision_function(X)
    with pytest.raises(ValueError, match=r"zero in all rows of class \[1\]"):
        model.fit(X[:, :2], y, y != 1)
    with pytest.raises(ValueError, match="infinity in row 0"):
        model.fit(X[:, :2] + np.inf, y)
    with pytest.raises(TypeError, match="sparse"):
        model.fit(sparse.csr_array(X), y)
    with pytest.raises(ValueError, match="limit"):
        model.fit(np.zeros((2, 10_000)), [0, 1])
    with pytest.raises(ValueError, match="overflows"):
        model.predict(X * 1e30)
    np.testing.assert_array_equal(model.decision_function(X), expected)

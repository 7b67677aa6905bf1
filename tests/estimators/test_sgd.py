"""The SGD estimators' parameters, defaults and conventions, with either `batch_size`."""

import pickle

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import linear_model
from sklearn.base import clone
from sklearn.datasets import make_friedman1
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.kernel_approximation import RBFSampler
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import estimator_checks_generator, parametrize_with_checks

import distlearn as dl
from distlearn.data import layout
from tests.support import make_nonlinear_classification, make_nonlinear_regression

parametrize_batch_sizes = pytest.mark.parametrize("batch_size", ["auto", 1])


def make_fourier(n_components=64):
    return dl.RandomFourier(n_components, random_state=0)


def make_sgd_regressor(**parameters):
    return dl.SGDRegressor(**{"transformer": make_fourier(), "random_state": 0, **parameters})


def make_sgd_classifier(**parameters):
    return dl.SGDClassifier(**{"transformer": make_fourier(), "random_state": 0, **parameters})


def get_expected_failures(estimator):
    reason = "Repeating rows changes the automatic gamma and alpha."
    if estimator.batch_size == 1:
        reason = "One step of double weight is not two steps."
    return {
        f"check_sample_weight_equivalence_on_{kind}_data": reason for kind in ("dense", "sparse")
    }


@parametrize_with_checks(
    [
        make_model(batch_size=size)
        for make_model in (make_sgd_regressor, make_sgd_classifier)
        for size in ("auto", 1)
    ],
    expected_failed_checks=get_expected_failures,
)
def test_estimator_passes_sklearn_check(estimator, check):
    check(estimator)


@pytest.mark.parametrize("make_model", [make_sgd_regressor, make_sgd_classifier])
def test_sample_weight_equals_repeated_rows_for_fixed_objective(make_model):
    sampler = RBFSampler(gamma=0.1, n_components=8, random_state=0)
    model = make_model(transformer=sampler, alpha=0.01, tol=1e-15, dtype="float64")
    names = get_expected_failures(model)
    checks = [c for _, c in estimator_checks_generator(model) if c.func.__name__ in names]
    assert len(checks) == 2
    for check in checks:
        check(model)


@pytest.fixture(scope="module")
def large_dataset():
    """Enough rows for `batch_size="auto"` to take several batches."""
    return make_nonlinear_regression(100_000)


@pytest.fixture(scope="module", params=["auto", 1])
def base_model(request, large_dataset):
    model = make_sgd_regressor(transformer=make_fourier(8), batch_size=request.param)
    return model.set_params(eta0=0.1, alpha=0.1, max_iter=4, tol=None).fit(*large_dataset)


@pytest.mark.parametrize(
    "change",
    [
        {"transformer": make_fourier(9)},
        {"eta0": 0.2},
        {"C": 2.0},
        {"alpha": 0.02},
        {"l1_ratio": 0.1},
        {"intercept_decay": 0.5},
        {"normalize": True},
        {"fit_intercept": False},
        {"max_iter": 1},
        {"tol": 1e9},
        {"learning_rate": "constant"},
        {"learning_rate": "pegasos"},
        {"learning_rate": "inv_scaling"},
        {"power_t": 0.3},
        {"average": False},
        {"average": 150_000},
        {"random_state": 1},
        {"shuffle": False},
        {"early_stopping": True},
        {"dtype": "float64"},
    ],
    ids=str,
)
def test_parameter_changes_predictions(large_dataset, base_model, change):
    X, y = large_dataset
    changed_model = clone(base_model).set_params(**change).fit(X, y)
    assert not np.array_equal(changed_model.predict(X[:9]), base_model.predict(X[:9]))


@parametrize_batch_sizes
@pytest.mark.parametrize("fast_solver", [True, False])
def test_fast_solver_bypasses_transform(batch_size, fast_solver, monkeypatch):
    calls, transform = [], RBFSampler.transform
    monkeypatch.setattr(RBFSampler, "transform", lambda *a: calls.append(1) or transform(*a))
    sampler = RBFSampler(n_components=8)
    make_sgd_regressor(transformer=sampler, batch_size=batch_size, fast_solver=fast_solver).fit(
        *make_nonlinear_regression(50)
    )
    assert bool(calls) != fast_solver
    assert not hasattr(sampler, "random_weights_")


@parametrize_batch_sizes
@pytest.mark.parametrize("verbose", [True, False])
def test_verbose_controls_progress_bar(batch_size, verbose, capsys):
    make_sgd_regressor(batch_size=batch_size, verbose=verbose).fit(*make_nonlinear_regression(50))
    assert ("passes" in capsys.readouterr().err) == verbose


@parametrize_batch_sizes
@pytest.mark.parametrize("parameters", [{}, {"normalize": True}, {"average": False}], ids=str)
def test_defaults_approach_exact_fit_on_sorted_rows_with_large_mean(batch_size, parameters):
    X, y = make_nonlinear_regression(20_000)
    X, y = X[y.argsort()], np.sort(y) + 1000
    exact = dl.RandomFeatureRegressor(make_fourier(), solver="direct").fit(X, y)
    model = make_sgd_regressor(batch_size=batch_size, **parameters).fit(X, y)
    assert model.score(X, y) > exact.score(X, y) - 0.02 > 0.7


@pytest.mark.parametrize("loss", ["logistic", "hinge", "squared_hinge"])
@pytest.mark.parametrize(
    ("class_count", "stopping"), [(2, {}), (5, {"max_iter": 15, "tol": None})], ids=str
)
def test_sequential_sgd_handles_blocks_sorted_by_label(loss, class_count, stopping, monkeypatch):
    monkeypatch.setattr(layout, "MAX_BLOCK_ROWS", 200)
    X, y = make_nonlinear_classification(8000, class_count)
    X, y = X[y.argsort()], np.array(list("abcde"))[np.sort(y)]
    exact = make_sgd_classifier(transformer=make_fourier(32), loss=loss).fit(X, y)
    model = clone(exact).set_params(batch_size=1, **stopping).fit(X, y)
    assert model.score(X, y) > exact.score(X, y) - 0.03 > 1 / class_count + 0.15


@pytest.mark.parametrize("learning_rate", dl.SGDRegressor.LEARNING_RATE)
@pytest.mark.parametrize("normalize", [False, True])
def test_sequential_sgd_approaches_exact_fit_with_any_schedule(learning_rate, normalize):
    X, y = make_friedman1(1000, noise=1, random_state=0)
    exact = make_sgd_regressor(normalize=normalize).fit(X, y)
    model = clone(exact).set_params(batch_size=1, learning_rate=learning_rate).fit(X, y)
    assert model.score(X, y) > exact.score(X, y) - 0.02


def test_auto_step_is_stable_under_strong_penalty():
    X, y = make_nonlinear_regression(300)
    exact = make_sgd_regressor(alpha=30.0, intercept_decay=30.0).fit(X, y + 5)
    model = clone(exact).set_params(batch_size=1, learning_rate="inv_scaling").fit(X, y + 5)
    assert_allclose(model.predict(X), exact.predict(X), rtol=0.05)


def test_auto_step_converges_with_high_leverage_rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5000, 3))
    X[rng.choice(5000, 15)] *= 1e4
    model = make_sgd_regressor(transformer="passthrough", alpha=0, intercept_decay=0, batch_size=1)
    assert_allclose(model.fit(X, X @ [1, 2, 3]).coef_average_, [1, 2, 3], rtol=1e-3)


def test_partial_fit_applies_sample_weight_across_batches():
    X = np.zeros((10, 1))
    model = make_sgd_regressor(transformer="passthrough", alpha=0, batch_size=1)
    for _ in range(50):
        model.partial_fit(X, np.zeros(10), np.full(10, 1)).partial_fit(
            X, np.ones(10), np.full(10, 99)
        )
    assert model.intercept_average_ > 0.85


def test_float32_matches_float64_after_millions_of_steps():
    X, y = make_nonlinear_regression(500_000)
    single, double = (
        make_sgd_regressor(transformer=make_fourier(16), batch_size=1, alpha=1e-7, dtype=dtype)
        .set_params(max_iter=6, tol=None, shuffle=False)
        .fit(X, y + 1000)
        for dtype in ("float32", "float64")
    )
    assert single.t_ == 3_000_001
    assert_allclose(single.predict(X[:99]), double.predict(X[:99]), rtol=0, atol=1e-4)


@pytest.mark.parametrize("learning_rate", dl.SGDRegressor.LEARNING_RATE)
@pytest.mark.parametrize("eta0", [1e-3, 1e3])
@pytest.mark.parametrize("l1_ratio", [0, 0.5])
def test_batch_mode_reaches_minimum_with_any_schedule(large_dataset, learning_rate, eta0, l1_ratio):
    X, y = large_dataset
    model = make_sgd_regressor(
        transformer=make_fourier(8), learning_rate=learning_rate, eta0=eta0, tol=1e-9
    )
    model.set_params(alpha=0.4, C=4, l1_ratio=l1_ratio, normalize=True, dtype="float64").fit(X, y)

    Z = model.transformer_.transform(X)
    assert_allclose([model.mean_, model.var_], [Z.mean(axis=0), Z.var(axis=0)], rtol=1e-9)
    exact = linear_model.Ridge(0.1 * len(y))
    if l1_ratio:
        exact = linear_model.ElasticNet(0.1, l1_ratio=l1_ratio, tol=1e-10)
    exact.fit(StandardScaler().fit_transform(Z), y)
    assert_allclose(model.coef_average_, exact.coef_, atol=1e-4)
    assert_array_equal(model.coef_average_ == 0, exact.coef_ == 0)
    assert model.t_ == 1 + len(model.history_)


@parametrize_batch_sizes
def test_intercept_decay_is_l2_penalty_on_intercept(batch_size):
    X, y = make_nonlinear_regression(5000)
    model = make_sgd_regressor(
        transformer="passthrough", batch_size=batch_size, alpha=1, C=2, eta0=0.01
    )
    model.set_params(intercept_decay=1).fit(X, y + 3)
    exact = linear_model.Ridge(len(y) / 2, fit_intercept=False).fit(np.c_[X, y * 0 + 1], y + 3)
    assert_allclose(np.r_[model.coef_average_, model.intercept_average_], exact.coef_, atol=0.02)


@parametrize_batch_sizes
def test_normalize_handles_constant_and_badly_scaled_features(batch_size):
    X, _ = make_nonlinear_regression(3000, 3)
    y = X[:, 0] + X[:, 1]
    X = X * [1e4, 1e-3, 0] + [1e6, 5, 0.1]
    model = make_sgd_regressor(transformer="passthrough", normalize=True, batch_size=batch_size)
    assert model.fit(X, y).score(X, y) > 0.99


@parametrize_batch_sizes
def test_fitted_attributes_have_pyrfm_shapes(batch_size):
    X, y = make_nonlinear_regression(200)
    cases_by_output_shape = {
        (): [(make_sgd_regressor, y), (make_sgd_classifier, y > 0)],
        (3,): [
            (make_sgd_regressor, np.c_[y, y, -y]),
            (make_sgd_classifier, np.digitize(y, [-0.5, 0.5])),
        ],
    }
    for output_shape, pairs in cases_by_output_shape.items():
        for make_model, target in pairs:
            model = make_model(batch_size=batch_size).fit(X, target)
            assert model.coef_.shape == model.coef_average_.shape == (*output_shape, 64)
            assert (
                model.intercept_.shape == model.intercept_average_.shape == (output_shape or (1,))
            )
            assert model.mean_ is None and model.var_ is None and model.stochastic


@parametrize_batch_sizes
def test_predict_proba_requires_log_or_logistic_loss(batch_size):
    X, y = make_nonlinear_classification(300)
    log, logistic = (
        make_sgd_classifier(loss=name, batch_size=batch_size) for name in ("log", "logistic")
    )
    with pytest.raises(NotFittedError):
        log.predict_proba(X)
    assert_array_equal(log.fit(X, y).predict_proba(X), logistic.fit(X, y).predict_proba(X))
    assert_allclose(np.exp(log.predict_log_proba(X)).sum(axis=1), 1)
    assert not hasattr(make_sgd_classifier(), "predict_proba")


@parametrize_batch_sizes
def test_balanced_class_weight_raises_rare_class_recall(batch_size):
    X, y = make_nonlinear_regression(10_000, noise=1)
    is_rare = y > np.quantile(y, 0.98)
    unweighted_recall, balanced_recall = (
        make_sgd_classifier(batch_size=batch_size, class_weight=class_weight)
        .fit(X, is_rare)
        .predict(X[is_rare])
        .mean()
        for class_weight in (None, "balanced")
    )
    assert unweighted_recall < 0.3 < 0.7 < balanced_recall


@pytest.mark.parametrize("parameters", [{}, {"normalize": True}], ids=str)
def test_partial_fit_is_one_epoch_of_fit(parameters):
    X, y = make_nonlinear_classification(300)
    model = make_sgd_classifier(
        batch_size=1, alpha=1e-4, eta0=0.01, max_iter=3, tol=None, **parameters
    )
    fitted_at_once = clone(model).fit(X, y)
    for _ in range(3):
        model = pickle.loads(pickle.dumps(model.partial_fit(X, y)))
    assert model.t_ == fitted_at_once.t_ == 901
    assert_allclose(model.decision_function(X), fitted_at_once.decision_function(X), atol=1e-6)


@parametrize_batch_sizes
@pytest.mark.parametrize("normalize", [False, True])
def test_partial_fit_approaches_score_of_fit(batch_size, normalize):
    X, y = make_nonlinear_regression(10_000)
    model = make_sgd_regressor(batch_size=batch_size, normalize=normalize)
    for rows in np.array_split(np.arange(len(y)), 20):
        model.partial_fit(X[rows], y[rows] + 1000)
    assert model.score(X, y + 1000) > make_sgd_regressor().fit(X, y).score(X, y) - 0.04


@parametrize_batch_sizes
def test_warm_start_continues_training(batch_size):
    X, y = make_nonlinear_regression(500)
    model = make_sgd_regressor(batch_size=batch_size, warm_start=True).fit(X, y)
    transformer, t = model.transformer_, model.t_
    assert model.fit(X, y).transformer_ is transformer and model.t_ > t
    with pytest.raises(ValueError, match=r"cannot continue with .*'normalize': True"):
        model.set_params(normalize=True).fit(X, y)


@pytest.mark.parametrize("normalize", [False, True])
def test_early_stopping_restores_best_epoch(normalize):
    X, y = make_nonlinear_regression(150, noise=1)
    model = make_sgd_regressor(
        batch_size=1, alpha=0, tol=None, early_stopping=True, normalize=normalize
    )
    model.set_params(validation_fraction=0.3, n_iter_no_change=3).fit(X, y)
    best_epoch = model.validation_losses_.argmin() + 1
    assert best_epoch < model.n_iter_ == len(model.validation_losses_) < 100
    assert_array_equal(clone(model).set_params(max_iter=best_epoch).fit(X, y).coef_, model.coef_)


@parametrize_batch_sizes
def test_cluster_fit_is_bitwise_identical_and_predicts_lazily(request, batch_size):
    X, y = (da.from_array(array, 35_000) for array in make_nonlinear_regression(105_000))
    model = make_sgd_regressor(transformer=make_fourier(16), batch_size=batch_size, normalize=True)
    local = clone(model).fit(X, y).predict(X[:50]).compute()
    request.getfixturevalue("client")
    remote = model.fit(X, y).predict(X[:50])
    assert isinstance(remote, da.Array)
    assert_array_equal(remote.compute(), local)


@pytest.mark.parametrize(
    "parameters",
    [
        {"eta0": 50.0},
        {"eta0": 1.4, "max_iter": 1, "learning_rate": "constant"},  # diverges without overflow
        {"learning_rate": "pegasos"},
    ],
    ids=str,
)
def test_divergence_names_eta0_and_leaves_model_unchanged(parameters):
    X, y = make_nonlinear_regression(300)
    model = make_sgd_regressor(batch_size=1, alpha=1e-6).fit(X, y)
    expected = model.predict(X)
    with pytest.raises(FloatingPointError, match="eta0"):
        model.set_params(**parameters).fit(X, y)
    assert_array_equal(model.predict(X), expected)


def test_fit_warns_at_max_iter():
    model = make_sgd_regressor(batch_size=1, max_iter=2, tol=1e-6)
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        model.fit(*make_nonlinear_regression(50))
    assert not model.converged_


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"batch_size": 32}, "batch_size must be one of 'auto', 1"),
        ({"learning_rate": "pegasos", "alpha": 0}, "pegasos.*alpha > 0"),
        ({"learning_rate": "pegasos", "l1_ratio": 1}, "pegasos.*l1_ratio < 1"),
        ({"learning_rate": "adaptive"}, "learning_rate"),
        ({"loss": "huber"}, "loss"),
        ({"eta0": 0}, "eta0"),
        ({"C": 0}, "C must"),
        ({"intercept_decay": -1}, "intercept_decay"),
        ({"power_t": -1}, "power_t"),
        ({"max_iter": 0}, "max_iter"),
        ({"tol": -1}, "tol"),
        ({"average": 0.5}, "average"),
        ({"shuffle": "no"}, "shuffle"),
        ({"normalize": "yes"}, "normalize"),
        ({"normalize": True, "transformer": "passthrough"}, "sparse features dense"),
    ],
    ids=str,
)
@pytest.mark.parametrize("make_model", [make_sgd_regressor, make_sgd_classifier])
def test_fit_rejects_invalid_parameters(make_model, parameters, message):
    X, y = make_nonlinear_classification(20)
    with pytest.raises(ValueError, match=message):
        make_model(**parameters).fit(sparse.csr_array(X), y)

"""Predictive standard deviations and intervals."""

import pickle

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import sparse
from sklearn.datasets import make_friedman1

import distlearn as dl
from distlearn.features.base import Supervision
from distlearn.inspection.residuals import LeaveOneOutPredictions
from distlearn.inspection.uncertainty import UncertaintyPredictor
from tests.inspection.support import make_regressor
from tests.persistence.support import FIXTURE_DIRECTORY, save_and_load
from tests.support import make_nonlinear_regression


def compute_coverage(model, X, y):
    mean, std = model.predict(X, return_std=True)
    return np.mean(np.abs(y - mean) < 1.645 * std, axis=0)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_std_matches_ordinary_least_squares(fit_intercept):
    X, y = make_nonlinear_regression(30)
    model = dl.RandomFeatureRegressor("passthrough", alpha=0, fit_intercept=fit_intercept).fit(X, y)
    X_test = 3 * make_nonlinear_regression(9, seed=1)[0]
    A, B = (np.column_stack([x, np.ones(len(x))])[:, : 4 + fit_intercept] for x in (X, X_test))
    noise = np.linalg.lstsq(A, y)[1] / (30 - A.shape[1])
    expected = np.sqrt(noise * (1 + np.diag(B @ np.linalg.solve(A.T @ A, B.T))))
    mean, std = model.predict(X_test, return_std=True)
    np.testing.assert_allclose(std, expected, rtol=1e-6)
    np.testing.assert_array_equal(mean, model.predict(X_test))


@pytest.mark.parametrize(("row_count", "seed_count"), [(100, 8), (400, 4), (150_000, 1)])
def test_intervals_have_nominal_coverage(row_count, seed_count):
    test = make_nonlinear_regression(4000, noise=0.5, seed=99)
    models = (
        make_regressor(alpha="auto").fit(*make_nonlinear_regression(row_count, noise=0.5, seed=s))
        for s in range(seed_count)
    )
    assert 0.87 < np.mean([compute_coverage(model, *test) for model in models]) < 0.93


@pytest.mark.parametrize(
    ("row_count", "column_count", "seed_count"),
    [(150, 10, 6), pytest.param(1000, 30, 2, marks=pytest.mark.slow)],
)
def test_intervals_account_for_feature_learning(row_count, column_count, seed_count):
    test = make_friedman1(3000, column_count, noise=1, random_state=99)
    coverages = []
    for seed in range(seed_count):
        X, y = make_friedman1(row_count, column_count, noise=1, random_state=seed)
        coverages.append(
            compute_coverage(dl.RandomFeatureRegressor(random_state=seed).fit(X, y), *test)
        )
    assert 0.87 < np.mean(coverages) < 0.93


def test_noise_is_estimated_per_target_after_partial_fit():
    X, y = make_nonlinear_regression(6000, noise=0.5)
    Y = np.column_stack([y, 1e3 * (X[:, 0] + 2 * np.random.default_rng(1).normal(size=6000))])
    model = make_regressor().partial_fit(X[:1500], Y[:1500])
    previous = model.predict(X[:9], return_std=True)[1]
    model.partial_fit(X[1500:3000], Y[1500:3000])
    np.testing.assert_allclose(compute_coverage(model, X[3000:], Y[3000:]), 0.9, atol=0.03)
    assert not np.allclose(model.predict(X[:9], return_std=True)[1], previous)


def test_std_grows_with_distance_and_ignores_weight_scale():
    X, y = make_nonlinear_regression(2000)
    points = np.outer([0, 2, 4], np.ones(4))
    std = make_regressor().fit(X, y).predict(points, return_std=True)[1]
    assert std[0] < std[1] < std[2] and std[2] > 2 * std[0]
    padded = make_regressor().fit(np.vstack([X, X]), np.r_[y, -y], np.repeat([7.0, 0.0], 2000))
    np.testing.assert_allclose(padded.predict(points, return_std=True)[1], std, rtol=1e-3)


@pytest.mark.parametrize("solver", ["auto", "direct"])
@pytest.mark.parametrize("alpha", [0, 1e-12])
@pytest.mark.parametrize("transformer", [dl.RandomFourier(256), "passthrough"], ids=str)
def test_std_is_calibrated_for_interpolating_model(transformer, alpha, solver):
    X, y = make_nonlinear_regression(600, 256 if transformer == "passthrough" else 5, noise=0.3)
    model = dl.RandomFeatureRegressor(transformer, alpha=alpha, solver=solver, random_state=0)
    mean, std = model.fit(X[:100], y[:100]).predict(X[100:], return_std=True)
    assert 0.5 < np.std((y[100:] - mean) / std) < 2


@pytest.mark.parametrize(("shape", "alpha"), [((30, 4), 0), ((200, 1), "auto")])
@pytest.mark.parametrize("seed", range(4))
def test_std_matches_errors_on_noiseless_target(shape, alpha, seed):
    rng = np.random.default_rng(seed)
    X, points = rng.random(shape), rng.random((500, shape[1]))
    model = dl.RandomFeatureRegressor(dl.RandomFourier(300), alpha=alpha, random_state=seed)
    mean, std = model.fit(X, np.sin(6 * X[:, 0])).predict(points, return_std=True)
    assert 0.2 < np.median(np.abs(mean - np.sin(6 * points[:, 0])) / std) < 2


def test_std_of_empty_lasso_is_target_deviation():
    X, y = np.random.default_rng(0).normal(size=(500, 4)), np.random.default_rng(1).random(500)
    std = make_regressor(alpha=9.0, l1_ratio=1).fit(X, y).predict(X[:2], return_std=True)[1]
    np.testing.assert_allclose(std, y.std(ddof=1) * (1 + 1 / 500) ** 0.5, rtol=1e-5)


def test_lazy_mean_and_std_share_tasks_and_reuse_noise_model(monkeypatch):
    X, y = make_nonlinear_regression(900)
    model = make_regressor().fit(X, y)
    state, expected = pickle.dumps(model), model.predict(X, return_std=True)
    calls, compute_deviations = [], UncertaintyPredictor.compute_deviations
    monkeypatch.setattr(LeaveOneOutPredictions, "from_sample", None)
    monkeypatch.setattr(
        UncertaintyPredictor,
        "compute_deviations",
        lambda *a: calls.append(len(a[1])) or compute_deviations(*a),
    )
    lazy = model.predict(da.from_array(X, (300, -1)), return_std=True)
    assert not calls
    np.testing.assert_allclose(dask.compute(*lazy, scheduler="sync"), expected, atol=1e-6)
    assert sum(calls) == 900
    assert pickle.dumps(model) == state


@pytest.mark.parametrize(
    ("model", "column_count", "message"),
    [
        (dl.RandomFeatureRegressor("passthrough", alpha=1.0), 3000, r"many features \(3000\)"),
        (dl.SGDRegressor("passthrough", batch_size=1, max_iter=1, tol=None), 4, "batch_size=1"),
    ],
)
def test_std_is_rejected_without_covariance(model, column_count, message):
    X, y = make_nonlinear_regression(60, column_count)
    model.fit(sparse.csr_array(X), y)
    with pytest.raises(ValueError, match=message):
        model.predict(X, return_std=True)
    with pytest.raises(ValueError, match=message):
        model.predict_interval(X)


def compute_hits(model, X, y, **options):
    """Return whether each target lies in its interval."""
    intervals = model.predict_interval(X, **options)
    return (intervals[..., 0] <= y) & (y <= intervals[..., 1])


def make_two_noise_levels(row_count, seed):
    """The last column has no effect on the mean, and changes the noise tenfold."""
    X, mean = make_nonlinear_regression(row_count, noise=0, seed=seed)
    noise = np.random.default_rng(seed + 1).normal(size=row_count)
    return X, mean + np.where(X[:, -1] > 0, 2.0, 0.2) * noise


@pytest.mark.parametrize("loss", ["squared", "huber", "quantile"])
def test_intervals_and_std_follow_tenfold_noise(loss):
    model = make_regressor(64, loss=loss).fit(*make_two_noise_levels(6000, seed=0))
    X, y = make_two_noise_levels(8000, seed=9)
    hits, (mean, std) = compute_hits(model, X, y), model.predict(X, return_std=True)
    assert 0.88 < hits.mean() < 0.92
    for half in (X[:, -1] > 0, X[:, -1] <= 0):
        assert 0.85 < hits[half].mean() < 0.95
        assert 0.85 < np.std(((y - mean) / std)[half]) < 1.15
    for coverage in (0.5, 0.99):
        assert compute_hits(model, X, y, coverage=coverage).mean() == pytest.approx(coverage, 0.04)


@pytest.mark.parametrize("loss", ["squared", "poisson", "gamma", "tweedie"])
def test_intervals_cover_each_fifth_of_skewed_target(loss):
    X, y = make_nonlinear_regression(20000, noise=0.7)
    y = np.exp(y)
    model = make_regressor(64, loss=loss).fit(X[:10000], y[:10000])
    hits = compute_hits(model, X[10000:], y[10000:])[model.predict(X[10000:]).argsort()]
    np.testing.assert_allclose(hits.reshape(5, -1).mean(axis=1), 0.9, atol=0.04)
    assert loss == "squared" or model.predict_interval(X).min() >= 0


def test_leave_one_out_predictions_match_refits():
    X, y = make_nonlinear_regression(25)
    weight = np.random.default_rng(0).uniform(0.2, 3, 25)
    model = dl.RandomFeatureRegressor("passthrough", alpha=0).fit(X, y, weight)
    actual = LeaveOneOutPredictions.from_sample(model._model, model._noise.sample).raw[:, 0]
    expected = [model.fit(X, y, weight * (np.arange(25) != i)).predict(X)[i] for i in range(25)]
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_copies_of_a_row_are_left_out_together():
    X, y = make_nonlinear_regression(3000, noise=0.5)
    model = make_regressor(256).fit(np.tile(X[:150], (3, 1)), np.tile(y[:150], 3))
    assert 0.84 < compute_hits(model, X[150:], y[150:]).mean() < 0.96


def test_cube_labels_bounds_and_contributions_of_several_outputs():
    X, y = make_nonlinear_regression(200)
    cube = xr.Dataset({f"x{i}": (("a", "b"), X[:, i].reshape(20, 10)) for i in range(4)})
    labels = xr.DataArray(np.digitize(y, [-0.5, 0.5]).reshape(20, 10), dims=("a", "b"))
    classifier = dl.RandomFeatureClassifier("passthrough", alpha=1e-3).fit(cube, labels)
    sums = classifier.predict_contributions(cube).sum("output")
    assert sums.dims == ("a", "b", "target")
    np.testing.assert_allclose(sums, classifier.decision_function(cube), atol=1e-6)
    intervals = make_regressor(16).fit(cube, labels).predict_interval(cube)
    assert (intervals.sel(output="lower") < intervals.sel(output="upper")).all()


def test_equal_rows_get_equal_noise():
    """Among equal rows, a leave-one-out prediction is a function of the row's own residual."""
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(6000, 1)).astype(float)
    y = X[:, 0] + rng.normal(size=6000)
    model = make_regressor(16).fit(X[:3000], y[:3000])
    np.testing.assert_allclose(model.predict(X, return_std=True)[1], 1, atol=0.06)
    assert 0.87 < compute_hits(model, X[3000:], y[3000:]).mean() < 0.93


def test_noise_follows_categories_and_missing_values_of_lazy_table():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"site": rng.choice(list("abcd"), 3000), "x": rng.normal(size=3000)})
    X.loc[::5, "x"] = np.nan
    noise = np.where(X["site"] == "b", 5, 1) * np.where(X["x"].isna(), 3, 1)
    model = make_regressor(16).fit(X, noise * rng.normal(size=3000))
    assert np.median(np.abs(np.log(model.predict(X, return_std=True)[1] / noise))) < 0.15
    intervals = model.predict_interval(dd.from_pandas(X, npartitions=2)).compute(scheduler="sync")
    assert list(intervals) == ["lower", "upper"]
    np.testing.assert_allclose(intervals, model.predict_interval(X), atol=1e-4)


def test_intervals_of_several_targets_survive_chunking_and_saving():
    X, y = make_two_noise_levels(4000, seed=0)
    Y = np.column_stack([y, 1e3 * np.random.default_rng(5).exponential(size=4000)])
    model = make_regressor(32).fit(X[:2000], Y[:2000])
    np.testing.assert_allclose(compute_hits(model, X[2000:], Y[2000:]).mean(axis=0), 0.9, atol=0.03)
    expected = model.predict_interval(X)
    lazy = model.predict_interval(da.from_array(X, ((1, 0, 999, 3000), 2)))
    np.testing.assert_allclose(lazy.compute(scheduler="sync"), expected, rtol=1e-5, atol=1e-4)
    np.testing.assert_array_equal(save_and_load(model).predict_interval(X), expected)
    assert X[7].tobytes() not in pickle.dumps(model)


def test_quantile_list_gives_one_interval():
    X, y = make_nonlinear_regression(4000, noise=0.5)
    model = make_regressor(32, loss="quantile", quantile=[0.1, 0.6, 0.9]).fit(X[:2000], y[:2000])
    assert model.predict_interval(X).shape == (4000, 2)
    assert model.predict(X, return_std=True)[1].shape == (4000, 3)
    assert 0.87 < compute_hits(model, X[2000:], y[2000:]).mean() < 0.93


def test_std_grows_with_error_beyond_training_range_and_stays_bounded():
    X = np.random.default_rng(0).uniform(-1, 1, (2000, 2))
    X[1000:] += 2
    y = np.sin(3 * X[:, 0]) + X[:, 1] ** 2 + np.random.default_rng(1).normal(0, 0.1, 2000)
    model = dl.RandomFeatureRegressor(dl.RandomFourier(64), alpha=1e-3, random_state=0)
    model.fit(X[:1000], y[:1000])
    assert compute_coverage(model, X[1000:], y[1000:]) > 0.6
    assert compute_hits(model, X[1000:], y[1000:]).mean() > 0.6
    assert model.predict([[1e30, 0.0]], return_std=True)[1] < 30 * y[:1000].std()


@pytest.mark.parametrize("alpha", ["auto", 1e-7])
def test_std_matches_errors_under_skewed_weights(alpha):
    X, y = make_nonlinear_regression(2700, noise=0.5)
    weight = np.random.default_rng(1).lognormal(0, 2, 700)
    model = make_regressor(256, alpha=alpha).fit(X[:700], y[:700], weight)
    mean, std = model.predict(X[700:], return_std=True)
    assert 0.7 < np.std((y[700:] - mean) / std) < 1.4


def test_small_batches_accumulate_and_loaded_model_keeps_noise_until_recalibrated():
    X, y = make_nonlinear_regression(3000, noise=0.5)
    model = make_regressor(16).partial_fit(X[:20], 0 * y[:20])
    for rows in np.split(np.arange(1000), 25):
        model.partial_fit(X[rows], y[rows])
    assert 0.86 < compute_hits(model, X[1000:], y[1000:]).mean() < 0.94
    loaded = save_and_load(model).partial_fit(X[:1], y[:1])
    np.testing.assert_allclose(loaded.predict_interval(X), model.predict_interval(X), atol=0.3)
    loaded.partial_fit(X, y + 5 * np.random.default_rng(1).normal(size=3000))
    assert loaded.predict(X, return_std=True)[1].mean() > 4


def test_learned_features_are_calibrated_on_validation_rows_alone(monkeypatch):
    monkeypatch.setattr(dl.RandomFourier, "get_supervision", lambda _: Supervision(0, True))
    X, y = make_nonlinear_regression(6000, noise=0.1)
    noise = 3 * np.random.default_rng(1).normal(size=6000)
    model = make_regressor(32).fit(X[:1000], y[:1000], X_val=X, y_val=y + noise)
    assert np.median(model.predict(X, return_std=True)[1]) == pytest.approx(3, rel=0.1)
    is_held_out = np.isin(X[:, 0], model.fit(X, y)._noise.sample.rows.X[:, 0])
    assert 0.05 < is_held_out.mean() < 0.15
    model.fit(X, y + noise * is_held_out)
    assert np.median(model.predict(X, return_std=True)[1]) == pytest.approx(3, rel=0.1)


def test_many_rows_need_no_covariance():
    X, y = make_nonlinear_regression(4000, noise=1)
    model = dl.SGDRegressor("passthrough", batch_size=1, max_iter=2, tol=None, random_state=0)
    model.fit(sparse.csr_array(X[:2000]), y[:2000])
    assert 0.87 < compute_hits(model, sparse.csr_array(X[2000:]), y[2000:]).mean() < 0.93


@pytest.mark.parametrize("loss", ["squared", "gamma"])
def test_offset_moves_intervals_with_predictions(loss):
    X, y = make_nonlinear_regression(4000, noise=0.5)
    offset = np.random.default_rng(1).normal(0, 3, 4000)
    y = np.exp(y + offset) if loss == "gamma" else y + offset
    model = make_regressor(32, loss=loss).fit(X[:2000], y[:2000], offset=offset[:2000])
    X, y, offset = X[2000:], y[2000:], offset[2000:]
    assert 0.87 < compute_hits(model, X, y, offset=offset).mean() < 0.93
    expected = model.predict(X, return_std=True)[1] * (np.exp(offset) if loss == "gamma" else 1)
    np.testing.assert_allclose(model.predict(X, return_std=True, offset=offset)[1], expected)


@pytest.mark.parametrize("row_count", [1, 2, 50])
def test_constant_target_gives_finite_intervals(row_count):
    X = np.random.default_rng(0).normal(size=(row_count, 2))
    model = make_regressor(16).fit(X, np.full(row_count, 3.0))
    np.testing.assert_allclose(model.predict_interval(X + 1), 3, atol=1e-3)


def test_invalid_interval_requests_are_rejected():
    X, y = make_nonlinear_regression(50)
    model = make_regressor(16, loss="poisson").fit(X, y**2)
    for coverage in (0, 1, 90, "high"):
        with pytest.raises(ValueError, match="coverage"):
            model.predict_interval(X, coverage)
    with pytest.raises(ValueError, match="no offset"):
        model.predict_interval(X, offset=1.0)
    with pytest.raises(ValueError, match="no offset"):
        model.fit(X, y**2, offset=X[:, 0]).predict(X, return_std=True)
    old = dl.load(FIXTURE_DIRECTORY / "format-1" / "fourier.distlearn")
    with pytest.raises(ValueError, match=r"release 0\.1"):
        old.predict_interval(np.zeros((1, old.n_features_in_)))

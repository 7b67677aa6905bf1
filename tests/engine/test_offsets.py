"""Offsets in training and prediction, for every kind of input."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize
from sklearn.base import clone
from sklearn.metrics import mean_poisson_deviance, r2_score

import distlearn as dl
from tests.linear_support import compute_pointwise_loss, make_regressor

ROW_COUNT = 600

rng = np.random.default_rng(0)
X = rng.normal(size=(ROW_COUNT, 3))
OFFSET = rng.normal(-2, 1, ROW_COUNT) + X[:, 0]
WEIGHTS = rng.uniform(0.2, 2, ROW_COUNT)
AMOUNTS = rng.gamma(3, np.exp(OFFSET + X @ [0.5, -0.5, 0]))
FRAME = pd.DataFrame(X, columns=list("abc")).assign(offset=OFFSET, amount=AMOUNTS)


def make_model(loss="poisson", **parameters):
    return make_regressor(**{"transformer": "passthrough", "loss": loss, "alpha": 0.3} | parameters)


@pytest.fixture(scope="module")
def model():
    return make_model().fit(FRAME[list("abc")], AMOUNTS, offset=OFFSET)


@pytest.fixture(scope="module")
def expected(model):
    return np.exp(X @ model.coef_ + model.intercept_ + OFFSET)


@pytest.mark.parametrize("loss", ["squared", "huber", "poisson", "tweedie", "gamma"])
def test_fit_minimizes_objective_with_offset_and_user_weights(loss):
    model = make_model(loss).fit(X, AMOUNTS, WEIGHTS, offset=OFFSET)

    def compute_cost(parameters):
        raw = X @ parameters[:-1] + parameters[-1] + OFFSET
        losses, _ = compute_pointwise_loss(model, raw[:, None], AMOUNTS)
        ridge = model.alpha / 2 * parameters[:-1] @ parameters[:-1]
        return np.average(losses[:, 0], weights=WEIGHTS) + ridge

    minimum = optimize.minimize(compute_cost, np.zeros(4))
    assert compute_cost(np.r_[model.coef_, model.intercept_]) == pytest.approx(minimum.fun, 1e-3)
    assert model.history_[-1]["fun"] == pytest.approx(minimum.fun, 1e-3)


@pytest.mark.parametrize("loss", ["quantile", "poisson", "tweedie"])
def test_constant_offset_only_moves_intercept(loss):
    expected = make_model(loss, alpha="auto").fit(X, AMOUNTS)
    actual = clone(expected).fit(X, AMOUNTS, offset=20)
    assert actual.alpha_ == pytest.approx(expected.alpha_, 0.01)
    assert actual.intercept_ == pytest.approx(expected.intercept_ - 20, abs=0.01)
    assert_allclose(actual.predict(X, offset=20), expected.predict(X), rtol=0.01, atol=0.01)


def test_partial_fit_approximates_fit_with_offset(model):
    actual = make_model()
    for rows in np.split(np.arange(ROW_COUNT), 2):
        actual.partial_fit(X[rows], AMOUNTS[rows], offset=OFFSET[rows])
    assert_allclose(actual.coef_, model.coef_, atol=0.03)


def test_validation_rows_have_their_own_offset():
    model = make_model("squared", early_stopping=True)
    validation = {"X_val": X[:100], "y_val": AMOUNTS[:100]}
    model.fit(X, AMOUNTS, offset=OFFSET, offset_val=OFFSET[:100], **validation)
    residuals = AMOUNTS[:100] - model.predict(X[:100], offset=OFFSET[:100])
    assert model.validation_losses_.min() == pytest.approx(np.mean(residuals**2) / 2)
    with pytest.raises(ValueError, match="both offset and offset_val"):
        model.fit(X, AMOUNTS, offset=OFFSET, **validation)


@pytest.mark.parametrize("loss", ["squared", "poisson"])
@pytest.mark.parametrize("chunks", [None, 250, (100, 0, 500)])
@pytest.mark.parametrize("offset", [OFFSET, da.from_array(OFFSET, 170)], ids=["numpy", "dask"])
def test_offset_applies_to_all_targets_in_any_chunking(loss, chunks, offset):
    Y, inputs = np.c_[AMOUNTS, 2 * AMOUNTS], X if chunks is None else da.from_array(X, (chunks, 2))
    model = make_model(loss).fit(inputs, Y, offset=offset)
    assert_allclose(model.coef_, make_model(loss).fit(X, Y, offset=OFFSET).coef_, atol=1e-6)
    raw = X @ model.coef_.T + model.intercept_ + OFFSET[:, None]
    predictions = model.predict(inputs, offset=offset)
    assert isinstance(predictions, type(inputs))
    assert_allclose(predictions, raw if loss == "squared" else np.exp(raw))
    assert model.score(inputs, Y, offset=offset) == pytest.approx(r2_score(Y, predictions))


@pytest.mark.parametrize("kind", ["column", "repartitioned", "pandas", "array"])
def test_offset_pairs_with_rows_of_dask_frame(model, expected, kind):
    frame = dd.from_pandas(FRAME, npartitions=3).clear_divisions()
    offset = {
        "column": frame.offset,
        "repartitioned": dd.from_pandas(FRAME.offset, npartitions=2),
        "pandas": FRAME.offset,
        "array": frame.offset.to_dask_array(),
    }[kind]
    inputs = frame[list("abc")]
    assert_allclose(clone(model).fit(inputs, frame.amount, offset=offset).coef_, model.coef_)
    predictions = model.predict(inputs, offset=offset)
    pd.testing.assert_series_equal(predictions.compute(), pd.Series(expected, name="prediction"))
    assert_allclose(
        frame.assign(prediction=predictions).compute().sort_index().prediction, expected
    )


def test_evaluation_adds_offset(model, expected):
    values = dl.evaluate_model(model, FRAME[list("abc")], AMOUNTS, offset=FRAME.offset)
    assert values["mean_poisson_deviance"] == pytest.approx(
        mean_poisson_deviance(AMOUNTS, expected)
    )
    classifier = dl.RandomFeatureClassifier("passthrough").fit(X, OFFSET > 0)
    with pytest.raises(ValueError, match="offset applies to regressors"):
        dl.evaluate_model(classifier, X, OFFSET > 0, offset=OFFSET)


def test_offset_pairs_with_chunks_of_unknown_size():
    frame, model = dd.from_pandas(FRAME, npartitions=3), make_model().fit(X, AMOUNTS)
    actual = model.predict(frame[list("abc")].to_dask_array(), offset=frame.offset)
    assert_allclose(actual, model.predict(X) * np.exp(OFFSET))


def test_offset_aligns_with_cube_by_coordinates():
    coordinates = {"time": range(30), "site": range(20)}
    variables = {name: (list(coordinates), FRAME[name].values.reshape(30, 20)) for name in FRAME}
    cube = xr.Dataset(variables, coordinates).chunk(time=10)
    inputs, offset = cube[list("abc")], cube.offset.isel(time=0, site=slice(None, None, -1))
    y, flat_offset = cube.amount.where(cube.time > 0), np.tile(OFFSET[:20], 30)
    model = make_model().fit(inputs, y, offset=offset.drop_vars("time"))
    expected = make_model().fit(X[20:], AMOUNTS[20:], offset=flat_offset[20:])
    assert_allclose(model.coef_, expected.coef_)
    predictions = model.predict(inputs, offset=offset.drop_vars("time"))
    assert (predictions.name, predictions.chunks) == ("prediction", cube.a.chunks)
    assert_allclose(predictions.values.ravel(), expected.predict(X, offset=flat_offset))


def test_offset_leaves_standard_deviation_unchanged():
    model = dl.SGDRegressor("passthrough").fit(X, AMOUNTS, offset=OFFSET)
    means, deviations = model.predict(X, return_std=True, offset=OFFSET)
    assert_allclose(means, model.predict(X) + OFFSET)
    assert_array_equal(deviations, model.predict(X, return_std=True)[1])


@pytest.mark.parametrize(
    ("offset", "message"),
    [
        (OFFSET[1:], "X and offset have inconsistent lengths"),
        (X, "offset must have one dimension"),
        (np.where(np.arange(ROW_COUNT) == 400, -np.inf, 0), "offset contains infinity in row 400"),
    ],
    ids=["length", "shape", "infinity"],
)
@pytest.mark.parametrize("inputs", [X, da.from_array(X, 250)], ids=["numpy", "dask"])
def test_invalid_offset_is_rejected(inputs, offset, message):
    model = make_model().fit(X, AMOUNTS)
    with pytest.raises(ValueError, match=message):
        model.fit(inputs, AMOUNTS, offset=offset)
    with pytest.raises(ValueError, match=message):
        np.asarray(model.predict(inputs, offset=offset))


def test_log_link_rejects_offset_that_is_no_logarithm():
    with pytest.raises(ValueError, match=r"offset must be a logarithm.*row 0"):
        make_model().fit(X, AMOUNTS, offset=365)

"""Duplicate rows, `groups` and `X_val` in the splits of a fit and of a search."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge

import distlearn as dl
from distlearn.data.block import Block
from distlearn.linear import leave_one_out

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2000, 4))
Y = X[:, 0] + X[:, 1] * X[:, 2] + RNG.normal(size=len(X))
NOISE = RNG.normal(size=len(X))


def build_regressor(transformer=None, **parameters):
    """Its features can memorize a hundred rows."""
    transformer = transformer or dl.RandomFourier(128, gamma=1.0)
    return dl.RandomFeatureRegressor(transformer, random_state=0, **parameters)


def repeat_rows(row_count, repeat_count, jitter=0.0):
    """Return repeated inputs, and the index of each row's original."""
    rng = np.random.default_rng(1)
    indices = rng.permutation(np.repeat(np.arange(row_count), repeat_count))
    return X[indices] + jitter * rng.normal(size=(len(indices), 4)), indices


@pytest.mark.parametrize("jitter", [0, 1e-3], ids=["duplicates", "groups"])
@pytest.mark.parametrize(
    ("repeat_count", "parameters"),
    [(3, {}), (3, {"l1_ratio": 1.0}), (12, {})],
    ids=["leave-one-out", "folds", "holdout"],
)
def test_alpha_is_selected_for_new_rows(repeat_count, parameters, jitter):
    inputs, indices = repeat_rows(100, repeat_count, jitter)
    model = build_regressor(**parameters).fit(
        inputs, NOISE[indices], groups=indices if jitter else None
    )
    assert model.score(X[100:], NOISE[100:]) > -0.1
    if jitter:
        assert model.fit(inputs, NOISE[indices]).score(X[100:], NOISE[100:]) < -0.5


def test_leave_one_group_out_predictions_equal_those_of_refits():
    groups = np.repeat(np.arange(8, dtype=np.uint64), [1, 1, 2, 2, 3, 5, 6, 10])[::-1]
    fractions = np.linspace(1, 2, 30) / 45
    features, y = X[:30] - fractions @ X[:30], Y[:30, None]
    members = leave_one_out._list_groups(Block(features, groups=groups))
    path = leave_one_out._RidgePath(features, fractions, fractions, 1.0, members)
    ridge, predictions = path.select_ridge(y, 1)
    for is_held_out in groups == np.unique(groups)[:, None]:
        refit = Ridge(ridge).fit(features[~is_held_out], y[~is_held_out], fractions[~is_held_out])
        assert_allclose(
            predictions[is_held_out].ravel(), refit.predict(features[is_held_out]).ravel()
        )


def test_default_features_generalize_from_duplicate_rows():
    inputs, indices = repeat_rows(200, 2)
    model = build_regressor(dl.AdaptiveFourier(128))
    expected = model.fit(X[:200], Y[:200]).score(X[200:], Y[200:])
    assert model.fit(inputs, Y[indices]).score(X[200:], Y[200:]) > expected - 0.05


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("jitter", [0, 1e-3], ids=["duplicates", "groups"])
@pytest.mark.parametrize(
    "options", [None, {}, {"batch_size": 1}], ids=["auto", "sgd", "sequential"]
)
def test_early_stopping_holds_out_new_rows(options, jitter):
    inputs, indices = repeat_rows(60, 10, jitter)
    model = build_regressor(alpha=1e-6, early_stopping=True, validation_fraction=0.4)
    if options is not None:
        shared = {"alpha": 1e-6, "early_stopping": True, "validation_fraction": 0.4}
        model = dl.SGDRegressor(model.transformer, random_state=0, **shared, **options)
    model.fit(inputs, NOISE[indices], groups=indices if jitter else None)
    assert model.validation_losses_.min() > 0.2  # memorized rows would have almost none


@pytest.mark.parametrize("jitter", [0, 1e-3], ids=["duplicates", "groups"])
@pytest.mark.parametrize(("row_count", "cv"), [(60, 3), (60, 0.3), (18, 6)])
def test_search_validates_on_new_rows(row_count, cv, jitter):
    inputs, indices = repeat_rows(row_count, 8, jitter)
    search = dl.StreamingSearch(build_regressor(), {"alpha": [1e-6]}, cv=cv, random_state=0)
    search.fit(inputs, NOISE[indices], groups=indices if jitter else None)
    scores = [search.cv_results_[f"split{i}_test_score"][0] for i in range(search.n_splits_)]
    assert (np.array(scores) < 0.5).all()


def test_splits_reject_too_few_groups():
    search = dl.StreamingSearch(build_regressor("passthrough"), {"alpha": [1]}, cv=4)
    with pytest.raises(ValueError, match="cv=4 needs more groups, or distinct rows, than 3"):
        search.fit(X, Y, groups=np.arange(len(X)) % 3)
    with pytest.raises(ValueError, match="at least two groups"):
        build_regressor("passthrough", early_stopping=True).fit(X, Y, groups=np.zeros(len(X)))


def test_target_statistics_do_not_leak_between_duplicate_rows():
    inputs, indices = repeat_rows(500, 2)
    table = pd.DataFrame({"identifier": indices.astype(str), "x": inputs[:, 0]})
    model = build_regressor("passthrough", alpha=1e-6).fit(table, Y[indices])
    assert model.coef_[0] == pytest.approx(1, abs=0.2)
    assert model.score(table, Y[indices]) < 0.5


@pytest.mark.parametrize("category_count", [3, 30, 200])
def test_discrete_inputs_are_learned(category_count):
    codes = np.arange(len(X)) % category_count
    table, y = pd.DataFrame({"code": codes.astype(str)}), np.sign(NOISE[codes]) + 0.3 * X[:, 0]
    model = build_regressor("passthrough", early_stopping=True)
    assert model.fit(table, y).score(table, y) > 0.85
    search = dl.StreamingSearch(build_regressor("passthrough"), {"alpha": [1e-6]}, refit=False)
    assert search.fit(table, y).best_score_ > 0.85
    assert dl.GLVQ(random_state=0).fit(table, y > 0).score(table, y > 0) > 0.95


def test_groups_agree_between_arrays_frames_and_cubes():
    inputs, y, labels = X[:240], Y[:240], np.repeat([f"site {i}" for i in range(12)], 20)
    model = build_regressor("passthrough", early_stopping=True)
    expected = model.fit(inputs, y, groups=labels).validation_losses_[-1]
    frame = dd.from_pandas(pd.DataFrame(inputs, columns=list("abcd")).assign(y=y, g=labels), 3)
    dimensions = "site", "day"
    cube = xr.Dataset(
        {name: (dimensions, x.reshape(12, 20)) for name, x in zip("abcd", inputs.T, strict=True)}
    )
    for *arrays, groups in [
        (da.from_array(inputs, 50), y, da.from_array(labels, 70)),
        (frame[list("abcd")], frame["y"], frame["g"]),
        (
            cube,
            xr.DataArray(y.reshape(12, 20), dims=dimensions),
            xr.DataArray(labels[::20], dims="site"),
        ),
    ]:
        assert model.fit(*arrays, groups=groups).validation_losses_[-1] == pytest.approx(expected)


@pytest.mark.parametrize("row_count", [5, 300, 1500])
def test_validation_rows_select_alpha(row_count):
    inputs, X_val = X[:row_count], da.from_array(X[1500:], 200)
    model = build_regressor("passthrough")
    for y_val, expected in (X_val[:, 0], 1), (-X_val[:, 0], 0):
        model.fit(inputs, inputs[:, 0], X_val=X_val, y_val=y_val)
        assert model.coef_[0] == pytest.approx(expected, abs=0.3)


def test_validation_rows_decide_early_stopping_and_leave_all_rows_to_train():
    model = build_regressor("passthrough", alpha=1e-3)
    expected = model.fit(X[:500], Y[:500]).coef_
    X_val, weights = np.where(X[500:] > 2, np.nan, X[500:]), np.linspace(0, 1, 1500)
    model.set_params(early_stopping=True)
    model.fit(X[:500], Y[:500], X_val=X_val, y_val=Y[500:], sample_weight_val=weights)
    assert_allclose(model.coef_, expected, atol=1e-5)
    loss = np.average((model.predict(X_val) - Y[500:]) ** 2 / 2, weights=weights)
    assert model.validation_losses_.min() == pytest.approx(loss)


def test_validation_labels_may_lack_a_class():
    labels = np.array(["a", "b", "c"])[np.digitize(X[:, 0], [-0.5, 0.5])]
    model, is_held_out = dl.RandomFeatureClassifier("passthrough"), X[:, 0] > -0.5
    model.fit(X[:300], labels[:300], X_val=X[is_held_out], y_val=labels[is_held_out])
    assert_array_equal(model.classes_, ["a", "b", "c"])
    assert model.score(X, labels) > 0.95


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X_val": X}, "both X_val and y_val"),
        ({"X_val": X[:, :2], "y_val": Y}, "In X_val.*has 2 features"),
        ({"X_val": X, "y_val": X}, r"y_val has \(2000, 4\)"),
        ({"X_val": X, "y_val": Y * np.nan}, "In X_val.*y contains NaN"),
        ({"groups": Y[:5]}, "X and groups have inconsistent lengths"),
        ({"groups": X}, "one label per row"),
        ({"groups": [None] * len(X)}, "groups has a missing value in row 0"),
    ],
)
def test_invalid_groups_and_validation_rows_are_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        build_regressor("passthrough").fit(X, Y, **arguments)


def test_lvq_rejects_validation_rows():
    with pytest.raises(ValueError, match="takes no X_val"):
        dl.GLVQ().fit(X, Y > 0, X_val=X, y_val=Y > 0)

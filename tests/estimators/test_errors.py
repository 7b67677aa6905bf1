"""Invalid input raises an early error that names the cause, and preserves the fitted model."""

import pickle

import dask.array as da
import numpy as np
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.preprocessing import FunctionTransformer

import distlearn as dl
from tests.linear_support import make_classifier, make_regressor, shrink_driver_sample
from tests.support import (
    make_nonlinear_classification,
    make_nonlinear_regression,
    make_unreadable_array,
)

parametrize_estimators = pytest.mark.parametrize("make_model", [make_regressor, make_classifier])


@pytest.mark.parametrize(
    ("make_model", "parameters", "message"),
    [
        (make_regressor, {"alpha": -1}, "alpha"),
        (make_regressor, {"alpha": np.nan}, "alpha"),
        (make_regressor, {"alpha": "best"}, "alpha.*'auto'"),
        (make_regressor, {"l1_ratio": 1.5}, "l1_ratio"),
        (make_regressor, {"loss": "hinge"}, "loss.*'squared'"),
        (make_regressor, {"epsilon": 0}, "epsilon"),
        (make_regressor, {"quantile": 1}, "quantile"),
        (make_regressor, {"solver": "admm"}, "solver.*'lbfgs'"),
        (make_regressor, {"solver": dl.LBFGS}, "solver"),
        (make_regressor, {"solver": dl.LBFGS(memory=0)}, "memory"),
        (make_regressor, {"solver": dl.AveragedSGD(max_passes=0)}, "max_passes"),
        (make_regressor, {"transformer": "rbf"}, "transformer"),
        (make_regressor, {"transformer": dl.RandomFourier}, "transformer"),
        (make_regressor, {"transformer": dl.RandomFourier(0)}, "n_components"),
        (make_regressor, {"transformer": dl.RandomFourier(kernel="poly")}, "kernel"),
        (make_regressor, {"transformer": dl.Nystroem(gamma=0)}, "gamma"),
        (make_regressor, {"dtype": "float16"}, "dtype"),
        (make_regressor, {"fit_intercept": "no"}, "fit_intercept"),
        (make_regressor, {"validation_fraction": 1}, "validation_fraction"),
        (make_regressor, {"n_iter_no_change": 0}, "n_iter_no_change"),
        (make_regressor, {"random_state": "x"}, "seed|random_state"),
        (make_classifier, {"loss": "huber"}, "loss.*'logistic'"),
        (make_classifier, {"class_weight": "even"}, "class_weight"),
        (make_classifier, {"class_weight": {0: -1}}, "class_weight"),
    ],
)
def test_fit_rejects_invalid_parameters_before_reading(make_model, parameters, message):
    with pytest.raises(ValueError, match=message):
        make_model(**parameters).fit(make_unreadable_array(10, 2), make_unreadable_array(10))


@parametrize_estimators
@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(10, 2), (9,)], "10 rows.*9"),
        ([(10, 2), (10,), (9,)], "sample_weight.*9"),
        ([(10, 2), (10,), (10, 2)], "sample_weight"),
        ([(10,), (10,)], "2D|[Rr]eshape"),
        ([(10, 2), (10, 2, 2)], "y must"),
        ([(0, 2), (0,)], "no rows|0 sample"),
    ],
)
def test_fit_rejects_invalid_shapes_before_reading(make_model, shapes, message):
    with pytest.raises(ValueError, match=message):
        make_model().fit(*(make_unreadable_array(*shape) for shape in shapes))


@pytest.mark.parametrize(
    ("solver", "message"),
    [
        (dl.WaypointGradientDescent(step_size=[1, 2]), "step_size"),
        (dl.AveragedSGD(random_state="x"), "seed|random_state"),
    ],
)
def test_fit_rejects_invalid_solver_step_and_seed_before_reading(solver, message):
    with pytest.raises(ValueError, match=message):
        make_regressor(solver=solver).fit(make_unreadable_array(10, 2), make_unreadable_array(10))


def test_fit_rejects_empty_training_split():
    model = make_regressor(early_stopping=True, validation_fraction=0.999)
    with pytest.raises(ValueError, match="held out"):
        model.fit(*make_nonlinear_regression(4))


def test_direct_solver_rejects_excessive_n_components_before_reading():
    model = make_regressor(200_000, solver="direct")
    with pytest.raises(ValueError, match="Direct"):
        model.fit(make_unreadable_array(10, 2), make_unreadable_array(10))


@parametrize_estimators
def test_fitted_model_rejects_wrong_column_count_before_reading(make_model):
    model = make_model().fit(*make_nonlinear_classification(50))
    X, y = make_unreadable_array(10, 3), make_unreadable_array(10)
    for method, arguments in [
        (model.predict, [X]),
        (model.score, [X, y]),
        (model.partial_fit, [X, y]),
    ]:
        with pytest.raises(ValueError, match=r"3 features.*4 features"):
            method(*arguments)


@parametrize_estimators
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("X", np.inf, "X contains infinity in row 4321, column 0"),
        ("X", -np.inf, "X contains infinity in row 4321"),
        ("y", np.nan, "y .*row 4321"),
        ("sample_weight", np.inf, "sample_weight contains infinity in row 4321"),
        ("sample_weight", -1, "sample_weight must not be negative.*row 4321"),
    ],
)
def test_fit_locates_invalid_value_outside_driver_sample(
    make_model, name, value, message, monkeypatch
):
    shrink_driver_sample(monkeypatch)
    X, y = make_nonlinear_classification(5000)
    data = {"X": X, "y": y.astype(float), "sample_weight": np.ones(5000)}
    data[name][4321] = value
    with pytest.raises(ValueError, match=message):
        make_model().fit(**data)


def test_predict_score_and_fit_locate_invalid_value_on_cluster(client):
    X, y = make_nonlinear_regression(500)
    model = make_regressor().fit(X, y)
    X[432, 2] = np.inf
    X = da.from_array(X, (100, 2))
    for call in (model.predict(X).compute, lambda: model.score(X, y), lambda: model.fit(X, y)):
        with pytest.raises(ValueError, match="infinity in row 432, column 2"):
            call()


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (make_regressor(loss="poisson"), [1, 2, -1, 3], "Poisson.*row 2"),
        (make_regressor(), list("abcd"), "y must hold numbers"),
        (make_regressor(), None, "requires y"),
        (make_classifier(), [1, 1, 1, 1], "one class"),
        (make_classifier(), [0.5, 1.2, 3.1, 4.4], "continuous"),
        (make_classifier(), 2 * np.eye(4), "indicator matrix"),
        (dl.GLVQ(), np.eye(4), "1d array"),
        (make_classifier(class_weight={7: 2}), [0, 1, 0, 1], "class_weight names"),
        (make_classifier(class_weight={0: 0, 1: 0}), [0, 1, 0, 1], "weights are zero"),
        (
            make_regressor(transformer=FrozenEstimator(dl.RandomFourier().fit([[0]]))),
            range(4),
            "fitted on 1",
        ),
    ],
)
def test_fit_rejects_invalid_targets_and_stays_unfitted(model, y, message):
    with pytest.raises(ValueError, match=message):
        model.fit(np.eye(4), y if y is None else np.array(y))
    with pytest.raises(NotFittedError):
        model.predict(np.eye(4))


def test_fit_names_transformer_that_outputs_nan():
    transformer = FunctionTransformer(lambda X: np.where(X > 3, np.nan, X))
    with pytest.raises(ValueError, match=r"FunctionTransformer.*NaN"):
        make_regressor(transformer=transformer).fit(*make_nonlinear_regression(2000))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("alpha", [1e-4, "auto"])
@pytest.mark.parametrize("scales", [(1e200, 1), (1, 1e200)], ids=["X", "y"])
def test_fit_rejects_overflowing_values(alpha, scales):
    X, y = make_nonlinear_regression(100)
    with pytest.raises((FloatingPointError, ValueError), match="too large"):
        make_regressor(transformer="passthrough", alpha=alpha).fit(scales[0] * X, scales[1] * y)


def test_partial_fit_rejects_incompatible_targets():
    X, y = make_nonlinear_classification(50)
    with pytest.raises(ValueError, match=r"\[3\], not among"):
        make_classifier().fit(X, y).partial_fit(X, y + 1)
    with pytest.raises(ValueError, match="classes is"):
        make_classifier().fit(X, y).partial_fit(X, y, classes=[0, 1, 2, 3])
    with pytest.raises(ValueError, match="balanced"):
        make_classifier(class_weight="balanced").partial_fit(X, y)
    with pytest.raises(ValueError, match="4 targets"):
        make_regressor().fit(X, y).partial_fit(X, X)


def test_partial_fit_rejects_changed_loss():
    X, y = make_nonlinear_classification(50)
    with pytest.raises(ValueError, match="loss"):
        make_regressor().fit(X, y).set_params(loss="huber").partial_fit(X, y)


@parametrize_estimators
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_failed_fit_leaves_model_unchanged(make_model, method, error):
    def raise_error(_):
        raise error

    model = make_model(solver=dl.LBFGS(), alpha="auto").fit(*make_nonlinear_classification(100))
    pickled_before = pickle.dumps(model)
    with pytest.raises(error):
        getattr(model.set_params(solver__callback=raise_error), method)(
            *make_nonlinear_classification(200, 2, seed=1)
        )
    assert pickle.dumps(model.set_params(solver__callback=None)) == pickled_before


def test_feature_learning_rejects_tiny_first_batch():
    with pytest.raises(ValueError, match="at least 10 rows, not 3"):
        make_regressor(transformer=None).partial_fit(*make_nonlinear_regression(3))

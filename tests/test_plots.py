import dask.array as da
import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from sklearn.calibration import calibration_curve
from sklearn.exceptions import NotFittedError
from sklearn.inspection import partial_dependence

import distlearn as dl
from distlearn import plots
from tests.support import make_nonlinear_classification, make_nonlinear_regression

matplotlib.use("agg")

# Matplotlib would fail to parse the first as mathtext, and omit the second from a legend.
NAMES = [r"$\oops{$", "_hidden", "from $5 to $6", "text"]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def render_texts(texts):
    texts[0].figure.canvas.draw()
    assert not any(text.get_parse_math() for text in texts)
    return [text.get_text() for text in texts]


def make_regressor(**parameters):
    return dl.RandomFeatureRegressor(dl.RandomFourier(32), alpha=1e-4, random_state=0, **parameters)


def test_convergence_marks_accepted_waypoint_averages():
    objective = dl.ChunkObjective(lambda w, X, y: (w @ w, 2 * w), np.zeros((1, 1)))
    result = dl.WaypointGradientDescent(30, step_size=0.7).solve(objective, [1.0, 2.0])
    ax = plots.convergence(result)
    step_sizes = [state["step_size"] for state in result.history[1:]]
    assert ax.lines[0].get_ydata().tolist() == [state["fun"] for state in result.history]
    assert ax.figure.axes[1].lines[0].get_ydata().tolist() == step_sizes
    assert len(ax.collections[0].get_offsets()) == np.sum(np.diff(step_sizes) < 0) > 0


@pytest.mark.parametrize(
    "model",
    [
        make_regressor(solver="direct"),
        make_regressor(solver="sgd"),
        dl.SGDRegressor("passthrough", batch_size=1, max_iter=3, tol=None),
        dl.GMLVQ(solver_params={"max_runs": 6, "step_size": [0.1, 0.05]}),
    ],
)
def test_convergence_draws_any_model_on_given_axes(model):
    _, ax = pyplot.subplots()
    assert plots.convergence(model.fit(*make_nonlinear_classification(200)), ax) is ax
    assert len(ax.lines[0].get_xdata()) == len(model.history_)
    ax.figure.canvas.draw()


def test_importances_are_sorted_and_labeled_by_column():
    X, y = make_nonlinear_regression(300)
    model = make_regressor().fit(pd.DataFrame(X, columns=NAMES), y)
    order = np.argsort(-model.feature_importances_)
    ax = plots.importances(model)
    assert render_texts(ax.get_yticklabels()) == [NAMES[i] for i in order]
    assert [bar.get_width() for bar in ax.patches] == model.feature_importances_[order].tolist()
    assert len(plots.importances(model, top=2).patches) == 2


def test_validation_curve_has_one_line_per_feature_map():
    grid = {"alpha": [1.0, 1e-4, 1e-2], "transformer": ["passthrough", dl.Nystroem(8)]}
    search = dl.StreamingSearch(make_regressor(), grid, cv=2, random_state=0).fit(
        *make_nonlinear_regression(200)
    )
    ax = plots.validation_curve(search)
    assert ax.get_xscale() == "log"
    assert list(ax.lines[0].get_xdata()) == [1e-4, 1e-2, 1.0]
    assert ax.lines[0].get_ydata()[0] == search.cv_results_["mean_test_score"][2]
    assert render_texts(ax.get_legend().get_texts())[::2] == ["transformer=passthrough", "best"]
    transformer_ax = plots.validation_curve(search, param="transformer")
    assert render_texts(transformer_ax.get_xticklabels()) == [
        "passthrough",
        "Nystroem(n_components=8)",
    ]
    assert len(plots.importances(search).patches) == 4
    with pytest.raises(ValueError, match="one of the searched"):
        plots.validation_curve(search, param="loss")


@pytest.mark.parametrize(("model_class", "matrix"), [(dl.GMLVQ, 0), (dl.LGMLVQ, 2)])
def test_lvq_plots_match_transform_and_lambda(model_class, matrix):
    X, y = make_nonlinear_classification(3000)
    y = np.array(NAMES)[y]
    model = model_class(solver_params={"max_runs": 5}, random_state=0).fit(X, y)
    ax = plots.projection(model, da.from_array(X, (700, -1)), y, max_rows=200, matrix=matrix)
    assert render_texts(ax.get_legend().get_texts()) == model.classes_.tolist()
    assert sum(len(rows.get_offsets()) for rows in ax.collections[::2]) == 200
    expected = model.transform(model.prototypes_, True, *([matrix] if matrix else []))[:, :2]
    np.testing.assert_allclose([c.get_offsets()[0] for c in ax.collections[1::2]], expected)

    widths = [bar.get_width() for bar in plots.relevances(model, matrix=matrix).patches]
    diagonal = model.lambda_.reshape(-1, 4, 4)[matrix].diagonal()
    np.testing.assert_allclose(widths, np.sort(diagonal)[::-1], rtol=1e-6)
    with pytest.raises(ValueError, match="matrix must be below"):
        plots.relevances(model, matrix=3)


@pytest.mark.parametrize(
    "model",
    [
        make_regressor(loss="poisson"),
        dl.RandomFeatureClassifier(dl.RandomFourier(16), alpha=1e-3),
        dl.RandomFeatureClassifier(dl.RandomFourier(16), alpha=1e-3, loss="squared"),
    ],
)
def test_partial_dependence_matches_scikit_learn(model):
    X, y = make_nonlinear_classification(200)
    ax = plots.partial_dependence(model.fit(X, y), da.from_array(X, (70, -1)), 1)
    grid = {1: ax.lines[0].get_xdata()}
    expected = partial_dependence(model, X, [1], custom_values=grid)["average"]
    actual = [line.get_ydata() for line in ax.lines[: len(expected)]]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_partial_dependence_labels_categories_and_times():
    rng = np.random.default_rng(0)
    times = pd.Series(pd.date_range("2020", periods=300)).where(rng.random(300) < 0.9)
    X = pd.DataFrame({"kind": rng.choice(NAMES, 300, p=[0.6, 0.25, 0.1, 0.05]), "time": times})
    model = dl.RandomFeatureRegressor("passthrough", alpha=1e-9).fit(X, X["kind"] == NAMES[1])
    ax = plots.partial_dependence(model, X, "kind")
    assert render_texts(ax.get_xticklabels()) == NAMES
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [0, 1, 0, 0], atol=1e-3)
    grid = plots.partial_dependence(model, X, "time").lines[0].get_xdata()
    assert times.min() < grid[0] < grid[-1] < times.max()


def test_calibration_of_classifier_matches_scikit_learn():
    X, y = make_nonlinear_classification(500, class_count=2)
    X[::9, 0] = np.nan
    model = dl.RandomFeatureClassifier(dl.RandomFourier(16), alpha=1e-3)
    search = dl.StreamingSearch(model, {"alpha": [1e-3]}, cv=2).fit(X, y)
    ax = plots.calibration(search, da.from_array(X, (70, -1)), y, n_bins=5)
    expected = calibration_curve(y, search.predict_proba(X)[:, 1], n_bins=5, strategy="quantile")
    np.testing.assert_allclose(ax.lines[0].get_data(orig=False), expected[::-1], atol=1e-6)


@pytest.mark.parametrize("parameters", [{}, {"loss": "quantile", "quantile": [0.1, 0.9]}])
def test_calibration_of_correct_regressor_is_on_diagonal(parameters):
    X, noise = np.random.default_rng(0).normal(size=(2, 3000, 1))
    offset = np.linspace(0, 3, 3000)
    y = (X + noise)[:, 0] + offset
    model = dl.RandomFeatureRegressor("passthrough", alpha=0, **parameters).fit(X, y, offset=offset)
    ax = plots.calibration(model, X, y, offset=offset, n_bins=4)
    assert len(ax.containers) == 1 + bool(parameters)
    for container in ax.containers:
        np.testing.assert_allclose(*container[0].get_data(orig=False), atol=0.35)


def test_invalid_arguments_raise_without_creating_figure():
    with pytest.raises(NotFittedError):
        plots.importances(make_regressor())
    model = make_regressor().fit(*make_nonlinear_regression(50))
    with pytest.raises(TypeError, match="lambda_"):
        plots.relevances(model)
    with pytest.raises(ValueError, match="names has 2 entries for 4 columns"):
        plots.importances(model, names=["a", "b"])
    X, y = make_nonlinear_classification(50)
    for column in (4, "missing", 1.5):
        with pytest.raises(ValueError, match="column must be"):
            plots.partial_dependence(model, X, column)
    with pytest.raises(ValueError, match="y has 2 columns"):
        plots.calibration(model, X, X[:, :2])
    classifier = dl.RandomFeatureClassifier("passthrough", loss="squared").fit(X, y)
    with pytest.raises(ValueError, match="needs probabilities"):
        plots.calibration(classifier, X, y)
    assert not pyplot.get_fignums()

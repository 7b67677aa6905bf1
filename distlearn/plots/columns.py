"""Plots of the columns, and the combinations of them, that a model relies on."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from distlearn.data.labels import prepare_labels
from distlearn.plots.axes import PLAIN_TEXT, add_legend, format_label, prepare_axes
from distlearn.plots.models import draw_sample, get_column_names, get_fitted_attribute
from distlearn.utils.parameters import check_count
from distlearn.utils.types import ArrayLike, FloatArray

_MARKERS = "os^Dv"


def importances(
    model: Any, ax: Axes | None = None, *, names: Sequence[str] | None = None, top: int = 20
) -> Axes:
    """Plot the largest `feature_importances_` as horizontal bars.

    Parameters
    ----------
    model : estimator
        A fitted estimator with `feature_importances_`, or a fitted search over one.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. If None, a new figure is created.
    names : sequence of str, default=None
        One label per input column. If None, `feature_names_in_` is used, or else x0, x1, ...
    top : int, default=20
        The maximum number of columns to show.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes with the plot.
    """
    values = get_fitted_attribute(model, "feature_importances_")
    label = "fraction of the predictions' variation"
    return _draw_bars(ax, values, get_column_names(model, names), top, label)


def relevances(
    model: Any,
    ax: Axes | None = None,
    *,
    names: Sequence[str] | None = None,
    top: int = 20,
    matrix: int = 0,
) -> Axes:
    """Plot the relevance profile: the diagonal of `lambda_`, normalized to sum to 1.

    Parameters
    ----------
    model : GMLVQ or LGMLVQ
        A fitted model.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. If None, a new figure is created.
    names : sequence of str, default=None
        One label per input column. If None, `feature_names_in_` is used, or else x0, x1, ...
    top : int, default=20
        The maximum number of columns to show.
    matrix : int, default=0
        The index of the relevance matrix. Only LGMLVQ has more than one.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes with the plot.
    """
    values = _select_matrix(model, "lambda_", matrix).diagonal()
    values = model.schema_.sum_by_column(values)
    return _draw_bars(ax, values / values.sum(), get_column_names(model, names), top, "relevance")


def projection(
    model: Any,
    X: ArrayLike,
    y: ArrayLike,
    ax: Axes | None = None,
    *,
    max_rows: int = 2000,
    matrix: int = 0,
) -> Axes:
    """Plot rows and prototypes on the two leading eigenvectors of a relevance matrix.

    Parameters
    ----------
    model : GMLVQ or LGMLVQ
        A fitted model.
    X : array-like of shape (n_samples, n_features)
        The rows to project, in memory or lazy.
    y : array-like of shape (n_samples,)
        The class labels, which determine the colors.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. If None, a new figure is created.
    max_rows : int, default=2000
        The maximum number of rows to load and draw. They are sampled from all of X.
    matrix : int, default=0
        The index of the relevance matrix. Only LGMLVQ has more than one.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes with the plot.
    """
    eigenvectors = _select_matrix(model, "eigenvectors_", matrix)
    if len(eigenvectors) < 2:
        raise ValueError("A projection needs n_features_in_ >= 2, but the model has 1.")
    eigenvalues = np.reshape(model.eigenvalues_, (-1, len(eigenvectors)))[matrix]
    components = eigenvectors[:2].T * np.sqrt(eigenvalues[:2])
    sample, classes = draw_sample(model, X, max_rows, y=y), model.classes_
    sample = sample._replace(X=model.schema_.expand_inputs(sample.X))
    sample = prepare_labels(sample, classes, np.ones(len(classes)))
    points, prototypes = sample.X @ components, model.prototypes_ @ components

    ax = prepare_axes(ax)
    entries = []
    for index, label in enumerate(classes):
        style: dict[str, Any] = {"color": f"C{index}", "marker": _MARKERS[index // 10 % 5]}
        first, second = points[sample.y[:, 0] == index].T
        ax.scatter(first, second, s=12, alpha=0.5, linewidths=0, **style)
        first, second = prototypes[model.prototypes_labels_ == index].T
        markers = ax.scatter(first, second, s=90, edgecolors="k", zorder=3, **style)
        entries.append((markers, str(label)))
    fractions = eigenvalues / eigenvalues.sum()
    ax.set_xlabel(f"first axis ({fractions[0]:.0%} of the relevance)", **PLAIN_TEXT)
    ax.set_ylabel(f"second axis ({fractions[1]:.0%})", **PLAIN_TEXT)
    add_legend(
        ax, entries, title="prototypes", loc="center left", bbox_to_anchor=(1, 0.5), frameon=False
    )
    return ax


def _select_matrix(model: Any, attribute: str, matrix: int) -> FloatArray:
    matrices = np.array(get_fitted_attribute(model, attribute), ndmin=3, copy=None)
    check_count("matrix", matrix, minimum=0)
    if matrix >= len(matrices):
        raise ValueError(f"matrix must be below the matrix count, {len(matrices)}; got {matrix}.")
    return matrices[matrix]


def _draw_bars(ax: Axes | None, fractions: FloatArray, names: Any, top: int, label: str) -> Axes:
    check_count("top", top)
    order = np.argsort(-fractions, kind="stable")[:top]
    ax = prepare_axes(ax)
    bars = ax.barh(range(len(order)), fractions[order], height=0.7)
    ax.bar_label(bars, fmt="{:.1%}", padding=3, fontsize="small", color="0.3", **PLAIN_TEXT)
    tick_labels = [f"x{i}" if names is None else format_label(names[i]) for i in order]
    ax.set_yticks(range(len(order)), tick_labels, **PLAIN_TEXT)
    ax.tick_params(axis="y", length=0)
    ax.xaxis.set_major_formatter(lambda value, _: f"{100 * value:g}%")
    ax.set(xlim=(0, 1.15 * fractions.max()), ylim=(len(order) - 0.4, -0.6))
    ax.set_xlabel(label + (f" (top {top} of {len(fractions)})" if top < len(fractions) else ""))
    return ax

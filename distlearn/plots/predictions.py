"""Plots of a model's predictions on a sample of rows."""

from numbers import Integral
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from scipy import special

from distlearn.data.labels import prepare_indicators, prepare_labels
from distlearn.data.tables import Table
from distlearn.data.values import prepare_targets
from distlearn.estimators.base import SupervisedEstimator
from distlearn.inspection.evaluation import RawPredictor
from distlearn.inspection.marginals import convert_to_dense_numbers
from distlearn.inspection.responses import compute_probabilities
from distlearn.losses import Loss
from distlearn.plots.axes import PLAIN_TEXT, add_legend, format_label, prepare_axes
from distlearn.plots.models import draw_sample, get_fitted_attribute
from distlearn.schema.schema import SECONDS_PER_DAY
from distlearn.utils.parameters import check_count
from distlearn.utils.types import ArrayLike, FloatArray, Matrix

_GRID_SIZE = 50
_MAX_CATEGORIES = 20
_INDIVIDUAL_CURVE_COUNT = 30


def partial_dependence(
    model: Any, X: ArrayLike, column: int | str, ax: Axes | None = None, *, max_rows: int = 1000
) -> Axes:
    """Plot the mean prediction when one column is set to each of its values in all rows.

    A number or time ranges over its 1st to 99th percentile, and ticks mark its deciles. With one
    output, faint lines show single rows, shifted to the same level. They differ where the column
    interacts. A categorical column shows up to 20 of its most frequent categories.

    Parameters
    ----------
    model : estimator
        A fitted regressor, classifier or search. A classifier's probabilities are plotted, or else
        its decision function.
    X : array-like of shape (n_samples, n_features)
        The rows to average over, in memory or lazy.
    column : int or str
        The index of the column, or its name in `feature_names_in_`.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. If None, a new figure is created.
    max_rows : int, default=1000
        The maximum number of rows to load. They are sampled from all of X.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes with the plot.
    """
    model, predictor = _get_predictor(model)
    index, name = _find_column(model, column)
    rows = draw_sample(model, X, max_rows).X
    if isinstance(rows, Table) and not rows.is_numeric:
        raise ValueError("X must be numeric, since the model's own transformer encodes it.")
    rows = convert_to_dense_numbers(rows).astype(float)
    values, kind = rows[~np.isnan(rows[:, index]), index], model.schema_.kinds[index]
    if kind == "category":
        (labels,) = (
            c.categories for c in model.schema_.categorical_columns if c.column_index == index
        )
        grid: Any = np.arange(len(labels))[:_MAX_CATEGORIES]
    else:
        grid = _select_grid(values, kind)
    if not grid.size:
        raise ValueError(f"Column {name!r} has no value to plot.")
    is_varied = np.arange(rows.shape[1]) == index
    curves = np.array([_predict_responses(predictor, np.where(is_varied, v, rows)) for v in grid])

    ax = prepare_axes(ax)
    means = curves.mean(axis=1)
    if kind == "category":
        lines = ax.plot(grid, means, "o")
        tick_labels = [format_label(labels[code]) for code in grid]
        ax.set_xticks(
            grid, tick_labels, rotation=40, ha="right", rotation_mode="anchor", **PLAIN_TEXT
        )
        ax.set_xlim(-0.5, len(grid) - 0.5)
        ax.grid(axis="x", color="0.92")
    else:
        deciles = np.quantile(values, np.arange(1, 10) / 10)
        if kind == "datetime":
            grid, deciles = ((1e3 * seconds).astype("M8[ms]") for seconds in (grid, deciles))
            ax.xaxis.set_major_locator(locator := AutoDateLocator())
            ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))
        elif (grid % 1 == 0).all():
            ax.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True))
        lines = ax.plot(grid, means, linewidth=2, marker="o" if len(grid) < 15 else None, zorder=3)
        if len(lines) == 1:
            singles = curves[:, :: -(-len(rows) // _INDIVIDUAL_CURVE_COUNT), 0]
            singles = singles - singles.mean(axis=0) + means.mean()
            ax.plot(grid, singles, color=lines[0].get_color(), alpha=0.15, lw=0.8)
        ax.vlines(deciles, 0, 0.03, "0.3", linewidth=1, transform=ax.get_xaxis_transform())
    output_names = _get_output_names(model, predictor)
    ax.set_xlabel(format_label(name), **PLAIN_TEXT)
    ax.set_ylabel(f"mean {_get_response_name(predictor, output_names)}", **PLAIN_TEXT)
    add_legend(ax, list(zip(lines, output_names, strict=True)), frameon=False)
    return ax


def calibration(
    model: Any,
    X: ArrayLike,
    y: ArrayLike,
    ax: Axes | None = None,
    *,
    offset: ArrayLike = None,
    n_bins: int = 10,
    max_rows: int = 100_000,
) -> Axes:
    """Plot what was observed against what was predicted, in bins of equally many rows.

    A calibrated model lies on the diagonal. The observation is the frequency of a class, the mean
    of a target, or its quantile for the quantile loss. Bars are 95% confidence intervals.

    Parameters
    ----------
    model : estimator
        A fitted regressor, a classifier with probabilities, or a search over one.
    X : array-like of shape (n_samples, n_features)
        Rows that the model was not trained on, in memory or lazy.
    y : array-like of shape (n_samples,) or (n_samples, n_targets)
        Their labels or targets.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. If None, a new figure is created.
    offset : float or array-like of shape (n_samples,), default=None
        A regressor's offset, as in its `predict`.
    n_bins : int, default=10
        The number of bins. Equal predictions share a bin, so there may be fewer.
    max_rows : int, default=100_000
        The maximum number of rows to load. They are sampled from all of X.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes with the plot.
    """
    check_count("n_bins", n_bins)
    model, predictor = _get_predictor(model)
    loss = predictor.loss
    if loss.has_labels and not loss.has_probabilities:
        raise ValueError(
            f'Calibration needs probabilities, from loss="logistic"; got {loss.name!r}.'
        )
    if loss.has_labels and offset is not None:
        raise ValueError("offset applies only to regressors.")
    sample = draw_sample(model, X, max_rows, y=y, offset=offset)
    predictions = _predict_responses(predictor, sample.X)
    sample = sample._replace(X=np.empty((sample.row_count, 0)))  # encoded rows may hold NaN
    if loss.has_labels and not loss.is_multilabel:
        sample = prepare_labels(sample, model.classes_, np.ones(len(model.classes_)))
    else:
        sample = (prepare_indicators if loss.has_labels else prepare_targets)(sample)
        if sample.y.shape[1] != (expected := predictor.output_count // loss.count_outputs(1)):
            raise ValueError(f"y has {sample.y.shape[1]} columns, but the model has {expected}.")
    if offset is not None:
        predictions = loss.apply_offset(predictions, sample.offset[:, None])
    targets = loss.encode_targets(sample.y, predictor.output_count)

    ax = prepare_axes(ax)
    output_names, entries = _get_output_names(model, predictor), []
    for output, name in enumerate(output_names):
        values = predictions[:, output]
        edges = np.quantile(values, np.arange(1, n_bins) / n_bins, method="lower")
        bins = edges.searchsorted(values)
        masks = bins == np.unique(bins)[:, None]
        summaries = [
            _summarize_targets(targets[m, output], loss.select_output(output)) for m in masks
        ]
        low, observed, high = np.transpose(summaries)
        centers = [values[mask].mean() for mask in masks]
        errors = np.abs([observed - low, high - observed])
        entries.append(
            (ax.errorbar(centers, observed, errors, marker="o", ms=4, elinewidth=1), name)
        )
    ax.axline((centers[0], centers[0]), slope=1, color="0.6", linestyle="--", linewidth=1, zorder=1)
    statistic = (
        "frequency" if loss.has_labels else "quantile" if loss.name == "quantile" else "mean"
    )
    ax.set_xlabel(_get_response_name(predictor, output_names), **PLAIN_TEXT)
    ax.set_ylabel(f"observed {statistic}")
    add_legend(ax, entries, frameon=False)
    return ax


def _get_predictor(model: Any) -> tuple[Any, RawPredictor]:
    """Return the estimator, which for a search is its best one, and its raw predictor."""
    get_fitted_attribute(model, "schema_")
    model = getattr(model, "best_estimator_", model)
    if not isinstance(model, SupervisedEstimator):
        raise TypeError(f"This plot needs a regressor or classifier; got {type(model).__name__}.")
    return model, model._build_raw_predictor()


def _predict_responses(predictor: RawPredictor, X: Matrix) -> FloatArray:
    raw, loss = predictor.predict_raw(X), predictor.loss
    if not loss.has_probabilities:
        return loss.apply_inverse_link(raw)
    is_binary = loss.is_multilabel or predictor.output_count == 1
    return special.expit(raw) if is_binary else compute_probabilities(raw)


def _get_output_names(model: Any, predictor: RawPredictor) -> list[str]:
    loss, count = predictor.loss, predictor.output_count
    if loss.has_labels:  # a single output stands for the second class
        return [format_label(label) for label in model.classes_[-count:].tolist()]
    if loss.count_outputs(1) > 1:
        return [f"quantile {level:g}" for level in np.ravel(loss.level)]
    return [f"target {index}" for index in range(count)]


def _get_response_name(predictor: RawPredictor, output_names: list[str]) -> str:
    if not predictor.loss.has_labels:
        return "prediction"
    name = "predicted probability" if predictor.loss.has_probabilities else "decision function"
    return f"{name} of {output_names[0]}" if len(output_names) == 1 else name


def _find_column(model: Any, column: int | str) -> tuple[int, str]:
    """Return the index and the name of `column`."""
    count = model.n_features_in_
    names = list(getattr(model, "feature_names_in_", [f"x{index}" for index in range(count)]))
    if isinstance(column, str) and column in names:
        return names.index(column), column
    if isinstance(column, Integral) and -count <= int(column) < count:
        return int(column) % count, names[int(column)]
    raise ValueError(f"column must be a column's name, or an index below {count}; got {column!r}.")


def _select_grid(values: FloatArray, kind: str) -> FloatArray:
    if len(distinct := np.unique(values)) <= _GRID_SIZE:
        return distinct
    low, high = np.quantile(values, [0.01, 0.99])
    grid, step = np.linspace(low, high, _GRID_SIZE, retstep=True)
    # Steps of whole weeks or days keep those cycles from aliasing into a slower one.
    for period in (7 * SECONDS_PER_DAY, SECONDS_PER_DAY):
        if kind == "datetime" and step > period:
            return grid - (grid - grid[0]) % period
    return grid


def _summarize_targets(targets: FloatArray, loss: Loss) -> FloatArray:
    """Return the statistic that `loss` predicts, between the bounds of its confidence interval."""
    margins = np.array([-1.96, 0, 1.96]) / len(targets) ** 0.5
    if loss.has_labels:  # Wilson's interval, which is not empty at a frequency of 0 or 1
        frequency = np.mean(targets > 0)
        spreads = margins * np.sqrt(frequency * (1 - frequency) + margins**2 / 4)
        return (frequency + margins**2 / 2 + spreads) / (1 + margins**2)
    if loss.name == "quantile":
        level = np.asarray(loss.level)
        return np.quantile(targets, (level + margins * np.sqrt(level * (1 - level))).clip(0, 1))
    return targets.mean() + margins * targets.std()

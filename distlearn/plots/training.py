"""Plots of a solver's progress and of a search's scores."""

from numbers import Real
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from distlearn.plots.axes import PLAIN_TEXT, add_legend, format_label, prepare_axes
from distlearn.plots.models import get_fitted_attribute
from distlearn.utils.grouping import group_by_key


def convergence(model: Any, ax: Axes | None = None) -> Axes:
    """Plot the cost against the number of passes over the data.

    The step size has a second y axis, and circles mark the accepted waypoint averages. A
    fitted `AdaptiveFourier`, such as `model.transformer_`, shows its network's validation loss,
    with crosses at the rejected stretches.

    Parameters
    ----------
    model : estimator or solver result
        A fitted estimator with `history_`, a fitted search, or the result of a solver's `solve`.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. If None, a new figure is created.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes with the plot.
    """
    history = (
        model.history if hasattr(model, "history") else get_fitted_attribute(model, "history_")
    )
    if not history:
        raise ValueError(f"This {type(model).__name__} took no training steps to plot.")
    ax = prepare_axes(ax)
    passes, costs = (np.array([state[key] for state in history]) for key in ("n_passes", "fun"))
    (line,) = ax.plot(passes, costs, marker="." if len(history) < 60 else None)
    entries: list[tuple[Any, str]] = [(line, "cost")]
    is_averaged = np.array([state.get("tfun") == state["fun"] for state in history])
    if is_averaged.any():
        x, y = passes[is_averaged], costs[is_averaged]
        markers = ax.scatter(x, y, 36, "none", edgecolors="C1", zorder=3)
        entries.append((markers, "average accepted"))
    if rejected := [state for state in history if state.get("rejected")]:
        x, y = [each["n_passes"] for each in rejected], [each["nfun"] for each in rejected]
        entries.append((ax.scatter(x, y, 36, "C3", marker="x", zorder=3), "stretch rejected"))
    is_network = "rejected" in history[0]
    ax.set(xlabel="passes over the data", ylabel="validation loss" if is_network else "cost")
    ax.xaxis.set_major_locator(ticker.MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    if costs.max() > 30 * costs.min() > 0:
        ax.set_yscale("log")

    if step_states := [state for state in history if state.get("step_size") is not None]:
        step_ax = ax.twinx()
        step_lines = step_ax.semilogy(
            [state["n_passes"] for state in step_states],
            [state["step_size"] for state in step_states],
            color="0.6",
            linewidth=1,
        )
        step_ax.set_ylabel("step size")
        step_ax.spines[["top", "left", "bottom"]].set_visible(False)
        entries.append((step_lines[0], "step size"))
    add_legend(ax, entries, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False)
    return ax


def validation_curve(search: Any, ax: Axes | None = None, *, param: str | None = None) -> Axes:
    """Plot a search's mean validation score against one parameter.

    Each combination of the other parameters has a line, with a band of one standard error over
    the folds.

    Parameters
    ----------
    search : StreamingSearch
        A fitted search.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. If None, a new figure is created.
    param : str, default=None
        The parameter on the x axis. If None, the one with the most distinct values.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes with the plot.
    """
    results = get_fitted_attribute(search, "cv_results_")
    grid = results["params"]
    value_counts = {
        name: len({repr(p[name]) for p in grid if name in p}) for p in grid for name in p
    }
    param = param or max(value_counts, key=value_counts.__getitem__, default="")
    if param not in value_counts:
        raise ValueError(f"param must be one of the searched {list(value_counts)}; got {param!r}.")
    values = {i: params[param] for i, params in enumerate(grid) if param in params}
    ax = prepare_axes(ax)
    positions = _configure_x_axis(ax, values)
    means = results["mean_test_score"]
    fold_count = sum(name.startswith("split") and name.endswith("_test_score") for name in results)
    errors = results["std_test_score"] / max(fold_count - 1, 1) ** 0.5

    def format_other_params(i: int) -> str:
        varied = {k: v for k, v in grid[i].items() if k != param and value_counts[k] > 1}
        return ", ".join(f"{k.rpartition('__')[2]}={format_label(v)}" for k, v in varied.items())

    entries: list[tuple[Any, str]] = []
    for group in group_by_key(sorted(positions, key=positions.__getitem__), format_other_params):
        x, mean, error = [positions[i] for i in group], means[group], errors[group]
        (line,) = ax.plot(x, mean, marker=".")
        ax.fill_between(x, mean - error, mean + error, color=line.get_color(), alpha=0.15, lw=0)
        entries.append((line, format_other_params(group[0]) or "mean of the folds"))
    if (best := search.best_index_) in positions:
        marker = ax.scatter(positions[best], means[best], 140, "k", marker="*", zorder=3)
        entries.append((marker, "best"))
    ax.set_xlabel(param, **PLAIN_TEXT)
    ax.set_ylabel(f"validation {getattr(search, 'scoring_', 'score')}", **PLAIN_TEXT)
    add_legend(ax, entries, frameon=False)
    return ax


def _configure_x_axis(ax: Axes, values: dict[int, Any]) -> dict[int, float]:
    """Set a linear, logarithmic or categorical x axis, and return each value's position."""
    if all(isinstance(value, Real) and not isinstance(value, bool) for value in values.values()):
        if max(values.values()) >= 20 * min(values.values()) > 0:
            ax.set_xscale("log")
        return values
    labels = {repr(value): format_label(value) for value in values.values()}
    ax.set_xticks(range(len(labels)), labels.values(), rotation=20, ha="right", **PLAIN_TEXT)
    return {i: list(labels).index(repr(value)) for i, value in values.items()}

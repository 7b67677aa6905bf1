"""The chart of the solvers' speed on fixed features."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.results import Comparison, format_seconds

COLORS = DISTLEARN_COLOR, BASELINE_COLOR = "#1f6fb2", "#b9bec4"
JOBS = {"Regression", "Logistic, 2 classes", "Logistic, 10 classes", "predict"}


def draw_chart(comparisons: list[Comparison], path: Path) -> None:
    plotted = [
        each
        for each in comparisons
        if each.baselines and each.job.removesuffix(", if the baseline subsamples") in JOBS
    ]
    if not plotted:
        return
    figure = Figure(figsize=(10.5, 0.6 + 0.75 * len(plotted)), layout="constrained")
    ax = figure.subplots()
    for row, comparison in enumerate(plotted):
        bars = ax.barh([row - 0.19, row + 0.19], [1 / comparison.speedup, 1], 0.36, color=COLORS)
        seconds = format_seconds(comparison.distlearn.seconds)
        labels = [f"distlearn, {seconds} ({comparison.format_speedup()})", ""]
        ax.bar_label(bars, labels, padding=4, color=DISTLEARN_COLOR, weight="bold")
        baseline = comparison.fastest_baseline
        suffix = "" if baseline.converged else ", timed out"
        label = f"{baseline.method}, {format_seconds(baseline.seconds)}{suffix}"
        ax.text(0.02, row + 0.2, label, va="center")
    ax.set_yticks(range(len(plotted)), [f"{each.job}\n{each.shape}" for each in plotted])
    figure.suptitle("Time to the same accuracy, against the fastest baseline")
    ax.invert_yaxis()
    ax.xaxis.set_visible(False)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)

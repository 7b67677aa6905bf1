"""The style that all plots share."""

from typing import Any

from matplotlib import pyplot
from matplotlib.axes import Axes

# Text properties for user-supplied labels, whose dollar signs must not be parsed as mathtext.
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
_MAX_LABEL_LENGTH = 48
_MAX_LEGEND_ENTRIES = 20


def prepare_axes(ax: Axes | None) -> Axes:
    ax = ax or pyplot.subplots(figsize=(6, 3.8), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def format_label(value: Any) -> str:
    text = f"{value:g}" if isinstance(value, float) else " ".join(str(value).split())
    half = _MAX_LABEL_LENGTH // 2
    return text if len(text) <= _MAX_LABEL_LENGTH else f"{text[:half]}…{text[1 - half :]}"


def add_legend(ax: Axes, entries: list[tuple[Any, str]], **options: Any) -> None:
    if not 1 < len(entries) <= _MAX_LEGEND_ENTRIES:
        return
    handles, labels = zip(*entries, strict=True)
    # Labels are set afterwards, since Matplotlib may drop those that start with an underscore.
    legend = ax.legend(handles, [""] * len(labels), fontsize="small", **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **PLAIN_TEXT)

"""The results as Markdown."""

from collections import defaultdict
from collections.abc import Iterator

from benchmarks.results import Comparison, ResultStore, Row, Timing, format_seconds


def format_report(store: ResultStore) -> str:
    comparisons, tables = store.comparisons, defaultdict(list)
    rows = [*map(_make_comparison_row, comparisons), *_make_baseline_rows(comparisons), *store.rows]
    for row in rows:
        tables[row.table].append(row.cells)
    sections = [f"## {title}\n\n{_format_table(cells)}" for title, cells in tables.items()]
    sections += store.machines
    if store.missing_cases:
        sections.append(f"Not measured yet: {', '.join(store.missing_cases)}.")
    return "\n\n".join(sections)


def _format_table(rows: list[dict[str, str]]) -> str:
    columns = list(dict.fromkeys(column for cells in rows for column in cells))
    body = [[cells.get(column, "") for column in columns] for cells in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in [columns, ["---"] * len(columns), *body])


def _make_comparison_row(comparison: Comparison) -> Row:
    timing = comparison.distlearn
    suffix = "" if timing.converged else ", **not converged**"
    cells = {
        "Job": comparison.job,
        "Rows × columns": comparison.shape,
        "distlearn": format_seconds(timing.seconds) + suffix,
        "Passes": "" if timing.pass_count is None else f"{timing.pass_count:.3g}",
        **_format_gap_and_memory(timing),
    }
    if baseline := comparison.fastest_baseline:
        cells |= {"Fastest baseline": baseline.method, "Its time": _format_baseline_time(baseline)}
        cells["Speed-up"] = comparison.format_speedup()
    return Row("Time to the same accuracy", cells)


def _make_baseline_rows(comparisons: list[Comparison]) -> Iterator[Row]:
    """Variants of a job share one run of each baseline, which is listed once."""
    listed = []
    for comparison in comparisons:
        for timing in comparison.baselines:
            if timing not in listed:
                listed.append(timing)
                cells = {"Job": comparison.job, "Rows × columns": comparison.shape}
                cells |= {"Baseline": timing.method, "Time": _format_baseline_time(timing)}
                yield Row("All baselines", cells | _format_gap_and_memory(timing))


def _format_baseline_time(timing: Timing) -> str:
    return ("" if timing.converged else "not within ") + format_seconds(timing.seconds)


def _format_gap_and_memory(timing: Timing) -> dict[str, str]:
    gap = "" if timing.gap is None else f"{timing.gap:z.3%}"
    return {"Gap": gap, "Peak memory": f"{timing.peak_bytes / 1e9:.1f} GB"}

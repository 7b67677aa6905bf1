"""The result types of the cases, and the JSON file that stores them."""

import json
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path


class SkipCase(Exception):
    """Raised by a case that lacks an option or a package. The message names it."""


@dataclass
class Timing:
    method: str
    seconds: float  # the timeout, if a baseline did not converge
    peak_bytes: int
    converged: bool = True
    gap: float | None = None
    pass_count: float | None = None


@dataclass
class Comparison:
    """distlearn and its baselines on one job. The speed-up is over the fastest baseline."""

    job: str
    shape: str
    distlearn: Timing
    baselines: list[Timing] = field(default_factory=list)

    @classmethod
    def from_json(cls, distlearn: dict, baselines: list[dict], **fields: object) -> Comparison:
        timings = [Timing(**baseline) for baseline in baselines]
        return cls(distlearn=Timing(**distlearn), baselines=timings, **fields)

    @property
    def fastest_baseline(self) -> Timing | None:
        """The first to converge; if none did, the one with the shortest timeout, then gap."""

        def get_sort_key(timing: Timing) -> tuple:
            gap = math.inf if timing.gap is None else timing.gap
            return not timing.converged, timing.seconds, gap

        return min(self.baselines, key=get_sort_key, default=None)

    @property
    def speedup(self) -> float:
        """A lower bound, if the fastest baseline did not converge."""
        return self.fastest_baseline.seconds / self.distlearn.seconds

    def format_speedup(self) -> str:
        return f"{'' if self.fastest_baseline.converged else '> '}{self.speedup:.1f}×"


@dataclass
class Row:
    """A row of the table titled `table`, as text by column name."""

    table: str
    cells: dict[str, str]

    @classmethod
    def from_figure(cls, job: str, measured: str) -> Row:
        return cls("Other figures", {"Job": job, "Measured": measured})

    @property
    def key(self) -> tuple[str, str]:
        return self.table, next(iter(self.cells.values()))


def format_seconds(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


class ResultStore:
    """The latest results of each case, listed in `case_order`."""

    def __init__(self, path: Path, case_order: Iterable[str]) -> None:
        self.path = path
        saved = json.loads(path.read_bytes()) if path.exists() else {}
        self.cases = dict.fromkeys(case_order) | saved

    def merge_rows(self, name: str, rows: list[Row]) -> list[Row]:
        """Return the case's saved rows, updated with `rows` by their table and first cell."""
        saved = [Row(**row) for row in (self.cases[name] or {}).get("rows", [])]
        return list({row.key: row for row in saved + rows}.values())

    def save_case(
        self, name: str, results: list[Comparison | Row], seconds: float, machine: str
    ) -> None:
        self.cases[name] = {
            "machine": machine,
            "seconds": round(seconds),
            "comparisons": [asdict(each) for each in results if isinstance(each, Comparison)],
            "rows": [asdict(each) for each in results if isinstance(each, Row)],
        }
        temporary_path = self.path.with_suffix(".tmp")
        temporary_path.write_text(json.dumps(self._measured, indent=1, ensure_ascii=False) + "\n")
        temporary_path.replace(self.path)

    @property
    def _measured(self) -> dict[str, dict]:
        return {name: case for name, case in self.cases.items() if case}

    @property
    def missing_cases(self) -> list[str]:
        return [name for name, case in self.cases.items() if not case]

    @property
    def machines(self) -> list[str]:
        return list(dict.fromkeys(case["machine"] for case in self._measured.values()))

    @property
    def comparisons(self) -> list[Comparison]:
        cases = self._measured.values()
        return [Comparison.from_json(**each) for case in cases for each in case["comparisons"]]

    @property
    def rows(self) -> list[Row]:
        return [Row(**row) for case in self._measured.values() for row in case["rows"]]

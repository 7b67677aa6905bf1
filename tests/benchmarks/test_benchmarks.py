"""The benchmarks' result store and report, and the command at a small size."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import distlearn as dl
from benchmarks.problem import PairedSampler
from benchmarks.report import format_report
from benchmarks.results import Comparison, ResultStore, Row, Timing

ROOT = Path(__file__).parents[2]


def make_comparison(*baselines, converged=True):
    timing = Timing("distlearn", 2, 10**9, converged)
    return Comparison("Regression", "9 × 2", timing, list(baselines))


def make_timing(seconds, converged=True, gap=None):
    return Timing("baseline", seconds, 10**9, converged, gap)


def format_results(directory, *results):
    store = ResultStore(directory / "results.json", case_order=["case"])
    store.save_case("case", list(results), 1, "A machine.")
    return format_report(store)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.text(max_size=5)), max_size=5))
def test_store_keeps_latest_results_in_case_order(runs):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "results.json")
        for case, text in runs:
            ResultStore(path, "abc").save_case(case, [Row(case, {"Text": text})], 1, "A machine.")
        store = ResultStore(path, "abc")
    latest = dict(runs)
    assert store.rows == [Row(case, {"Text": latest[case]}) for case in sorted(latest)]
    assert store.missing_cases == sorted(set("abc") - set(latest))


def test_merge_rows_replaces_only_rows_with_same_first_cell(tmp_path):
    store = ResultStore(tmp_path / "results.json", ["case"])
    first, second, latest = (
        Row("T", {"Table": name, "Loss": loss}) for name, loss in ["a1", "b2", "a3"]
    )
    store.save_case("case", store.merge_rows("case", [first, second]), 1, "A machine.")
    assert store.merge_rows("case", [latest]) == [latest, second]


def test_fastest_baseline_is_first_converged_or_has_smallest_gap():
    timings = make_timing(9), make_timing(5), make_timing(3, False)
    assert make_comparison(*timings).fastest_baseline == make_timing(5)
    timings = (make_timing(9, False, gap) for gap in (None, 0.3, 0.1))
    assert make_comparison(*timings).fastest_baseline.gap == 0.1


@pytest.mark.parametrize(
    ("comparison", "expected"),
    [
        (make_comparison(make_timing(20)), "| 20 s | 10.0× |"),
        (make_comparison(make_timing(30, False)), "| not within 30 s | > 15.0× |"),
        (make_comparison(make_timing(9, False)), "| not within 9 s | > 4.5× |"),
        (make_comparison(make_timing(30), converged=False), "| 2 s, **not converged** |"),
    ],
)
def test_report_marks_unconverged_timings(tmp_path, comparison, expected):
    assert expected in format_results(tmp_path, comparison)


def test_report_groups_rows_by_table(tmp_path):
    figure = Row.from_figure("Job", "3 s")
    text = format_results(tmp_path, Row("T", {"a": "1"}), figure, Row("T", {"a": "2", "b": "3"}))
    assert "## T\n\n| a | b |\n| --- | --- |\n| 1 |  |\n| 2 | 3 |\n" in text
    assert "| Job | 3 s |" in text


def test_report_formats_published_results():
    store = ResultStore(ROOT / "benchmarks/results.json", [])
    assert "| Regression | 2,000,000 × 32" in format_report(store)


def test_modules_are_not_imported_by_string():
    """import-linter cannot see a cycle through such an import."""
    paths = (ROOT / "benchmarks").rglob("*.py")
    assert not [path for path in paths if re.search(r"[\"']benchmarks\.\w", path.read_text())]


@pytest.mark.parametrize("feature_count", [16, 64, 200, 256])
def test_paired_sampler_computes_random_fourier_features(feature_count):
    transformer = dl.RandomFourier(feature_count, gamma=0.25, random_state=0).fit(np.zeros((1, 4)))
    X = np.random.default_rng(0).standard_normal((10, 4), np.float32)
    angles = X @ transformer.random_weights_ + transformer.random_offset_
    expected = (2 / feature_count) ** 0.5 * np.cos(angles)
    sampler = PairedSampler(transformer)
    np.testing.assert_allclose(sampler.transform(X), expected, atol=1e-5)
    assert sampler.weights.shape[1] <= 128


@pytest.fixture
def run_command(tmp_path):
    for module in ("cpuinfo", "zarrs"):
        pytest.importorskip(module)

    def run_quick_benchmarks(*arguments):
        command = [sys.executable, "-m", "benchmarks", "--quick", "--workdir", tmp_path]
        return subprocess.run([*command, *arguments], cwd=ROOT, capture_output=True, text=True)

    return run_quick_benchmarks


@pytest.mark.slow
def test_case_without_its_option_is_skipped_and_keeps_its_results(run_command, tmp_path):
    store = ResultStore(tmp_path / "quick.json", [])
    store.save_case("lvq", [Row("Earlier", {"a": "1"})], 1, "A machine.")
    process = run_command("lvq", "accuracy", "tables", "decoding")
    assert process.returncode == 0
    assert "The lvq case was skipped: it needs --sklvq-python" in process.stderr
    assert "The accuracy case was skipped: it needs --data" in process.stderr
    assert "The tables case was skipped: it needs --tables" in process.stderr
    assert "## Earlier" in process.stdout
    assert "| The zarrs pipeline |" in process.stdout
    assert run_command("--report").stdout == process.stdout


@pytest.mark.slow
def test_failing_case_does_not_stop_other_cases(run_command, tmp_path):
    (tmp_path / "empty.npz").touch()
    process = run_command("accuracy", "decoding", "--data", tmp_path)
    assert process.returncode == 1
    assert "The accuracy case failed" in process.stderr
    assert "| zstd alone |" in process.stdout


@pytest.mark.slow
def test_exact_baselines_reach_evaluator_optimum(run_command, tmp_path):
    assert run_command("regression", "--timeout", "60").returncode == 0
    store = ResultStore(tmp_path / "quick.json", [])
    all_rows, subsampled = store.comparisons
    assert abs(all_rows.baselines[0].gap) < 2e-5
    assert subsampled.baselines[0].converged
    assert (tmp_path / "quick.png").exists()


@pytest.mark.slow
def test_tables_case_reports_all_losses(run_command, tmp_path):
    pytest.importorskip("lightgbm")
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"text": rng.choice(["a", "b", None], 800), "code": rng.integers(0, 4, 800)}
    )
    table["time"] = pd.date_range("2020-01-01", periods=800, freq="h")
    table["target"] = (table["text"] == "a") + table["code"] % 2 + rng.normal(0, 0.1, 800)
    (tmp_path / "small").mkdir()
    table[::2].to_parquet(tmp_path / "small/train.parquet", index=False)
    table[1::2].to_parquet(tmp_path / "small/test.parquet", index=False)
    entry = {"name": "small", "task": "regression", "datetime_columns": ["time"]}
    entry |= {"categorical_columns": ["text", "code"], "integer_categorical_columns": ["code"]}
    (tmp_path / "catalog.json").write_text(json.dumps([entry]))

    process = run_command("tables", "--tables", tmp_path)
    assert process.returncode == 0, process.stderr
    (row,) = ResultStore(tmp_path / "quick.json", []).rows
    names = "distlearn", "LightGBM, default", "Strong", "Strong, encoded"
    assert all(0 < float(row.cells[name].split()[0]) < 0.1 for name in names)

import json
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import distlearn as dl
from distlearn.cli import main, outputs
from distlearn.cli.arguments import ESTIMATOR_NAMES
from distlearn.cli.messages import print_diagnostic, redirect_warnings
from tests.clusters import remove_worker, start_threaded_cluster
from tests.data_support import read_files
from tests.support import (
    make_nonlinear_classification,
    make_nonlinear_regression,
    start_loopback_cluster,
)

SMALL_MODEL = (
    "--set transformer=RandomFourier transformer__n_components=16 alpha=1e-3 random_state=0"
)

X, y = make_nonlinear_regression(600)
TABLE = pd.DataFrame(X, columns=list("abcd")).assign(
    y=y, code=make_nonlinear_classification(600)[1], w=np.abs(y)
)
TABLE["word"] = np.array(["low", "middle", "høj"])[TABLE.code]


def build_small_model(kind=dl.RandomFeatureRegressor):
    return kind(dl.RandomFourier(16), alpha=1e-3, random_state=0)


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    """The same rows as Zarr and as three Parquet files, and a model of named columns."""
    path = tmp_path_factory.mktemp("template_directory")
    for name, array in {"X": X, "y": y, "a": X[:, 0], "word": TABLE.word.to_numpy(str)}.items():
        dl.write_zarr(array, path / "d.zarr", name)
    (path / "table").mkdir()
    for part in range(3):
        TABLE[200 * part :][:200].to_parquet(path / f"table/{part}.parquet")
    dl.save(build_small_model().fit(TABLE[list("cab")], y), path / "named")
    return path


@pytest.fixture(autouse=True)
def working_directory(template_directory, tmp_path, monkeypatch):
    """A copy of `template_directory`, as the working directory."""
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(template_directory, tmp_path, dirs_exist_ok=True)


@pytest.fixture
def run_command(capsys):
    """Runs a command line, checks its status, and returns what it printed."""

    def run_command(line, status=0):
        try:
            exit_status = main(line.split() if isinstance(line, str) else line)
        except SystemExit as error:
            exit_status = error.code
        out, err = capsys.readouterr()
        assert exit_status == status, err
        if status:
            assert (out, err.count("\n")) == ("", 1)
        return out + err

    return run_command


def test_zarr_fit_predict_and_score_match_python_api(run_command):
    run_command(f"fit d.zarr --x X --y y --output m {SMALL_MODEL}")
    model = dl.load("m")
    np.testing.assert_allclose(model.coef_, build_small_model().fit(X, y).coef_, rtol=1e-6)
    run_command("predict m d.zarr --output p.zarr")
    np.testing.assert_allclose(dl.read_zarr("p.zarr").compute(), model.predict(X))
    name, value = run_command("score m d.zarr --y y --metric r2").split()
    assert (name, float(value)) == ("r2", pytest.approx(model.score(X, y)))


def test_parquet_fit_predict_and_score_match_python_api(run_command):
    run_command(f"fit table --x d b a --y word --weight w --output m {SMALL_MODEL}")
    model, rows = dl.load("m"), TABLE[list("dba")]
    expected = build_small_model(dl.RandomFeatureClassifier).fit(rows, TABLE.word, TABLE.w)
    np.testing.assert_allclose(model.predict_proba(rows), expected.predict_proba(rows), atol=0.02)
    assert run_command("predict m table --output p.parquet") == "Wrote p.parquet.\n"
    assert pd.read_parquet("p.parquet").prediction.tolist() == model.predict(rows).tolist()
    run_command("predict m table --output p.parquet --proba --overwrite")
    written = pd.read_parquet("p.parquet")
    assert list(written) == ["probability_høj", "probability_low", "probability_middle"]
    np.testing.assert_allclose(written, model.predict_proba(rows))
    name, value = run_command("score m table/*.parquet --y word --weight w").split()[:2]
    accuracy = model.score(rows, TABLE.word, TABLE.w)
    assert (name, float(value)) == ("accuracy", pytest.approx(accuracy))


def test_score_prints_default_or_selected_metrics(run_command):
    run_command(f"fit table --x a b --y word --output m {SMALL_MODEL}")
    arguments = dl.load("m"), TABLE[["a", "b"]], TABLE.word
    for names in [None, ["roc_auc_ovr", "confusion_matrix"]]:
        option = f"--metric {' '.join(names)}" if names else ""
        output = run_command(f"score m table --y word --weight w {option}")
        actual = dict(line.split(" ", 1) for line in output.splitlines())
        expected = dl.evaluate_model(*arguments, names, sample_weight=TABLE.w)
        assert list(actual) == (names or ["accuracy", "balanced_accuracy", "f1_macro", "log_loss"])
        for name, value in expected.items():
            np.testing.assert_allclose(json.loads(actual[name]), value, rtol=1e-6)
    assert "must be one of accuracy" in run_command("score m table --y word --metric r2", 1)


def test_predict_writes_std_of_each_target(run_command):
    run_command(f"fit table --x a b --y y w --output m {SMALL_MODEL}")
    expected = np.hstack(dl.load("m").predict(TABLE[["a", "b"]], return_std=True))
    run_command("predict m table --output p.parquet --std")
    run_command("predict m table --output p.zarr --std")
    written = pd.read_parquet("p.parquet")
    assert list(written) == ["prediction_0", "prediction_1", "std_0", "std_1"]
    np.testing.assert_allclose(written, expected, rtol=1e-5)
    np.testing.assert_allclose(dl.read_zarr("p.zarr").compute(), expected, rtol=1e-5)


def test_predict_writes_std_of_single_target(run_command):
    run_command("predict named table --output p.csv --std")
    expected = dl.load("named").predict(TABLE[list("cab")], return_std=True)
    np.testing.assert_allclose(pd.read_csv("p.csv")[["prediction", "std"]].T, expected, atol=1e-5)


def test_score_defaults_to_stacked_zarr_arrays(run_command):
    run_command(f"fit d.zarr --x a X --y word --output m {SMALL_MODEL}")
    assert run_command("score m d.zarr --y word") == run_command("score m d.zarr --x a X --y word")


def test_score_finds_labeled_matrix_and_checks_column_order(run_command):
    for store, labels in [("train.zarr", list("abcd")), ("reversed.zarr", list("dcba"))]:
        variables = {"X": (("feature", "row"), TABLE[labels].T), "y": ("row", y)}
        xr.Dataset(variables, {"feature": labels}).to_zarr(store, zarr_format=2)
    run_command(f"fit train.zarr --x X --y y --output m {SMALL_MODEL}")
    assert dl.load("m").feature_names_in_.tolist() == list("abcd")
    assert run_command("score m train.zarr --y y") == run_command("score m table --y y")
    assert "same order" in run_command("score m reversed.zarr --y y", 1)


def test_score_requires_x_if_two_matrices_match(run_command):
    run_command(f"fit d.zarr --x X --y y --output m {SMALL_MODEL}")
    run_command("predict m d.zarr/X --output p.zarr")
    dl.write_zarr(-X, "d.zarr", "other")
    assert "--x" in run_command("score m d.zarr --y y", 2)


@pytest.mark.parametrize("kind", ESTIMATOR_NAMES)
def test_info_describes_each_estimator(run_command, kind):
    arguments = ["--set", "solver_params={'max_runs': 3}"] if "lvq" in kind else SMALL_MODEL.split()
    run_command([*f"fit table --x a b --y code --output m --model {kind}".split(), *arguments])
    lines = dict(line.split(maxsplit=1) for line in run_command("info m").splitlines())
    assert lines["model"].startswith(f"{ESTIMATOR_NAMES[kind]}(")
    assert lines["inputs"] == "2: a, b"
    assert lines.get("classes") == (None if "regressor" in kind else "3: 0, 1, 2")


def test_info_describes_searches_and_feature_maps(run_command):
    dl.save(
        dl.StreamingSearch(build_small_model(), {"alpha": [1e-3, 1e3]}, cv=2).fit(X, y), "search"
    )
    assert "{'alpha': 0.001}, r2" in run_command("info search")
    dl.save(dl.RandomFourier(4).fit(X), "map")
    assert "4, unnamed" in run_command("info map")
    assert "cannot predict" in run_command("predict map d.zarr --output p.zarr", 1)


@pytest.mark.filterwarnings("default")
def test_set_assigns_nested_parameters_and_warning_is_one_line(run_command):
    line = f"fit d.zarr --x X --y y --output m {SMALL_MODEL} solver=wgd solver__max_runs=3"
    output = run_command(f"{line} solver__tol=1e-30 fit_intercept=false --progress")
    model = dl.load("m")
    assert (model.solver.max_runs, model.fit_intercept) == (3, False)
    assert "\ndistlearn: warning: The solver stopped after" in output
    assert "RandomFeatureRegressor: " in output


FIT = "fit table --x a b --output m"


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("", 2, "required: command"),
        ("fit d.zarr --y y --output m", 2, "--x"),
        (f"{FIT} --y code", 2, "--model classifier or --model regressor"),
        (f"{FIT} --y a", 2, "a is in both"),
        (f"{FIT} --y y --x a", 2, "--x names a twice"),
        ("predict named table --output p.xlsx", 2, ".parquet, .csv or .zarr"),
        ("predict named table --keep a --output p.zarr", 2, "--keep needs"),
        ("predict named d.zarr --keep a --output p.csv", 2, "--keep applies to tables"),
        ("predict named table --keep z --output p.csv", 1, "no column 'z'"),
        (f"{FIT} --y y --decimal ,", 1, "--decimal ... applies to CSV"),
        ("fit table --y z --output m", 1, "no column 'z', only ['a',"),
        (f"{FIT} --y y --checkpoint table/progress", 1, "become part of the table"),
        ("predict named table/*.parquet --output table/0.parquet --overwrite", 1, "the input"),
        (f"{FIT} --y y --set alpha", 2, "NAME=VALUE"),
        (f"{FIT} --y y --set alfa=1", 2, "'alfa'"),
        (f"{FIT} --y y --set transformer=Fourier", 2, "RandomFourier"),
        (f"{FIT} --y y --set solver__tol=1", 2, "solver="),
        (f"{FIT} --y y --scheduler=", 2, "--scheduler: the value is empty"),
        (f"{FIT} --y y --missing-chunks fill", 2, "not to tables"),
        (f"{FIT} --y y --set alpha=-1", 1, "alpha must be"),
        (f"{FIT} --y z", 1, "no column 'z', only ['a',"),
        ("fit d.zarr --x Z --y y --output m", 1, "no array 'Z'"),
        ("fit absent --x X --y y --output m", 1, "absent does not exist"),
        (
            "fit absent.parquet --x X --y y --output m",
            1,
            "no Parquet or CSV file at absent.parquet",
        ),
        ("fit named --x X --y y --output m", 1, "not a CSV file"),
        ("info absent", 1, "absent"),
        ("info table/0.parquet", 1, "not a distlearn model"),
        ("score named table --x a b c --y y", 1, "same order"),
        ("predict named table --output p.zarr --proba", 2, "--proba needs"),
        ("predict named table --output d.zarr/y", 1, "Pass --overwrite"),
        ("predict named table --output table/p.parquet", 1, "become part of the table"),
        ("fit table --x a --y y --output table/m", 1, "become part of the table"),
        ("predict named table --output table --overwrite", 1, "would replace the input"),
        ("predict named table/0.parquet --output ./table/0.parquet --overwrite", 1, "the input"),
    ],
)
def test_invalid_command_prints_one_line_and_modifies_no_file(
    run_command, working_directory, line, status, cause
):
    before = read_files(working_directory)
    assert cause in run_command(line, status)
    assert read_files(working_directory) == before


def test_debug_propagates_exception():
    with pytest.raises(FileNotFoundError):
        main(["info", "absent", "--debug"])


def test_missing_chunk_error_names_option(run_command):
    zarr.create_array("d.zarr", name="z", data=np.where(np.arange(600) < 300, y, 0), chunks=(300,))
    line = f"fit d.zarr --x X --y z --output m {SMALL_MODEL}"
    assert "--missing-chunks fill" in run_command(line, 1)
    run_command(f"{line} --missing-chunks fill")


def test_ambiguous_zero_error_names_option(run_command):
    options = {"zarr_format": 2, "fill_value": 0, "attributes": {"_ARRAY_DIMENSIONS": ["row"]}}
    for name in "ab":
        zarr.create_array("v2.zarr", name=name, data=np.arange(50) / 7, **options)
    line = f"fit v2.zarr --x a --y b --output m {SMALL_MODEL}"
    assert "--ambiguous-zeros keep" in run_command(line, 1)
    run_command(f"{line} --ambiguous-zeros keep")


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("named", "--overwrite"),
        ("table --overwrite", "directory"),
        ("named/m", "cannot be written"),
    ],
)
def test_invalid_output_is_rejected_before_fit(run_command, monkeypatch, output, cause):
    monkeypatch.setattr(dl.RandomFeatureRegressor, "fit", None)
    assert cause in run_command(f"fit d.zarr --x X --y y --output {output}", 1)


def test_overwrite_replaces_model(run_command):
    run_command(f"fit d.zarr --x X --y y --output named --overwrite {SMALL_MODEL}")
    assert dl.load("named").n_features_in_ == 4


def test_output_created_during_fit_preserves_both_models(
    run_command, working_directory, monkeypatch
):
    monkeypatch.setattr(outputs, "check_output", lambda *_: None)
    output = run_command(f"fit d.zarr --x X --y y --output named {SMALL_MODEL}", 1)
    (fallback_path,) = working_directory.glob("named.*")
    assert fallback_path.name in output
    assert (dl.load("named").n_features_in_, dl.load(fallback_path).n_features_in_) == (3, 4)


def test_failed_predict_preserves_existing_outputs(run_command, working_directory):
    run_command("predict named table --output p.parquet")
    TABLE.assign(a=TABLE.a.where(TABLE.index < 599, np.inf)).to_parquet("inf.parquet")
    (working_directory / "other.parquet").mkdir()
    TABLE.to_parquet("other.parquet/part.0.parquet")
    before = read_files(working_directory)
    assert "--overwrite" in run_command("predict named table --output p.parquet", 1)
    assert "in row 599" in run_command(
        "predict named inf.parquet --output p.parquet --overwrite", 1
    )
    assert "other than predictions" in run_command(
        "predict named table --output other.parquet --overwrite", 1
    )
    assert read_files(working_directory) == before


def test_checkpoint_resumes_fit_and_is_not_stored_in_model(run_command, working_directory):
    line = f"fit d.zarr --x X --y y --output m --overwrite --checkpoint secret {SMALL_MODEL}"
    run_command(line)
    first = (working_directory / "m").read_bytes()
    run_command(line)
    assert (working_directory / "m").read_bytes() == first
    assert b"secret" not in first
    assert "other parameters" in run_command(f"{line} alpha=1", 1)


def test_scheduler_option_runs_tasks_on_cluster(run_command, cluster):
    for line in (
        f"fit d.zarr --x X --y y --output m {SMALL_MODEL}",
        "score m d.zarr --y y",
        "predict named table --output p.parquet",
    ):
        before = cluster.scheduler.n_tasks
        run_command(f"{line} --scheduler {cluster.scheduler_address}")
        assert cluster.scheduler.n_tasks > before
    expected = dl.load("named").predict(TABLE[list("cab")])
    np.testing.assert_allclose(pd.read_parquet("p.parquet").prediction, expected)


def test_unreachable_scheduler_exits_with_status_3(run_command):
    with (
        socket.socket() as closed_socket,
        dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}),
    ):
        closed_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed_socket.getsockname()[1]}"
        assert address in run_command(f"{FIT} --y y --scheduler {address}", 3)


@pytest.fixture
def sigint_on_warning(monkeypatch):
    """Ctrl-C follows the first warning that is shown."""

    def print_and_interrupt(kind, message):
        print_diagnostic(kind, message)
        os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr("distlearn.cli.messages.print_diagnostic", print_and_interrupt)
    monkeypatch.setattr("distlearn.cli.execution.POLL_INTERVAL_SECONDS", 0.05)
    # A background shell starts pytest with SIGINT ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


NO_WORKERS = "distlearn: warning: The Dask cluster has no workers. Waiting for some.\n"


def test_sigint_interrupts_wait_for_workers(working_directory, capsys, sigint_on_warning):
    before = read_files(working_directory)
    with start_loopback_cluster(0) as cluster:
        assert main(f"{FIT} --y y --scheduler {cluster.scheduler_address}".split()) == 130
    assert capsys.readouterr().err == f"{NO_WORKERS}distlearn: interrupted\n"
    assert read_files(working_directory) == before


def test_loss_of_last_worker_is_reported(capsys, monkeypatch, sigint_on_warning):
    write = outputs.write_predictions
    with start_threaded_cluster(1) as client:

        def lose_worker_and_write(*arguments):
            remove_worker(client, *client.nthreads())
            write(*arguments)

        monkeypatch.setattr(outputs, "write_predictions", lose_worker_and_write)
        line = f"predict named table --output p.zarr --scheduler {client.scheduler.address}"
        assert main(line.split()) == 130
    assert NO_WORKERS in capsys.readouterr().err


def test_log_handler_drops_duplicates_and_other_loggers(capsys):
    with redirect_warnings():
        for name in ("distlearn", "distlearn", "asyncio"):
            logging.getLogger(name).warning("From %s.", name)
    assert capsys.readouterr().err == "distlearn: warning: From distlearn.\n"


def test_help_imports_no_numerical_library():
    command = [sys.executable, "-X", "importtime", "-m", "distlearn", "fit", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--checkpoint" in process.stdout
    imported = {line.split()[-1] for line in process.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"numpy", "dask", "sklearn", "numba", "zarr", "fsspec"}


def test_overwrite_preserves_inputs_under_any_alias(run_command, working_directory):
    run_command(f"fit d.zarr --x X --y y --output m {SMALL_MODEL}")
    (working_directory / "link").symlink_to("table/0.parquet")
    before = read_files(working_directory)
    for line in (
        "predict m d.zarr --output d.zarr/X",
        f"fit table/0.parquet --x a --y y --output link {SMALL_MODEL}",
    ):
        assert "would replace the input" in run_command(f"{line} --overwrite", 1)
    assert read_files(working_directory) == before


def test_table_files_are_read_in_natural_order(run_command, working_directory):
    dd.from_pandas(TABLE[:0], 1).to_parquet(
        "parts", write_index=False, write_metadata_file=True, name_function="{}.parquet".format
    )
    for part in range(12):
        TABLE[50 * part :][:50].to_parquet(f"parts/{part + 1}{'.parquet' * (part % 2)}")
    for other in ("_SUCCESS", ".0.parquet.crc"):
        (working_directory / "parts" / other).touch()
    run_command(f"fit parts --x a b --y y --output m {SMALL_MODEL}")
    run_command("predict m parts --output p.zarr")
    expected = dl.load("m").predict(TABLE[["a", "b"]])
    np.testing.assert_allclose(dl.read_zarr("p.zarr").compute(), expected, atol=1e-5)


def test_x_defaults_to_other_columns_of_csv(run_command):
    TABLE[["b", "y", "w", "a"]].to_csv("t.csv", sep=";", decimal=",")
    run_command(f"fit t.csv --y y --weight w --output m {SMALL_MODEL}")
    assert dl.load("m").feature_names_in_.tolist() == ["b", "a"]
    assert run_command("score m t.csv --y y")[:8] == run_command("score m table --y y")[:8]


@pytest.mark.parametrize(
    ("cell", "option"), [("1.234", "--decimal '.'"), ("x", "--na-values 'x'"), ("é", "--encoding")]
)
def test_csv_error_names_option(run_command, working_directory, cell, option):
    (working_directory / "t.csv").write_text(f"a;b;y\n1;1;1\n2;2;2\n{cell};3;3\n", "cp1252")
    assert option in run_command("fit t.csv --y y --output m", 1)


def test_error_omits_url_password(run_command):
    assert "hunter2" not in run_command("score named memory://user:hunter2@host/t.csv --y y", 1)


@pytest.mark.parametrize(
    ("target", "options"), [("y", "--std"), ("word", "--keep code word"), ("word", "--proba")]
)
def test_small_table_gives_same_output_in_memory_and_lazily(run_command, target, options):
    TABLE.astype({"word": "category"}).to_parquet("t.parquet")
    kind = dl.RandomFeatureRegressor if target == "y" else dl.RandomFeatureClassifier
    dl.save(build_small_model(kind).fit(TABLE[["a", "b"]], TABLE[target]), "m")
    for suffix, read_output in {"csv": pd.read_csv, "parquet": pd.read_parquet}.items():
        run_command(f"predict m t.parquet --output eager.{suffix} {options}")
        run_command(f"predict m t.parquet --output lazy.{suffix} --progress {options}")
        frames = (read_output(f"{n}.{suffix}", dtype_backend="pyarrow") for n in ("eager", "lazy"))
        pd.testing.assert_frame_equal(*frames)


def test_predict_on_small_table_skips_slow_imports():
    TABLE.to_csv("t.csv", index=False)
    code = "import sys, distlearn.cli; distlearn.cli.main(); print(*sys.modules)"
    command = [sys.executable, "-c", code, "predict", "named", "t.csv", "--output", "p.csv"]
    modules = set(subprocess.check_output(command, text=True).split())
    assert len(pd.read_csv("p.csv")) == len(TABLE)
    assert not modules & {"dask.array", "dask.dataframe", "distributed", "scipy.stats", "zarr"}


def test_keep_copies_parquet_columns_exactly(run_command, working_directory):
    keys = {
        "id": pd.array([None, *range(2**63 - 599, 2**63)], "Int64"),
        "level": pd.Categorical([f"{index:03}" for index in range(600)]),
        "time": pd.date_range("2024", periods=600, freq="ns", tz="Asia/Tokyo"),
    }
    table = TABLE.assign(**keys)
    (working_directory / "keyed").mkdir()
    for index in range(2):
        table[300 * index :][:300].to_parquet(f"keyed/{index}.parquet")
    run_command("predict named keyed --keep id level time a --output p.parquet")
    written = pd.read_parquet("p.parquet")
    assert list(written) == [*keys, "a", "prediction"]
    assert written.iloc[:, :4].to_dict("list") == table[[*keys, "a"]].to_dict("list")
    expected = dl.load("named").predict(TABLE[list("cab")])
    np.testing.assert_allclose(written.prediction, expected, atol=1e-5)


def test_keep_copies_csv_cells_and_escapes_formulas(run_command, working_directory):
    cells = ["007", "NA", "1.50", "-5", " høj\n", "", "=1+1", "-2+3", "@A1"]
    TABLE[:9].assign(**{"=key": cells}).to_csv("t.csv", index=False)
    run_command("predict named t.csv --keep =key --output p.csv")
    assert (working_directory / "p.csv").read_bytes().startswith(b"\xef\xbb\xbf'=key,prediction")
    written = pd.read_csv("p.csv", keep_default_na=False)
    assert written["'=key"].tolist() == [*cells[:6], "'=1+1", "'-2+3", "'@A1"]
    expected = dl.load("named").predict(TABLE[list("cab")][:9])
    np.testing.assert_allclose(written.prediction, expected, atol=1e-5)
    assert "--overwrite" in run_command("predict named t.csv --output p.csv", 1)


def test_text_labels_of_digits_stay_text(run_command):
    table = TABLE.assign(label=np.array(["1", "2", "3+"])[TABLE.code])
    table.to_csv("train.csv")
    table[table.code < 2].to_csv("test.csv")
    run_command(f"fit train.csv --x a b --y label --categorical label --output m {SMALL_MODEL}")
    model, test_rows = dl.load("m"), table[table.code < 2]
    accuracy = model.score(test_rows[["a", "b"]], test_rows.label)
    assert float(run_command("score m test.csv --y label").split()[1]) == pytest.approx(accuracy)
    run_command("predict m test.csv --output p.zarr")
    assert zarr.open_array("p.zarr")[:].tolist() == model.predict(test_rows[["a", "b"]]).tolist()


def test_raw_csv_is_fitted_described_and_predicted(run_command):
    table = TABLE[["a", "word", "code", "y"]].assign(a=TABLE.a.where(TABLE.index > 0))
    table.to_csv("t.csv", index=False)
    run_command(f"fit t.csv --y y --categorical code --output m {SMALL_MODEL}")
    assert "2: word (3), code (3)" in run_command("info m")
    run_command("predict m t.csv --keep word --output p.csv")
    expected = dl.load("m").predict(table.drop(columns="y"))
    np.testing.assert_allclose(pd.read_csv("p.csv").prediction, expected, atol=1e-5)


@pytest.mark.parametrize(
    "categories",
    [
        [1.0, 2.0, 2.5],
        [True, False, None],
        [" a", "NA", "b"],
        ["1.0", "2.0", "1.10"],
        ["01", "1", "2"],
    ],
)
def test_csv_cells_match_categories_fitted_on_parquet(run_command, categories):
    table = TABLE[["a", "y"]].assign(level=np.array(categories, object)[TABLE.code])
    table.to_parquet("t.parquet")
    table.to_csv("t.csv", index=False)
    run_command(f"fit t.parquet --y y --categorical level --output m {SMALL_MODEL}")
    scores = [
        float(run_command(f"score m {name} --y y").split()[1]) for name in ("t.csv", "t.parquet")
    ]
    assert scores[0] == pytest.approx(scores[1])


def test_categorical_integers_match_their_float_spelling(run_command):
    TABLE.astype({"code": float}).to_csv("t.csv")  # as pandas writes them beside a missing value
    run_command(f"fit t.csv --x a code --y y --categorical code --output m {SMALL_MODEL}")
    assert sorted(dl.load("m").schema_.categorical_columns[0].categories) == ["0", "1", "2"]


def test_csv_error_names_all_columns_of_codes(run_command, working_directory):
    (working_directory / "t.csv").write_text("a,b,y\n250.83,8,0.5\n8,E5,1\nV57,9,2\n")
    assert "pass --categorical 'a' 'b'." in run_command("fit t.csv --y y --output m", 1)
    run_command(f"fit t.csv --y y --output m --categorical a b {SMALL_MODEL}")


@pytest.mark.parametrize(
    ("store", "inputs"), [("table", "--x b c d"), ("d.zarr", "--x X")], ids=["table", "zarr"]
)
def test_offset_applies_to_every_command(run_command, store, inputs):
    run_command(f"fit {store} {inputs} --y y --offset a --output m {SMALL_MODEL}")
    rows = X if store == "d.zarr" else TABLE[list("bcd")]
    expected = build_small_model().fit(rows, y, offset=TABLE.a)
    run_command(f"predict m {store} --offset a --output p.csv")
    actual = pd.read_csv("p.csv").prediction
    np.testing.assert_allclose(actual, expected.predict(rows, offset=TABLE.a), atol=1e-4)
    _, value = run_command(f"score m {store} --y y --offset a --metric r2").split()
    assert float(value) == pytest.approx(expected.score(rows, y, offset=TABLE.a), abs=1e-4)
    run_command(f"fit {store} {inputs} --y word --offset a --model classifier --output c", status=2)


@pytest.mark.parametrize("use_validation", [False, True])
def test_groups_and_validation_rows_reach_fit(run_command, use_validation):
    names, validation = list("abcd"), TABLE[:100]
    TABLE[[*names, "y", "word"]].to_parquet("training.parquet")
    validation[["y", *names[::-1]]].to_csv("validation.csv", index=False)
    option = "--groups word" + " --validation validation.csv" * use_validation
    run_command(f"fit training.parquet --y y {option} --output m {SMALL_MODEL} early_stopping=True")
    arguments = {"X_val": validation[names], "y_val": validation.y} if use_validation else {}
    expected = build_small_model().set_params(early_stopping=True)
    expected.fit(TABLE[names], y, groups=TABLE.word, **arguments)
    actual = dl.load("m").validation_losses_
    np.testing.assert_allclose(actual, expected.validation_losses_, rtol=1e-4)

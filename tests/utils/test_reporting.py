import logging

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from dask.utils import key_split
from distributed import SchedulerPlugin

import distlearn as dl
from distlearn.utils.reporting import build_task_name
from tests.clusters import build_small_model, start_threaded_cluster, write_store
from tests.support import make_nonlinear_regression


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        ("loss_sums/1", "distlearn-loss-sums"),
        ("loss_sums/1-combine", "distlearn-loss-sums-combine"),
        ("jobs/1:['loss_sums/1', 'loss_sums/1'][(0, 3)]", "distlearn-jobs-loss-sums"),
        ("learn_features/2", "distlearn-learn-Features"),
    ],
)
def test_task_name_keeps_stage_in_dask_prefix(stage, expected):
    assert key_split((build_task_name(stage), 0)) == expected
    assert build_task_name(stage) != build_task_name(stage)


def test_submitted_tasks_have_prefix_and_stage(tmp_path):
    prefixes = set()

    class PrefixRecorder(SchedulerPlugin):
        def transition(self, key, *arguments, **options):
            prefixes.add(key_split(key))

    X, y = write_store(tmp_path, 3000, 1000)
    pd.DataFrame(np.asarray(X[:50])).to_csv(tmp_path / "table.csv", index=False)
    with start_threaded_cluster(1) as client:
        client.cluster.scheduler.add_plugin(PrefixRecorder())
        model = build_small_model("lbfgs").fit(X, y)
        model.score(X, y)
        dl.write_zarr(model.predict(X), tmp_path / "predictions")
        dl.read_table(tmp_path / "table.csv")
    # Dask's `compute` adds a task of its own that collects the result.
    assert [each for each in prefixes if not each.startswith(("distlearn-", "finalize"))] == []
    stages = {prefix.removeprefix("distlearn-") for prefix in prefixes}
    assert {"load-blocks", "sample-rows", "loss-sums", "scan-csv"} <= stages


def test_logger_reports_stages_and_decisions(caplog):
    X, y = make_nonlinear_regression(500)
    with caplog.at_level(logging.DEBUG, "distlearn"):
        model = build_small_model("lbfgs", alpha="auto").fit(da.from_array(X), y)
    stages = [record.getMessage() for record in caplog.records if record.levelno == logging.INFO]
    assert stages[0] == "Fitting RandomFeatureRegressor on 500 rows."
    assert "Selecting alpha." in stages
    assert stages[-1].endswith("converged=True.")
    for decision in ["500 of 500 rows", f"alpha={model.alpha_:.4g}", "LBFGS", "are resident"]:
        assert decision in caplog.text
        assert decision not in "".join(stages)

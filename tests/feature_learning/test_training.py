"""Training on all rows: waypoints, clusters, checkpoints and the progress bar."""

import itertools
import re

import dask.array as da
import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from distlearn.engine import shuffle
from distlearn.engine.engine import Engine
from distlearn.feature_learning import embedding, soap, training
from distlearn.feature_learning.training import Trainer, compute_z_score
from tests.clusters import (
    get_model_bytes,
    is_cluster_empty,
    remove_worker,
    start_threaded_cluster,
    wait_until,
)
from tests.feature_learning.support import (
    make_crossed_regression,
    make_network_map,
    make_network_regressor,
    shrink_learner,
)
from tests.support import make_nonlinear_regression

pytestmark = pytest.mark.filterwarnings("error:.*do not match this fit")

X, y = make_crossed_regression(6000)


@pytest.fixture(scope="module", autouse=True)
def small_learner():
    with pytest.MonkeyPatch.context() as monkeypatch:
        shrink_learner(monkeypatch)
        monkeypatch.setattr(shuffle, "MAX_SHARD_BYTES", 2**17)  # an epoch has two windows
        monkeypatch.setattr(embedding, "MAX_TRIAL_EPOCHS", 2)
        yield


def fit_model(X=X, y=y, max_epochs=1.5, **parameters):
    transformer = make_network_map(max_epochs=max_epochs)
    return make_network_regressor(transformer, categorical_features=[0, 1], **parameters).fit(X, y)


def make_lazy_data():
    return da.from_array(X, chunks=(1000, -1)), da.from_array(y, chunks=1000)


def get_all_bytes(model):
    return model.transformer_.embedding_.parameters.tobytes(), get_model_bytes(model)


@pytest.fixture(scope="module")
def expected_bytes(small_learner):
    with threadpool_limits(1):
        model = fit_model()
    assert model.transformer_.embedding_.encoder.crosses
    return get_all_bytes(model)


@pytest.fixture(scope="module")
def expected_history(small_learner):
    return fit_model(max_epochs=5).transformer_.history_


def observe_rounds(monkeypatch, callback):
    """Call `callback` with the step before each round of the final network."""
    run_round = Trainer._run_round

    def notify_and_run_round(trainer, progress, *arguments):
        if trainer.plan.stage == "network":
            assert trainer.source.engine.row_count > trainer.task.sample.row_count / 0.8
            callback(progress.optimizer.step)
        return run_round(trainer, progress, *arguments)

    monkeypatch.setattr(Trainer, "_run_round", notify_and_run_round)


def test_thread_count_changes_no_bit(expected_bytes):
    with threadpool_limits(2):
        assert get_all_bytes(fit_model(*make_lazy_data())) == expected_bytes


@pytest.mark.parametrize(("worker_count", "is_resident"), [(1, True), (3, True), (3, False)])
def test_cluster_and_lost_worker_change_no_bit(
    expected_bytes, monkeypatch, worker_count, is_resident
):
    def remove_busiest_worker(step):
        if step >= 5 and len(workers := client.has_what()) == 3:
            remove_worker(client, max(workers, key=lambda address: len(workers[address])))

    monkeypatch.setattr(Engine, "_fits_in_memory", lambda _: is_resident)
    observe_rounds(monkeypatch, remove_busiest_worker)
    with start_threaded_cluster(worker_count) as client:
        assert get_all_bytes(fit_model(*make_lazy_data())) == expected_bytes
        assert len(client.nthreads()) == min(worker_count, 2)
        wait_until(lambda: is_cluster_empty(client))


def test_checkpoint_resumes_on_cluster_at_last_waypoint(expected_bytes, monkeypatch, tmp_path):
    def record_and_interrupt(step):
        steps.append(step)
        if step >= 20 and not first_steps:
            raise KeyboardInterrupt

    first_steps, steps = [], []
    observe_rounds(monkeypatch, record_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit_model(*make_lazy_data(), checkpoint=tmp_path)
    first_steps, steps = steps, []
    with start_threaded_cluster():
        assert get_all_bytes(fit_model(*make_lazy_data(), checkpoint=tmp_path)) == expected_bytes
    assert steps[0] == first_steps[-1]
    steps, paths = [], set(tmp_path.iterdir())
    assert get_all_bytes(fit_model(*make_lazy_data(), checkpoint=tmp_path)) == expected_bytes
    assert (steps, set(tmp_path.iterdir())) == ([], paths)


def test_checkpoint_size_is_independent_of_epoch_count(tmp_path):
    sizes = []
    for epoch_count in 1, 4:
        fit_model(max_epochs=epoch_count, checkpoint=(directory := tmp_path / str(epoch_count)))
        assert len(list(directory.glob("state-*"))) == 1
        sizes.append(sum(path.stat().st_size for path in directory.iterdir()))
    assert sizes[1] < 1.1 * sizes[0]


def test_checkpoint_rejects_changed_rows(tmp_path):
    fit_model(checkpoint=tmp_path)
    with pytest.raises(ValueError, match=r"has changed in block|other data"):
        fit_model(y=np.where(np.arange(len(y)) == 4321, 0, y), checkpoint=tmp_path)


def test_history_tracks_best_waypoint(expected_history):
    history = expected_history
    assert [entry["nit"] for entry in history] == list(range(12))
    assert history[-1]["n_passes"] == pytest.approx(5, abs=0.05)
    assert history[-1]["tfun"] is not None
    for previous, entry in itertools.pairwise(history[:-1]):
        assert entry["fun"] == min(previous["fun"], entry["nfun"], entry["tfun"] or np.inf)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("factor", [-30, np.nan])
def test_diverged_stretch_is_rejected_and_training_recovers(monkeypatch, expected_history, factor):
    def corrupt_update(architecture, state, update, sizes):
        if state.step >= 20 and steps and not corrupted_steps:
            corrupted_steps.append(state.step)
            update.weights[0] *= factor
        return apply_update(architecture, state, update, sizes)

    apply_update, steps, corrupted_steps = soap.apply_update, [], []
    observe_rounds(monkeypatch, steps.append)
    monkeypatch.setattr(soap, "apply_update", corrupt_update)
    history = fit_model(max_epochs=5).transformer_.history_
    index = next(i for i, entry in enumerate(history) if entry != expected_history[i])
    previous, rejected = history[index - 1 : index + 1]
    assert rejected["rejected"]
    assert len(history) == len(expected_history)
    assert rejected["fun"] == previous["fun"]
    assert rejected["step_size"] == pytest.approx(training.REJECTION_FACTOR * previous["step_size"])
    assert history[-1]["fun"] < 0.9 * previous["fun"]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_training_stops_after_successive_rejections(monkeypatch):
    monkeypatch.setattr(training, "LEARNING_RATE", 1e4)
    model = fit_model()
    rejections = [entry["rejected"] for entry in model.transformer_.history_]
    assert rejections == [True] * training.MAX_REJECTIONS
    assert np.isfinite(model.predict(X)).all()


def test_z_score_is_paired_statistic():
    reference, differences = np.array([5.0, 1, 9, 3]), np.array([1.0, 3, 1, 3])
    assert compute_z_score(reference + differences, reference) == pytest.approx(2 / (1 / 4**0.5))
    assert compute_z_score(reference, reference) == 0
    assert compute_z_score(reference * np.nan, reference) == np.inf


def test_rows_sorted_by_target_give_shuffled_loss(monkeypatch):
    monkeypatch.setattr(Engine, "_fits_in_memory", lambda _: False)
    X, y = make_nonlinear_regression(10_000, noise=0.6)
    test_data = make_nonlinear_regression(10_000, noise=0.6, seed=1)
    sorted_loss, shuffled_loss = (
        1 - make_network_regressor().fit(X[order], y[order]).score(*test_data)
        for order in (np.argsort(y), slice(None))
    )
    assert sorted_loss < 1.02 * shuffled_loss
    assert shuffled_loss < 1.2 * 0.6**2 / y.var()


def test_progress_bar_shows_stage_loss_and_remaining_time(monkeypatch):
    texts = []
    monkeypatch.setattr("tqdm.std.tqdm.set_postfix_str", lambda _, text, **__: texts.append(text))
    history = fit_model(verbose=True, solver="lbfgs").transformer_.history_
    pattern = r"(trial network|network) (\d+)%, \d\d:\d\d left, validation loss (\S+)"
    *_, last = matches = [match for text in texts if (match := re.fullmatch(pattern, text))]
    assert matches[0][1] == "trial network"
    assert last.groups() == ("network", "100", f"{history[-1]['fun']:.4g}")
    assert re.fullmatch(r"[\d.]+ passes, cost \S+", texts[-1])

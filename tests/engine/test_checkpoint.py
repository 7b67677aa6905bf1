import json
from pathlib import Path
from typing import NamedTuple

import dask.array as da
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.base import BaseEstimator

import distlearn as dl
from distlearn.data.block import Block, concatenate_blocks
from distlearn.data.dataset import BlockedDataset
from distlearn.data.sampling import RowSubset
from distlearn.data.values import prepare_inputs
from distlearn.engine.cache import ReductionCache
from distlearn.engine.checkpoint import Checkpoint
from distlearn.engine.driver_sample import DriverSample, draw_driver_sample
from distlearn.engine.engine import Engine
from distlearn.engine.fingerprint import compute_fingerprint
from distlearn.engine.reduction import Job, Reduction, Scan
from tests.data_support import read_files

X = np.arange(60.0).reshape(30, 2)
CALLS = []


class ColumnSums(NamedTuple):
    sums: np.ndarray
    count: int


def compute_step(block, rate, center):
    CALLS.append("compute_step")
    return rate * (block.X - center).sum(axis=0), block.sample_weight.sum()


def add_column_sums(block, state):
    CALLS.append("add_column_sums")
    return (ColumnSums(state[0].sums + block.X.sum(axis=0), state[0].count + block.row_count),)


def return_block(block):
    return block


class MeanEstimator(BaseEstimator):
    """A small estimator that uses the engine in every way that the real ones do."""

    def __init__(self, rate=0.5, helper=None, checkpoint=None, random_state=0, verbose=False):
        self.rate, self.helper, self.checkpoint = rate, helper, checkpoint
        self.random_state, self.verbose = random_state, verbose

    def fit(self, X, rounds=5, rounding=0.0):
        CALLS.clear()
        checkpoint = Checkpoint(self, self.checkpoint)
        with Engine(BlockedDataset(X), prepare_inputs) as engine:
            checkpoint.attach_engine(engine, draw_driver_sample(engine, 10, checkpoint.seed))
            self.rows_ = engine.reduce(
                Reduction("return_block/1", return_block, concatenate_blocks)
            )
            (self.sums_,) = engine.scan(
                Scan("add_column_sums/1", add_column_sums), (ColumnSums(np.zeros(2), 0),), order=[0]
            )
            self.center_ = np.random.default_rng(checkpoint.seed).normal(size=2)
            rate = engine.broadcast_value(self.rate + rounding)
            for _ in range(rounds):
                step, weight = engine.reduce(
                    Reduction("compute_step/1", compute_step), rate, self.center_
                )
                self.center_ = self.center_ + step / weight
        return self


def read_arrays(path):
    with np.load(path) as archive:
        return [archive[name] for name in archive if name != "round.json"]


@pytest.mark.parametrize("random_state", [3, None, np.random.RandomState(0)])
@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_fit_resumes_after_last_round(tmp_path, scheme, random_state):
    model = MeanEstimator(checkpoint=f"{scheme}{tmp_path}/new", random_state=random_state)
    model.fit(X, rounds=3)
    model.set_params(verbose=True).fit(X)
    assert CALLS == ["compute_step"] * 2
    seed = Checkpoint(model, model.checkpoint).seed
    reference = MeanEstimator(random_state=seed).fit(X)
    assert model.center_.tobytes() == reference.center_.tobytes()
    assert compute_fingerprint(model.sums_) == compute_fingerprint(reference.sums_)


def test_rounds_are_written_once_and_hold_no_rows(tmp_path):
    MeanEstimator(checkpoint=tmp_path).fit(X, rounds=3)
    inodes = {path: path.stat().st_ino for path in tmp_path.iterdir()}
    MeanEstimator(checkpoint=tmp_path).fit(X, rounds=6)
    assert all(path.stat().st_ino == inode for path, inode in inodes.items())
    files = list(tmp_path.glob("*.zip"))
    assert len(files) == 1 + 6
    assert max(array.size for file in files for array in read_arrays(file)) == 2


def test_rounds_with_other_arguments_are_recomputed(tmp_path):
    MeanEstimator(checkpoint=tmp_path).fit(X)
    with pytest.warns(UserWarning, match="5 rounds .* another type of CPU"):
        model = MeanEstimator(checkpoint=tmp_path).fit(X, rounding=1e-15)
    assert CALLS == ["compute_step"] * 5
    assert (model.center_ == MeanEstimator().fit(X, rounding=1e-15).center_).all()


@pytest.mark.parametrize(
    ("parameters", "data", "message"),
    [
        ({"rate": 0.25}, X, "other parameters: it differs in rate"),
        ({"random_state": None}, X, "other parameters: it differs in random_state"),
        ({"helper": dl.LBFGS()}, X, "other parameters: it differs in helper"),
        ({}, X[1:], "other data: it differs in shape"),
        ({}, X + 1, "other data: it differs in sample"),
    ],
)
def test_other_parameters_or_data_are_refused(tmp_path, parameters, data, message):
    MeanEstimator(checkpoint=tmp_path).fit(X)
    before = read_files(tmp_path)
    with pytest.raises(ValueError, match=message):
        MeanEstimator(checkpoint=tmp_path, **parameters).fit(data)
    assert read_files(tmp_path) == before


def test_callback_may_change(tmp_path):
    MeanEstimator(checkpoint=tmp_path, helper=dl.LBFGS(callback=print)).fit(X)
    MeanEstimator(checkpoint=tmp_path, helper=dl.LBFGS()).fit(X)
    assert not CALLS


@pytest.mark.parametrize("target", [".", "notes.txt"])
def test_foreign_directory_is_refused_and_unchanged(tmp_path, target):
    (tmp_path / "notes.txt").write_text("user data")
    with pytest.raises(FileExistsError, match="not a checkpoint"):
        MeanEstimator(checkpoint=tmp_path / target).fit(X)
    assert read_files(tmp_path) == {"notes.txt": b"user data"}


@pytest.mark.parametrize("location", [True, 3, ""])
def test_invalid_location_raises(location):
    with pytest.raises(ValueError, match="checkpoint must be a path"):
        MeanEstimator(checkpoint=location).fit(X)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-9], "damaged"),
        (lambda text: "[1]", "not the header of a checkpoint"),
        (lambda text: json.dumps(json.loads(text) | {"seed": "x"}), "damaged"),
        (lambda text: json.dumps(json.loads(text) | {"version": 3}), "version 3.*Upgrade"),
    ],
)
def test_invalid_header_raises(tmp_path, change, message):
    MeanEstimator(checkpoint=tmp_path).fit(X)
    header = tmp_path / "checkpoint.json"
    header.write_text(change(header.read_text()))
    with pytest.raises(ValueError, match=message):
        MeanEstimator(checkpoint=tmp_path).fit(X)


@pytest.mark.filterwarnings("ignore:.*do not match this fit")
def test_damaged_round_is_named_and_can_be_deleted(tmp_path):
    expected = MeanEstimator(checkpoint=tmp_path).fit(X).center_
    file = min(tmp_path.glob("*.zip"))
    original = file.read_bytes()
    for damaged in (
        b"",
        original[:-30],
        original[:100] + bytes([original[100] ^ 1]) + original[101:],
    ):
        file.write_bytes(damaged)
        with pytest.raises(ValueError, match=f"{file.name} is damaged"):
            MeanEstimator(checkpoint=tmp_path).fit(X)
    file.unlink()
    assert (MeanEstimator(checkpoint=tmp_path).fit(X).center_ == expected).all()
    assert len(CALLS) == 1


LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(),
    st.floats().map(np.float64),
    arrays(st.sampled_from(["f4", "f8", "i8"]), st.sampled_from([(), (0,), (3,), (2, 3)])),
)


def nest_values(inner):
    return st.lists(inner) | st.lists(inner).map(tuple) | st.builds(ColumnSums, inner, inner)


@given(st.recursive(LEAVES, nest_values))
def test_replayed_results_keep_their_types(tmp_path_factory, result):
    directory = tmp_path_factory.mktemp("cache")
    ReductionCache(str(directory), [], "fit").fetch_result("key", [], lambda _: (result, []))
    cache = ReductionCache(str(directory), list(read_files(directory)), "fit")
    assert compute_fingerprint(cache.fetch_result("key", [], pytest.fail)) == compute_fingerprint(
        result
    )


def test_format_1_header_supplies_seed():
    directory = Path(__file__).parents[1] / "fixtures" / "checkpoint-1"
    estimator = type("Centre", (MeanEstimator,), {})(random_state=None)  # the name in the fixture
    estimator.get_params = lambda deep: {"rate": 0.5, "helper": None, "random_state": None}
    assert Checkpoint(estimator, directory).seed == 1234


def test_messages_hide_url_password(tmp_path):
    location = f"memory://user:hunter2@host{tmp_path}"
    MeanEstimator(checkpoint=location).fit(X)
    with pytest.raises(ValueError, match="other parameters") as parameter_error:
        MeanEstimator(0.1, checkpoint=location).fit(X)
    with pytest.warns(UserWarning, match="do not match") as mismatch_warnings:
        MeanEstimator(checkpoint=location).fit(X, rounding=1e-15)
    assert "hunter2" not in f"{parameter_error.value}{mismatch_warnings[0].message}"


@pytest.mark.parametrize("method_name", ["info", "ls"])
def test_failed_listing_does_not_restart_fit(tmp_path, monkeypatch, method_name):
    model = MeanEstimator(checkpoint=f"memory://{tmp_path}", random_state=None).fit(X)
    errors, method = [ConnectionResetError()], getattr(MemoryFileSystem, method_name)

    def fail_once(*arguments, **options):
        if errors:
            raise errors.pop()
        return method(*arguments, **options)

    monkeypatch.setattr(MemoryFileSystem, method_name, fail_once)
    model.fit(X)
    assert not errors
    assert not CALLS


ROW_SUM = Reduction("row_sum/1", lambda block: (block.X.sum(),))
RUNNING_SUM = Scan("running_sum/1", lambda block, state: state + block.X.sum())
FIRST_HALF, SECOND_HALF = RowSubset(0, 0.5), RowSubset(0.5, 1)
BLOCK_COUNT, LOADED_STARTS = 20, []
FITS = {
    "reduce": lambda engine: engine.reduce(ROW_SUM),
    "subset": lambda engine: engine.select_rows(FIRST_HALF).reduce(ROW_SUM),
    "jobs": lambda engine: engine.reduce_jobs([Job(FIRST_HALF, ROW_SUM, ())]),
    "scan": lambda engine: engine.scan(RUNNING_SUM, 0.0, order=reversed(range(BLOCK_COUNT))),
    "batch": lambda engine: engine.reduce(ROW_SUM, batch=FIRST_HALF, whole_blocks=True),
}
both_modes = pytest.mark.parametrize("reused", [True, False], ids=["resident", "streamed"])


def run_fit(directory, fit, reused, changed_block=None):
    """Run `fit(engine)` with a checkpoint. `prepare` changes one value of `changed_block`."""

    def prepare_block(block):
        LOADED_STARTS.append(block.start)
        is_changed = block.start // 2 == changed_block
        return block._replace(X=block.X + np.array([[0], [is_changed]]))

    LOADED_STARTS.clear()
    rows = BlockedDataset(da.arange(2.0 * BLOCK_COUNT, chunks=2)[:, None], keep_chunks=True)
    with Engine(rows, prepare_block, reused) as engine:
        Checkpoint(MeanEstimator(), directory).attach_engine(engine, DriverSample(Block(X), False))
        return fit(engine)


@both_modes
@pytest.mark.parametrize("name", FITS)
def test_replayed_fit_verifies_its_blocks(tmp_path, name, reused):
    expected = run_fit(tmp_path, FITS[name], reused)
    files = read_files(tmp_path)
    with pytest.raises(ValueError, match=r"other data.*block 2\."):
        run_fit(tmp_path, FITS[name], reused, changed_block=2)
    assert read_files(tmp_path) == files
    assert run_fit(tmp_path, FITS[name], reused) == expected


@both_modes
def test_resumed_fit_verifies_blocks_without_extra_read(tmp_path, reused):
    def run_two_rounds(engine):
        return FITS["reduce"](engine), FITS["subset"](engine)

    run_fit(tmp_path, FITS["reduce"], reused)
    with pytest.raises(ValueError, match=r"other data.*block 7\."):
        run_fit(tmp_path, run_two_rounds, reused, changed_block=7)
    assert len(list(tmp_path.glob("*.zip"))) == 1
    run_fit(tmp_path, run_two_rounds, reused)
    assert len(LOADED_STARTS) == BLOCK_COUNT


def test_change_to_block_that_no_stored_round_read_is_accepted(tmp_path):
    def run_two_batches(engine):
        batches = (FIRST_HALF, SECOND_HALF)
        return sum(engine.reduce(ROW_SUM, batch=each, whole_blocks=True)[0] for each in batches)

    run_fit(tmp_path, FITS["batch"], reused=False)
    assert 2 not in LOADED_STARTS
    assert run_fit(tmp_path, run_two_batches, False, changed_block=1) == sum(range(40)) + 1
    assert len(LOADED_STARTS) == BLOCK_COUNT


def test_divergence_on_stale_rounds_reports_changed_data(tmp_path):
    def raise_after_round(engine):
        raise FloatingPointError(engine.reduce(ROW_SUM))

    with pytest.raises(FloatingPointError):
        run_fit(tmp_path, raise_after_round, reused=False)
    with pytest.raises(ValueError, match="other data"):
        run_fit(tmp_path, raise_after_round, reused=False, changed_block=0)

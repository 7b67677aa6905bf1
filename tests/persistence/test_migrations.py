"""Pickles of release 0.1. Its model files are read in test_stored_files.py."""

import bz2
import gzip
import json
import lzma
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone

import distlearn as dl
from tests.persistence.support import (
    FIXTURE_DIRECTORY,
    assert_outputs_match,
    list_internal_names,
    snapshot_value,
)

DIRECTORY = FIXTURE_DIRECTORY / "pickle-0.1"
EXPECTED = json.loads((DIRECTORY / "expected.json").read_text())
CASES = EXPECTED["cases"]
X = np.array(EXPECTED["X"])
INPUTS = {
    "array": X,
    "frame": pd.DataFrame(X, columns=EXPECTED["column_names"]),
    "sparse": sparse.csr_array(X),
}


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "outputs" in case])
def test_migrated_pickle_predicts_and_continues_as_before(name):
    case, migrated = CASES[name], dl.migrate_pickle(DIRECTORY / name)
    data = pickle.dumps(migrated)
    assert list_internal_names(data) == []
    model, rows = pickle.loads(data), INPUTS[case["input_format"]]
    assert snapshot_value(model) == snapshot_value(migrated)
    assert repr(clone(model)) == repr(model)
    assert_outputs_match(model, rows, case["outputs"])
    if "y" in case:
        model.partial_fit(rows, np.array(case["y"]))
        # So few rows do not replace the stored noise model.
        stored = {name: value for name, value in case["outputs"].items() if name == "std"}
        assert_outputs_match(model, rows, case["outputs_after_partial_fit"] | stored)


def test_migrated_unfitted_estimator_keeps_its_parameters():
    model = dl.migrate_pickle(DIRECTORY / "unfitted.pickle")
    actual = {name: repr(value) for name, value in model.get_params().items()}
    assert CASES["unfitted.pickle"]["parameters"].items() <= actual.items()
    assert not model.__sklearn_is_fitted__()


def test_migrated_solver_result_keeps_its_fields():
    result = dl.migrate_pickle(DIRECTORY / "solver-result.pickle")
    expected = CASES["solver-result.pickle"]["attributes"]
    assert {name: np.asarray(getattr(result, name)).tolist() for name in expected} == expected


@pytest.mark.parametrize("name", [name for name in CASES if name.endswith(".pickle")])
def test_plain_unpickling_of_old_pickle_fails(name):
    with pytest.raises((pickle.UnpicklingError, ModuleNotFoundError, AttributeError)):
        pickle.loads((DIRECTORY / name).read_bytes())


@pytest.mark.parametrize("name", ["fourier", "fourier-map", "unfitted", "pipeline"])
def test_plain_unpickling_error_names_migrate_pickle(name):
    dl.migrate_pickle(DIRECTORY / f"{name}.pickle")  # it must not enable later migrations
    with pytest.raises(pickle.UnpicklingError, match="migrate_pickle"):
        pickle.loads((DIRECTORY / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize(
    "compress",
    [
        gzip.compress,
        bz2.compress,
        lzma.compress,
        lambda data: lzma.compress(data, lzma.FORMAT_ALONE),
    ],
)
def test_migrate_pickle_reads_compressed_files(compress, tmp_path):
    (tmp_path / "model").write_bytes(compress((DIRECTORY / "uncompressed.joblib").read_bytes()))
    expected = dl.migrate_pickle(DIRECTORY / "uncompressed.joblib")
    assert snapshot_value(dl.migrate_pickle(tmp_path / "model")) == snapshot_value(expected)


def test_migrate_pickle_leaves_current_pickle_unchanged(tmp_path):
    model = dl.migrate_pickle(DIRECTORY / "fourier.pickle")
    (tmp_path / "model").write_bytes(pickle.dumps(model))
    assert snapshot_value(dl.migrate_pickle(tmp_path / "model")) == snapshot_value(model)


@pytest.mark.parametrize("size", [0, 500])
def test_migrate_pickle_names_truncated_file(size, tmp_path):
    (tmp_path / "model").write_bytes((DIRECTORY / "fourier.pickle").read_bytes()[:size])
    with pytest.raises(ValueError, match=r"Cannot unpickle .*model"):
        dl.migrate_pickle(tmp_path / "model")

"""The model files of each format in tests/fixtures, unchanged and with edited arrays."""

import functools
import io
import json
import pickle
import zipfile

import numpy as np
import pandas as pd
import pytest

import distlearn as dl
from distlearn import migrations
from distlearn.cli.summary import summarize_model
from distlearn.persistence import names
from distlearn.persistence.decoding import ModelDecoder
from distlearn.persistence.encoding import ModelEncoder
from distlearn.utils.serialization import unpack_archive
from tests.persistence.support import (
    FIXTURE_DIRECTORY,
    assert_outputs_match,
    save_and_load,
    snapshot_value,
)

PATHS = sorted(FIXTURE_DIRECTORY.glob("format-*/*.distlearn"))
PICKLE_PATHS = sorted(FIXTURE_DIRECTORY.glob("format-*/*.pickle"))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("path", PATHS + PICKLE_PATHS, ids=lambda p: f"{p.parent.name}/{p.name}")
def test_stored_model_predicts_and_continues(path):
    expected = json.loads(path.with_suffix(".json").read_text())
    X, y = expected.pop("X"), np.array(expected.pop("y"))
    X = pd.DataFrame(X) if isinstance(X, dict) else np.array(X)
    model = dl.load(path) if path in PATHS else pickle.loads(path.read_bytes())
    assert_outputs_match(model, X, expected)
    assert len(model.schema_.kinds) == X.shape[1]
    assert type(model).__name__ in summarize_model(model)["model"]
    assert snapshot_value(save_and_load(model)) == snapshot_value(model)
    if hasattr(model, "partial_fit"):
        weight_sum, transformer = (
            model._model.summary.weight_sum,
            snapshot_value(model.transformer_),
        )
        assert model.partial_fit(X, y)._model.summary.weight_sum > weight_sum > len(X)
        model.set_params(warm_start=True, early_stopping=False)
        if hasattr(model, "classes_"):
            y = np.resize(model.classes_, len(X))
        assert snapshot_value(model.fit(X, y).transformer_) == transformer


def read_documents(version):
    paths = (path for path in PATHS if path.parent.name == f"format-{version}")
    return "".join(zipfile.ZipFile(path).read("distlearn.json").decode() for path in paths)


def test_format_1_files_use_every_name():
    text = read_documents(1)
    expected = names.ESTIMATORS | names.KERNEL_APPROXIMATIONS | migrations.V1_RECORD_FIELDS
    assert [name for name in expected if f'"{name}"' not in text] == []


def test_format_2_files_use_every_record():
    text = read_documents(2)
    assert [name for name in names.RECORDS if f'"{name}"' not in text] == []


def generate_array_nodes(node, name=None):
    """Yield the name under which each array is stored, and its node."""
    if isinstance(node, dict) and node.get("type") == "array":
        yield name, node
    elif isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else ((name, c) for c in node):
            yield from generate_array_nodes(child, name if key == "array" else key)


def is_rejected(edit, node, model_node, members, version):
    """Whether decoding fails after `edit` is applied to the array at `node`."""
    file, original = io.BytesIO(), node["member"]
    np.save(file, edit(np.load(io.BytesIO(members[original]))))
    node["member"] = "edited"
    try:
        ModelDecoder(members | {"edited": file.getvalue()}, version).decode_node(model_node)
    except ValueError:
        return True
    finally:
        node["member"] = original
    return False


# No kernel reads these.
UNCHECKED = {"optimism", "prototypes_labels_", "lambda_", "eigenvalues_", "eigenvectors_"}
UNCHECKED |= {"component_indices_"}
UNCHECKED_BY_VERSION = {
    1: UNCHECKED | {"error_shares", "spreads", "varies"},
    # `last_iterate` is replaced by `coef_` before use.
    2: UNCHECKED | {"deviations", "is_varying", "last_iterate"},
}
INDEX_FIELDS = {"kept", "sources", "labels", "owners", "matrix_indices", "columns", "variables"}


def read_nodes(name, version):
    """Return the nodes and members of the oldest such fixture, converted to format `version`."""
    path = next(path for path in PATHS if path.stem == name)
    if version == 1:
        document, members = unpack_archive("distlearn.json", path.read_bytes())
        return document["model"], members
    encoder = ModelEncoder()
    return encoder.encode_value(dl.load(path), ""), encoder.members


def find_unchecked_fields(name, version):
    model_node, members = read_nodes(name, version)
    accepted = set()
    for field, node in generate_array_nodes(model_node):
        shape = np.load(io.BytesIO(members[node["member"]])).shape
        # A rotation may have any number of rounds, and a sketch any number of rows.
        axes = {"signs_": [0, 2], "sketch": [1]}.get(field, range(len(shape)))
        edits = [functools.partial(np.delete, obj=0, axis=i) for i in axes if shape[i]]
        edits += [lambda array: array + 9, lambda array: array - 9] * (field in INDEX_FIELDS)
        if not all(is_rejected(edit, node, model_node, members, version) for edit in edits):
            accepted.add(field)
    return accepted


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    "name",
    ["adaptive", "structured", "nystroem", "scikit-nystroem", "sgd", "words", "lgmlvq", "frozen"],
)
def test_load_rejects_mismatched_arrays(name, version):
    assert find_unchecked_fields(name, version) <= UNCHECKED_BY_VERSION[version]


def test_load_rejects_mismatched_network_arrays():
    # Any number of the first variables may have periods.
    assert find_unchecked_fields("network", 2) <= UNCHECKED_BY_VERSION[2] | {"periods"}


def get_model_fields(node):
    return node["state"]["model"]["fields"]


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("fourier", lambda node: node["fitted"].pop("n_features_in_"), "n_features_in_"),
        ("fourier-map", lambda node: node["fitted"].update(n_features_in_=3), "Schema.means"),
        ("fourier-map", lambda node: node["fitted"].update(n_features_out_=9), "n_features_out_"),
        (
            "fourier",
            lambda node: get_model_fields(node)["loss"].update(type="SoftmaxLoss"),
            "targets",
        ),
        (
            "words",
            lambda node: get_model_fields(node)["loss"]["fields"].update(has_labels=False),
            "targets",
        ),
        (
            "passthrough",
            lambda node: get_model_fields(node)["operator"]["fields"].update(feature_count=3),
            "feature_count",
        ),
        ("gmlvq", lambda node: node.update(type="GLVQ", parameters={}), "omega_shape"),
    ],
)
def test_load_rejects_inconsistent_fields(name, edit, message):
    node, members = read_nodes(name, 2)
    edit(node)
    with pytest.raises((ValueError, AttributeError), match=message):
        ModelDecoder(members).decode_node(node)

import dataclasses
import functools
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.preprocessing import FunctionTransformer

import distlearn as dl
from distlearn.data.tables import Table
from distlearn.engine.fingerprint import compute_fingerprint


def test_fingerprints_distinguish_values():
    def build_scaler(factor):
        return lambda x: factor * x

    values = [1, 1.0, "1", (1,), [1], ((1,), 2), ((1, 2),), np.ones(2), np.ones((2, 1)), np.sin]
    values += [np.cos, lambda x: x + 1, lambda x: x + 2, build_scaler(1), build_scaler(2)]
    values += [functools.partial(pow, 2), functools.partial(pow, 3), np.random.RandomState(0)]
    values += [np.random.RandomState(1), FunctionTransformer(np.sin), FunctionTransformer(np.cos)]
    values += [{"a": 1}, {"a": 2}, dl.RandomFourier(4), dl.RandomFourier(5), dl.Nystroem(4)]
    values += [dl.RandomFourier(4, random_state=0).fit(scale * np.eye(3)) for scale in (1, 2)]
    assert len(set(map(compute_fingerprint, values))) == len(values)


def test_fingerprint_ignores_memory_order():
    X = np.arange(6.0).reshape(3, 2)
    assert compute_fingerprint(np.asfortranarray(X)) == compute_fingerprint(X)


def test_fingerprint_ignores_cached_properties():
    @dataclasses.dataclass(frozen=True)
    class Argument:
        value: int

        @functools.cached_property
        def square(self):
            return self.value**2

    argument = Argument(3)
    assert argument.square == 9
    assert compute_fingerprint(argument) == compute_fingerprint(Argument(3))
    assert compute_fingerprint(argument) != compute_fingerprint(Argument(4))


def test_fingerprint_ignores_bytecode_of_internal_functions():
    first, second = (lambda: 1), (lambda: 2)
    first.__module__ = second.__module__ = "distlearn.example"
    assert compute_fingerprint(first) == compute_fingerprint(second)


def test_estimator_fingerprint_ignores_pickle_protocol_and_private_state(monkeypatch):
    features = dl.RandomFourier(4, random_state=0).fit(np.eye(3))
    expected = compute_fingerprint(features)
    monkeypatch.setattr(dl.RandomFourier, "__reduce_ex__", pytest.fail)
    features._cache = 1
    assert compute_fingerprint(features) == expected


@pytest.mark.parametrize(
    "convert", [pd.DataFrame, pa.table, lambda data: Table(pd.DataFrame(data))]
)
def test_frame_fingerprint_depends_only_on_its_rows(convert):
    def hash_rows(numbers, words):
        return compute_fingerprint(convert({"number": numbers, "word": words})[1:])

    expected = hash_rows([1, 2, 3], ["a", "b", None])
    assert hash_rows([9, 2, 3], ["long", "b", None]) == expected
    assert hash_rows([1, 2, 4], ["a", "b", None]) != expected
    assert hash_rows([1, 2, 3], ["a", "b", "c"]) != expected


def test_fingerprints_are_equal_in_another_process(capsys):
    code = """
import numpy as np, distlearn as dl
from distlearn.engine.fingerprint import compute_fingerprint
features = dl.RandomFourier(n_components=8, random_state=0).fit(np.eye(3))
print(compute_fingerprint([features, lambda x: x in {"a", "b", "c"}, {"a", "b", "c"}]))
"""
    exec(code)
    other = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert other.stdout == capsys.readouterr().out

import io
import json
import pickle
import tracemalloc
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn import kernel_approximation
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.kernel_approximation import RBFSampler
from sklearn.model_selection import KFold
from sklearn.preprocessing import PolynomialFeatures

import distlearn as dl
from distlearn.inspection.calibration import resolve_noise
from distlearn.io.files import write_file_atomically
from distlearn.persistence import names
from tests.persistence.support import (
    compute_outputs,
    list_internal_names,
    save_and_load,
    snapshot_value,
)
from tests.support import make_nonlinear_classification, make_nonlinear_regression

X, y = make_nonlinear_regression(300)
X = X + 30  # far enough from zero that float32 rounds differently around another origin
codes = make_nonlinear_classification(300)[1]
labels = np.array(["low", "middle", "høj"])[codes]


def make_regressor(transformer=None, **parameters):
    parameters = {"alpha": 1e-3, "random_state": 0, **parameters}
    return dl.RandomFeatureRegressor(transformer or dl.RandomFourier(8), **parameters)


def make_classifier(**parameters):
    return dl.RandomFeatureClassifier(dl.RandomFourier(8), alpha=1e-2, random_state=0, **parameters)


def make_sgd(cls=dl.SGDRegressor, **parameters):
    parameters = {"alpha": 1e-2, "max_iter": 3, "tol": None, "random_state": 0, **parameters}
    return cls(RBFSampler(n_components=8), **parameters)


def make_sklearn_nystroem(kernel="rbf"):
    return kernel_approximation.Nystroem(kernel, n_components=8)


lvq_parameters = {"solver_params": {"max_runs": 4}, "random_state": 0}
grid = [{"alpha": np.logspace(-3, -1, 2)}, {"transformer__n_components": range(4, 9, 4)}]
CASES = {
    "fourier": (make_regressor(), y),
    "targets": (make_regressor(dtype=np.float64, fit_intercept=False), np.c_[y, -y]),
    "adaptive": (make_regressor(dl.AdaptiveFourier(16), alpha="auto"), y),
    "nystroem": (make_regressor(dl.Nystroem(8), dtype=np.dtype("float64")), y),
    "structured": (make_regressor(dl.StructuredFourier(8)), y),
    "passthrough": (make_regressor("passthrough", l1_ratio=0.5), y),
    "sampler": (make_regressor(RBFSampler(n_components=8, gamma="scale")), y),
    "scikit-nystroem": (make_regressor(make_sklearn_nystroem()), y),
    "scikit-laplacian": (make_regressor(make_sklearn_nystroem("laplacian")), y),
    "frozen": (
        make_regressor(FrozenEstimator(RBFSampler(n_components=8, random_state=0).fit(X))),
        y,
    ),
    "huber": (make_regressor(loss="huber", solver=dl.LBFGS(), early_stopping=True), y),
    "quantile": (make_regressor(loss="quantile", solver=dl.AveragedSGD(tol=0.01)), y),
    "poisson": (make_regressor(loss="poisson", random_state=np.random.RandomState(0)), np.exp(y)),
    "direct": (make_regressor(solver=dl.Direct()), y),
    "words": (make_classifier(solver=dl.WaypointGradientDescent(500, "auto", tol=0.01)), labels),
    "weighted": (
        make_classifier(loss="squared_hinge", class_weight={0: 2, np.int64(1): 0.5}),
        codes,
    ),
    "booleans": (make_classifier(), y > 0),
    "sgd": (make_sgd(normalize=True), y),
    "sgd-rows": (make_sgd(batch_size=1, normalize=True, fast_solver=False), y),
    "sgd-hinge": (make_sgd(dl.SGDClassifier, loss="hinge", average=False), labels),
    "glvq": (dl.GLVQ("euclidean", activation_type="swish", **lvq_parameters), labels),
    "gmlvq": (dl.GMLVQ(prototype_n_per_class=np.array([1, 2, 1]), **lvq_parameters), codes),
    "lgmlvq": (dl.LGMLVQ(relevance_n_components=2, **lvq_parameters), labels),
    "search": (dl.StreamingSearch(make_regressor(), grid, cv=2, random_state=0), y),
    "fourier-map": (dl.RandomFourier(8, kernel="matern", random_state=0), y),
    "nystroem-map": (dl.Nystroem(8, random_state=0), y),
    "structured-map": (dl.StructuredFourier(8, random_state=0), y),
    "adaptive-map": (dl.AdaptiveFourier(16, random_state=0), y),
}


@pytest.mark.parametrize("case", CASES)
def test_loaded_and_unpickled_models_equal_original(case):
    model, target = CASES[case]
    model = clone(model).fit(X, target)
    loaded, data = save_and_load(model), pickle.dumps(model)
    assert snapshot_value(loaded) == snapshot_value(pickle.loads(data)) == snapshot_value(model)
    assert list_internal_names(data) == []
    assert snapshot_value(compute_outputs(loaded, X)) == snapshot_value(compute_outputs(model, X))
    if hasattr(model, "partial_fit"):
        if hasattr(model, "_noise"):  # only the original has calibration rows to add the batch to
            model._noise = resolve_noise(model._noise)
        for each in (model, loaded):
            each.partial_fit(X[:100], target[:100])
        assert snapshot_value(save_and_load(loaded)) == snapshot_value(model)


def test_public_estimators_have_type_names_and_cases():
    public = [getattr(dl, name, None) for name in dl.__all__ if name[0].isupper()]
    classes = {cls for cls in public if issubclass(cls, BaseEstimator)}
    assert classes <= set(names.ESTIMATORS.values())
    tested = {type(model) for model, _ in CASES.values()}
    assert {cls for cls in classes if hasattr(cls, "fit")} <= tested


def test_round_trip_keeps_features_learned_by_descent():
    X, y = make_nonlinear_regression(900)
    model = make_regressor(dl.AdaptiveFourier(256)).fit(X, y)
    assert model.transformer_.blends_.size
    assert snapshot_value(compute_outputs(save_and_load(model), X)) == snapshot_value(
        compute_outputs(model, X)
    )


@pytest.mark.parametrize("transformer", ["passthrough", RBFSampler(), make_sklearn_nystroem()])
def test_round_trip_keeps_models_of_sparse_rows(transformer):
    rows = sparse.csr_array(np.maximum(X - 30, 0))
    model = make_regressor(transformer).fit(rows, y)
    loaded = save_and_load(model)
    assert np.array_equal(loaded.predict(rows), model.predict(rows))
    assert np.array_equal(loaded.partial_fit(rows, y).coef_, model.partial_fit(rows, y).coef_)


def test_round_trip_keeps_column_names_and_output_format():
    frame = pd.DataFrame(X, columns=list("abcé"))
    loaded = save_and_load(make_regressor().fit(frame, y))
    with pytest.raises(ValueError, match="same order"):
        loaded.predict(frame[list("bacé")])
    features = dl.RandomFourier(4).set_output(transform="pandas").fit(frame)
    pd.testing.assert_frame_equal(
        save_and_load(features).transform(frame), features.transform(frame)
    )


def test_parameters_set_after_fit_change_no_prediction():
    model = make_sgd().fit(X, y).set_params(dtype="float64", fast_solver=False, normalize=True)
    assert np.array_equal(save_and_load(model).predict(X), model.predict(X))


@pytest.mark.parametrize(
    ("model", "parameter_path"),
    [
        (make_regressor(solver=dl.LBFGS(callback=lambda state: False)), "solver.callback"),
        (make_regressor(solver=dl.AveragedSGD(schedule=lambda nit: 1.0)), "solver.schedule"),
        (dl.GLVQ(solver_params={"max_runs": 3, "callback": bool}), "solver_params.callback"),
        (dl.StreamingSearch(make_regressor(), {"alpha": [0.1]}, cv=KFold(2)), "cv"),
    ],
)
def test_save_omits_callbacks_and_splitters(model, parameter_path):
    before = snapshot_value(model.fit(X, codes))
    with pytest.warns(UserWarning, match=f"None for {type(model).__name__}.{parameter_path}"):
        loaded = save_and_load(model)
    assert np.array_equal(loaded.predict(X), model.predict(X))
    assert snapshot_value(model) == before


class Subclass(dl.RandomFourier):
    pass


@pytest.mark.parametrize("transformer", [PolynomialFeatures(), Subclass(8)])
def test_save_rejects_other_transformers_and_keeps_old_file(tmp_path, transformer):
    (tmp_path / "model").write_text("old")
    with pytest.raises(TypeError, match=rf"transformer, .*{type(transformer).__name__}.*pickle"):
        dl.save(make_regressor(transformer).fit(X, y), tmp_path / "model")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_save_requires_fitted_model(tmp_path):
    with pytest.raises(NotFittedError):
        dl.save(make_regressor(), tmp_path / "model")
    with pytest.raises(TypeError, match="not an estimator"):
        dl.save(tmp_path / "model", make_regressor())


@pytest.fixture(scope="module")
def saved_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "model.distlearn"
    dl.save(make_regressor().fit(X, y), path)
    return path


def load_bytes(data, saved_path):
    path = saved_path.with_name("changed")
    path.write_bytes(data)
    return dl.load(path)


def load_edited(saved_path, edit):
    file = io.BytesIO()
    with zipfile.ZipFile(saved_path) as old, zipfile.ZipFile(file, "w") as new:
        members = {name: old.read(name) for name in old.namelist()}
        document = json.loads(members["distlearn.json"])
        edit(document, members)
        for name, data in (members | {"distlearn.json": json.dumps(document)}).items():
            new.writestr(name, data)
    return load_bytes(file.getvalue(), saved_path)


def test_equal_models_give_equal_files(saved_path, tmp_path):
    dl.save(dl.load(saved_path), tmp_path / "new" / "again")
    assert (tmp_path / "new" / "again").read_bytes() == saved_path.read_bytes()


def test_numpy_reads_model_file(saved_path):
    with np.load(saved_path) as file:
        member = json.loads(file["distlearn.json"])["model"]["fitted"]["coef_"]["member"]
        assert np.array_equal(file[member], dl.load(saved_path).coef_)


@given(st.floats(0.01, 0.9999))
def test_load_rejects_truncated_file(saved_path, fraction):
    data = saved_path.read_bytes()
    with pytest.raises(ValueError, match="changed is damaged or cut short"):
        load_bytes(data[: int(fraction * len(data))], saved_path)


def test_flipped_bit_raises_or_changes_nothing(saved_path):
    data, expected = saved_path.read_bytes(), snapshot_value(dl.load(saved_path))
    for offset in range(0, len(data), 29):
        damaged = bytearray(data)
        damaged[offset] ^= 1 << offset % 8
        try:
            assert snapshot_value(load_bytes(damaged, saved_path)) == expected
        except ValueError as error:
            assert "is damaged" in str(error) or "not a distlearn model" in str(error)


def test_load_identifies_foreign_files(saved_path, tmp_path):
    np.savez(tmp_path / "other.npz", X)
    for data in (b"", b"a,b\n1,2\n", pickle.dumps(X), (tmp_path / "other.npz").read_bytes()):
        with pytest.raises(ValueError, match="not a distlearn model file"):
            load_bytes(data, saved_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        dl.load(tmp_path / "absent")


def test_load_rejects_large_foreign_file_without_reading_it(tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(256 << 20)
    load = dl.load
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="not a distlearn model file"):
            load(tmp_path / "large")
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def test_load_rejects_newer_format(saved_path):
    with pytest.raises(ValueError, match=r"format 3, from distlearn 9\.1.*Upgrade"):
        load_edited(saved_path, lambda document, _: document.update(format=3, written_by="9.1"))


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"type": "pathlib.Path"}, "unknown type 'pathlib.Path'"),
        ({"parameters": {"novelty": 1}}, "novelty"),
        ({"fitted": {"predict": 1}}, "fitted attributes"),
    ],
)
def test_load_rejects_unknown_names(saved_path, part, cause):
    with pytest.raises(ValueError, match=f"newer release.*{cause}"):
        load_edited(saved_path, lambda document, _: document["model"].update(part))


def test_load_rejects_pickled_arrays(saved_path):
    file = io.BytesIO()
    np.save(file, np.array([None]))
    with pytest.raises(ValueError, match="allow_pickle=False"):
        load_edited(
            saved_path, lambda _, members: members.update(dict.fromkeys(members, file.getvalue()))
        )


def test_parameter_newer_than_file_gets_default(saved_path):
    loaded = load_edited(
        saved_path, lambda document, _: document["model"]["parameters"].pop("quantile")
    )
    assert loaded.quantile == dl.RandomFeatureRegressor().quantile


def test_load_names_mismatched_array(saved_path):
    def replace_coef(document, _):
        fitted = document["model"]["fitted"]
        fitted["coef_"] = fitted["feature_importances_"]

    with pytest.raises(ValueError, match=r"damaged.*coef_ has shape \(4,\), but .* needs \(8,\)"):
        load_edited(saved_path, replace_coef)


def test_file_stores_each_large_array_once(tmp_path):
    model = make_regressor(kernel_approximation.Nystroem(n_components=128))
    model.fit(X.astype(np.float32), y)
    assert model.transformer_.normalization_.dtype == np.float32
    dl.save(model, tmp_path / "model")
    with np.load(tmp_path / "model") as file:
        shapes = [file[name].shape for name in file.files[1:]]
    assert shapes.count((128, 128)) == 2  # the normalization and the covariance
    assert shapes.count((128, 4)) == 1
    assert snapshot_value(dl.load(tmp_path / "model")) == snapshot_value(model)


def test_loaded_operator_shares_arrays_with_transformer(saved_path):
    model = dl.load(saved_path)
    assert model._model.transformer is model.transformer_
    assert model._model.operator.spec.frequencies is model.transformer_.random_weights_


def test_load_errors_omit_url_credentials():
    url = "memory://user:hunter2@models/other"
    write_file_atomically(url, b"a,b\n")
    with pytest.raises(ValueError, match="models/other is not a distlearn model") as error:
        dl.load(url)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    "model", [make_regressor(), dl.GMLVQ(**lvq_parameters), dl.RandomFourier(8)]
)
def test_round_trip_keeps_schema(model):
    frame = pd.DataFrame({"number": np.where(y > 1, np.nan, y), "category": labels})
    model = clone(model).fit(frame, codes)
    data = pickle.dumps(model)
    assert list_internal_names(data) == []
    for loaded in (save_and_load(model), pickle.loads(data)):
        assert snapshot_value(loaded) == snapshot_value(model)
        expected = snapshot_value(compute_outputs(model, frame))
        assert snapshot_value(compute_outputs(loaded, frame)) == expected

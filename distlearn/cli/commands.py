"""The subcommands. Results go to standard output, and diagnostics to standard error."""

import time
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import is_regressor

from distlearn.cli import outputs
from distlearn.cli.errors import UsageError
from distlearn.cli.execution import connect_scheduler, create_progress_bar
from distlearn.cli.messages import print_status
from distlearn.cli.sources import open_source
from distlearn.estimators.base import build_offset_argument
from distlearn.persistence import load
from distlearn.utils.reporting import build_task_label
from distlearn.utils.types import ArrayLike
lazy from distlearn.cli.demo import run_demo  # imports `distributed`, which is slow
lazy from distlearn.cli.models import build_estimator
lazy from distlearn.cli.summary import summarize_model
lazy from distlearn.model_selection.evaluation import evaluate_model


def run_fit(options: Namespace) -> None:
    if overlap := set(options.x or []) & set(options.y):
        raise UsageError(f"{min(overlap)} is in both --x and --y.")
    outputs.check_inputs_preserved(options.output, options.store)
    outputs.check_output(options.output, options.overwrite)
    source = open_source(options)
    with connect_scheduler(options.scheduler):
        X, y, sample_weight, groups, offset = source.read_dataset(options)
        for output in filter(None, [options.output, options.checkpoint]):
            source.check_output_location(output)
        model, start_time = build_estimator(options, y), time.monotonic()
        arguments = _build_offset_argument(model, offset) | _read_validation_rows(options, X)
        model.fit(X, y, sample_weight, groups, **arguments)
        # Before the client closes, which can fail.
        outputs.write_model(model, options.output, options.overwrite)
    seconds = time.monotonic() - start_time
    print_status(f"Fitted a {type(model).__name__} in {seconds:.1f} s, and wrote {options.output}.")


def _read_validation_rows(options: Namespace, X: ArrayLike) -> dict[str, Any]:
    """Return the arguments of `fit` that `--validation` gives, under the training names."""
    if not options.validation:
        return {}
    outputs.check_inputs_preserved(options.output, options.validation)
    changes = {"store": options.validation, "x": options.x or list(X.columns), "groups": None}
    options = Namespace(**vars(options) | changes)
    source = open_source(options)
    X, y, sample_weight, _, offset = source.read_dataset(options)
    for output in filter(None, [options.output, options.checkpoint]):
        source.check_output_location(output)
    arrays = {"X_val": X, "y_val": y, "sample_weight_val": sample_weight, "offset_val": offset}
    return {name: array for name, array in arrays.items() if array is not None}


def run_predict(options: Namespace) -> None:
    outputs.check_output_format(options.output, has_keys=bool(options.keep))
    outputs.check_inputs_preserved(options.output, options.store, options.model_file)
    # Importing Dask's collections takes longer than predicting a small table.
    allow_eager = not (options.scheduler or options.progress)
    model, source = _load_predictor(options.model_file), open_source(options, allow_eager)
    with connect_scheduler(options.scheduler), create_progress_bar(options):
        X, *_, offset = source.read_dataset(options, model)
        source.check_output_location(options.output)
        predictions, columns = _build_predictions(model, X, offset, options)
        if overlap := set(options.keep) & set(columns):
            raise UsageError(f"--keep names {min(overlap)}, which is also an output column.")
        keys = source.read_keys(options.keep) if options.keep else None
        outputs.write_predictions(predictions, columns, keys, options.output, options.overwrite)
    print_status(f"Wrote {options.output}.")


def run_score(options: Namespace) -> None:
    model, source = _load_predictor(options.model_file), open_source(options)
    with connect_scheduler(options.scheduler), create_progress_bar(options):
        X, y, sample_weight, _, offset = source.read_dataset(options, model)
        arguments = {"sample_weight": sample_weight} | _build_offset_argument(model, offset)
        values = evaluate_model(model, X, y, options.metric, **arguments)
    for name, value in values.items():
        print(name, np.asarray(value).tolist())


def run_info(options: Namespace) -> None:
    for name, text in summarize_model(load(options.model_file)).items():
        print(f"{name:<12}{text}")


COMMANDS: dict[str, Callable[[Namespace], None]] = {
    "fit": run_fit,
    "predict": run_predict,
    "score": run_score,
    "info": run_info,
    "demo": lambda _: run_demo(),
}


def _load_predictor(location: str) -> Any:
    model = load(location)
    if not hasattr(model, "predict"):
        raise ValueError(f"{location} holds a {type(model).__name__} that cannot predict.")
    return model


def _build_offset_argument(model: Any, offset: ArrayLike) -> dict[str, Any]:
    if offset is not None and not is_regressor(model):
        raise UsageError("--offset needs a regressor.")
    return build_offset_argument(model, offset)


def _build_predictions(
    model: Any, X: ArrayLike, offset: ArrayLike, options: Namespace
) -> tuple[ArrayLike, list[str]]:
    """Return the predictions as an array that is lazy if X is, and the names of its columns."""
    arguments = _build_offset_argument(model, offset)
    if options.proba:
        if not hasattr(model, "predict_proba"):
            raise UsageError("--proba needs a classifier with the logistic loss, or an LVQ model.")
        probabilities = _convert_to_array(model.predict_proba(X), X)
        return probabilities, [f"probability_{label}" for label in model.classes_]
    if not options.std:
        predictions = _convert_to_array(model.predict(X, **arguments), X)
        return predictions, _build_column_names("prediction", predictions)
    if not is_regressor(model):
        raise UsageError("--std needs a regressor.")
    parts = model.predict(X, return_std=True, **arguments)
    means, stds = (_convert_to_array(part, X) for part in parts)
    columns = _build_column_names("prediction", means) + _build_column_names("std", stds)
    return (np.stack if means.ndim == 1 else np.concatenate)([means, stds], axis=1), columns


def _convert_to_array(predictions: Any, X: Any) -> ArrayLike:
    if not hasattr(predictions, "to_dask_array"):
        return predictions
    lengths = X[[]].map_partitions(len, token=build_task_label("count-rows"))  # reads no column
    if predictions.ndim == 1 and predictions.dtype.kind == "O":
        predictions = predictions.astype(object)  # Dask would warn of converting text itself
    return predictions.to_dask_array(lengths.compute().tolist())


def _build_column_names(name: str, array: ArrayLike) -> list[str]:
    if array.shape[1:] in [(), (1,)]:
        return [name]
    return [f"{name}_{i}" for i in range(array.shape[1])]

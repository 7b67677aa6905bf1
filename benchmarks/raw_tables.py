"""Raw tables, and the timed fits of distlearn and LightGBM on them.

The directory has a `catalog.json`, which lists each table's `name`, `task`, `categorical_columns`,
`integer_categorical_columns` and `datetime_columns`. The subdirectory `name` has `train.parquet`
and `test.parquet`, with the target in the column `target`.
"""

import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.metrics import log_loss, r2_score
from sklearn.model_selection import KFold, train_test_split
from sklearn.preprocessing import OneHotEncoder, TargetEncoder
lazy import lightgbm

import distlearn as dl
from benchmarks.results import SkipCase
from benchmarks.runner import Runner

WARM_UP_ROW_COUNT, MAX_ONE_HOT_LEVELS, MAX_VALIDATION_ROWS = 1000, 64, 50_000
STRONG = {"num_iterations": 2000, "num_leaves": 255, "learning_rate": 0.05}
STRONG |= {"feature_fraction": 0.8, "early_stopping_round": 50}


@dataclass(frozen=True)
class Table:
    entry: dict  # of the catalog
    train: pd.DataFrame
    test: pd.DataFrame
    path: Path | None  # of `train`; without one, distlearn fits the frame

    @property
    def name(self) -> str:
        return self.entry["name"]

    @property
    def is_regression(self) -> bool:
        return self.entry["task"] == "regression"

    def format_cells(self) -> dict[str, str]:
        shape = f"{len(self.train):,} × {self.train.shape[1] - 1}"
        return {"Table": self.name, "Rows × columns": shape}


class Fit(NamedTuple):
    loss: float
    seconds: float

    def __str__(self) -> str:
        return f"{self.loss:.4f} in {self.seconds:.1f} s"


def load_tables(runner: Runner, *default_names: str) -> Iterator[Table]:
    """Yield the tables of `--only`, or else of `default_names`, or else all."""
    if not (directory := runner.tables_directory):
        raise SkipCase("it needs --tables DIRECTORY, with a catalog.json and Parquet files.")
    catalog = {each["name"]: each for each in json.loads((directory / "catalog.json").read_bytes())}
    names = runner.only or default_names or catalog
    if missing := set(names) - set(catalog):
        raise SkipCase(f"the catalog has no table named {', '.join(sorted(missing))}.")
    for name in names:
        path = directory / name / "train.parquet"
        train, test = pd.read_parquet(path), pd.read_parquet(path.with_stem("test"))
        if runner.quick:
            path = runner.directory / f"quick-{name}.parquet"
            train, test = (each[: runner.scale_row_count(len(each))] for each in (train, test))
            train.to_parquet(path, index=False)
        yield Table(catalog[name], train, test, path)


def split_target(frame: Any) -> tuple[Any, Any]:
    return frame.drop(columns="target"), frame["target"]


def compute_test_loss(model: Any, X: Any, y: Any) -> float:
    """Return the log loss of a classifier, or 1 − R²."""
    if hasattr(model, "classes_"):
        return log_loss(y, model.predict_proba(X), labels=model.classes_)
    return 1 - r2_score(y, model.predict(X))


def log_fit(table_name: str, method: str, fit: Fit) -> Fit:
    print(f"  {table_name}, {method}: {fit}", file=sys.stderr)
    return fit


def format_fits(fits: Sequence[Fit]) -> str:
    """Return the mean loss, its range over the seeds, and the median time."""
    losses, seconds = np.transpose(fits)
    spread = f" ({losses.min():.4f} to {losses.max():.4f})" if len(fits) > 1 else ""
    return f"{losses.mean():.4f}{spread} in {np.median(seconds):.1f} s"


def make_distlearn(table: Table, seed: int = 0, **parameters: Any) -> Any:
    model_class = dl.RandomFeatureRegressor if table.is_regression else dl.RandomFeatureClassifier
    categorical = table.entry["integer_categorical_columns"] or "from_dtype"
    return model_class(categorical_features=categorical, random_state=seed, **parameters)


_warm_tasks: set[str] = set()


def warm_up_kernels(table: Table) -> None:
    """Import the modules and compile the kernels of the table's task, once per process."""
    if table.entry["task"] not in _warm_tasks:
        make_distlearn(table).fit(*split_target(table.test[:WARM_UP_ROW_COUNT]))
        _warm_tasks.add(table.entry["task"])


def fit_distlearn(table: Table, seed: int = 0) -> Fit:
    """The time includes reading the file."""
    warm_up_kernels(table)
    start_time = time.perf_counter()
    rows = dl.read_table(table.path) if table.path else table.train
    model = make_distlearn(table, seed).fit(*split_target(rows))
    seconds = time.perf_counter() - start_time
    loss = compute_test_loss(model, *split_target(table.test))
    return log_fit(table.name, "distlearn", Fit(loss, seconds))


def fit_lightgbm(table: Table, parameters: dict, is_encoded: bool = False) -> Fit:
    """The time excludes reading and encoding."""
    if not table.is_regression:  # LightGBM does not encode the labels of validation rows
        classes = np.unique(table.train["target"])
        train, test = (
            rows.assign(target=classes.searchsorted(rows["target"]))
            for rows in (table.train, table.test)
        )
        table = replace(table, train=train, test=test)
    X, X_test = encode_table(table, is_encoded)
    start_time = time.perf_counter()
    model = train_lightgbm(table, X, parameters)
    seconds = time.perf_counter() - start_time
    loss = compute_test_loss(model, X_test, table.test["target"])
    return log_fit(table.name, "LightGBM", Fit(loss, seconds))


def train_lightgbm(
    table: Table, X: Any, parameters: dict, offset: Any = None, callbacks: Sequence[Callable] = ()
) -> Any:
    """With early stopping, a tenth of the rows are held out."""
    model_class = lightgbm.LGBMRegressor if table.is_regression else lightgbm.LGBMClassifier
    model = model_class(random_state=0, verbose=-1, n_jobs=-1, **parameters)
    y, options = table.train["target"], {"init_score": offset, "callbacks": list(callbacks)}
    if "early_stopping_round" in parameters:
        size = min(len(y) // 10, MAX_VALIDATION_ROWS)
        split = partial(train_test_split, test_size=size, random_state=0)
        X, X_val, y, y_val = split(X, y)
        options |= {"eval_X": X_val, "eval_y": y_val}
        if offset is not None:
            options["init_score"], *options["eval_init_score"] = split(offset)
    return model.fit(X, y, **options)


def encode_table(table: Table, is_encoded: bool) -> tuple[Any, Any]:
    """Return LightGBM's training and test inputs: with native categories, or `is_encoded`."""
    (X, y), (X_test, _) = split_target(table.train), split_target(table.test)
    X, X_test = _expand_columns(X, table.entry), _expand_columns(X_test, table.entry)
    if not is_encoded:
        return X, X_test
    categorical = table.entry["categorical_columns"]
    small = [name for name in categorical if X[name].nunique() <= MAX_ONE_HOT_LEVELS]
    large = [name for name in categorical if name not in small]
    target_type = "continuous" if table.is_regression else "auto"
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False, dtype="float32"), small),
        (TargetEncoder(target_type=target_type, cv=KFold(shuffle=True, random_state=0)), large),
        remainder=SimpleImputer(strategy="median", add_indicator=True),
    )
    return encoder.fit_transform(X, y), encoder.transform(X_test)


def _expand_columns(X: pd.DataFrame, entry: dict) -> pd.DataFrame:
    """Mark the categories, and expand each timestamp to numbers."""
    X = X.astype(dict.fromkeys(entry["categorical_columns"], "category"))
    for name in entry["datetime_columns"]:
        timestamps = X.pop(name)
        X[f"{name}_seconds"] = (timestamps - pd.Timestamp(0)).dt.total_seconds()
        X[f"{name}_time_of_day"] = (timestamps - timestamps.dt.normalize()).dt.total_seconds()
        X[f"{name}_weekday"] = timestamps.dt.weekday
        X[f"{name}_day_of_year"] = timestamps.dt.day_of_year
    return X

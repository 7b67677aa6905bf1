"""Named arrays or columns, from a Zarr store or a table."""

import re
from argparse import Namespace
from pathlib import Path
from typing import Any

from distlearn.cli.errors import UsageError
from distlearn.cli.outputs import check_inputs_preserved, is_within
from distlearn.io.cell_formats import select_category_kind
from distlearn.io.csv import CsvOptions
from distlearn.io.files import redact_errors, resolve_location
from distlearn.io.table_files import check_column_present, find_table_files
from distlearn.io.tables import CSV_SUFFIXES, PARQUET_SUFFIXES, is_parquet, open_table
from distlearn.utils.types import ArrayLike
lazy from distlearn.io.zarr.reading import read_zarr
lazy from distlearn.io.zarr.stores import StoreLocation

ZARR_OPTIONS = ("missing_chunks", "ambiguous_zeros")
CSV_OPTIONS = ("encoding", "delimiter", "header_row", "decimal", "dayfirst", "na_values")
MAX_PROBED_CHILDREN = 4

type Dataset = tuple[ArrayLike, ...]  # X, y, sample_weight, groups and offset


class ZarrSource:
    def __init__(self, options: Namespace) -> None:
        _reject_options(options, ["keep", *CSV_OPTIONS], "tables, and not to Zarr")
        self.location, self.root = options.store, StoreLocation.from_store(options.store)
        self.rows = options.rows
        self.read_options = {n: vars(options)[n] for n in ZARR_OPTIONS if vars(options)[n]}
        self.array_locations: list[str] = []

    def read_dataset(self, options: Namespace, model: Any = None) -> Dataset:
        if model is None and not options.x:
            raise UsageError("Name the input arrays of a Zarr store with --x.")
        X = self._read_inputs(options.x) if options.x else self._read_model_inputs(model)
        y = self._read_arrays(_unwrap_single_name(options.y)) if options.y else None
        return (
            X,
            y,
            *(name and self._read_arrays(name) for name in _list_row_columns(options)),
        )

    def _read_arrays(self, name: Any, rows: int | str | None = None) -> ArrayLike:
        names = [name] if isinstance(name, str) else name
        self.array_locations += [f"{self.location.rstrip('/')}/{each}" for each in names]
        return read_zarr(self.location, name, rows=rows, **self.read_options)

    def _read_inputs(self, names: list[str]) -> ArrayLike:
        """A single matrix is not stacked, so its columns are not named after the array."""
        is_matrix = len(names) == 1 and len(self._read_shape(names[0])) != 1
        return self._read_arrays(names[0] if is_matrix else names, self.rows)

    def _read_model_inputs(self, model: Any) -> ArrayLike:
        columns = getattr(model, "feature_names_in_", [])
        arrays = list(dict.fromkeys(map(self._get_array_name, columns)))
        if any(map(self._read_shape, arrays)):
            return self._read_arrays(arrays, self.rows)
        shapes = {name: self._read_shape(name) for name in ["", *self.root.list_children()]}
        width = model.n_features_in_
        candidates = [name for name, shape in shapes.items() if len(shape) == 2 and width in shape]
        if len(candidates) == 1:
            X = self._read_inputs(candidates)
            if X.column_names or not arrays:  # names that the model knows must be checked
                return X
        expected = f"the columns {arrays}" if arrays else f"exactly one matrix of {width} columns"
        raise UsageError(f"The model needs {expected} in {self.location}. Pass --x.")

    def check_output_location(self, output: str) -> None:
        check_inputs_preserved(output, *self.array_locations)

    def _get_array_name(self, column: str) -> str:
        """Stacking names the columns of a matrix m `m_0`, `m_1` and so on."""
        matrix = re.sub(r"_\d+$", "", column)
        is_stacked = not self._read_shape(column) and len(self._read_shape(matrix)) == 2
        return matrix if is_stacked else column

    def _read_shape(self, name: str) -> list[int]:
        return ((self.root / name).read_metadata() or {}).get("shape", [])


class TableSource:
    def __init__(self, options: Namespace, allow_eager: bool) -> None:
        _reject_options(options, ["rows", *ZARR_OPTIONS], "Zarr, and not to tables")
        self.location, self.files = options.store, find_table_files(options.store)
        self.is_csv, self.allow_eager = not is_parquet(self.files[0]), allow_eager
        self.csv_options = {name: vars(options)[name] for name in CSV_OPTIONS}

    def read_dataset(self, options: Namespace, model: Any = None) -> Dataset:
        x_names = options.x or [*getattr(model, "feature_names_in_", [])]
        if model is not None and not x_names:
            raise UsageError("The model's columns have no names. Name the inputs with --x.")
        other_names = [*options.y, *filter(None, _list_row_columns(options))]
        column_types = {n: "text" if n in options.y else "category" for n in options.categorical}
        column_types |= _get_fitted_column_types(model, x_names, options.y)
        names = list(dict.fromkeys(x_names + other_names)) if x_names else None
        table = self._read_columns(names, column_types)
        for name in other_names:
            check_column_present(name, {self.location: table.columns})
        X = table[x_names or [name for name in table.columns if name not in other_names]]
        y = table[_unwrap_single_name(options.y)] if options.y else None
        return X, y, *(name and table[name] for name in _list_row_columns(options))

    def read_keys(self, names: list[str]) -> Any:
        """Return the columns `names` exactly as stored, in the partitions of the dataset."""
        return self._read_columns(names, dict.fromkeys(names, "verbatim"))

    def _read_columns(self, names: list[str] | None, column_types: dict[str, str]) -> Any:
        options = CsvOptions(**self.csv_options, column_types=column_types if self.is_csv else None)
        return open_table(self.location, names, options, allow_eager=self.allow_eager)

    def check_output_location(self, output: str) -> None:
        locations = [file.filesystem.unstrip_protocol(file.path) for file in self.files]
        check_inputs_preserved(output, *locations)
        if is_within(output, self.location):
            raise ValueError(f"The output {output} would become part of the table {self.location}.")


def _reject_options(options: Namespace, names: list[str], scope: str) -> None:
    for name in names:
        if vars(options)[name] not in (None, []):
            raise UsageError(f"--{name.replace('_', '-')} applies to {scope}.")


def _list_row_columns(options: Namespace) -> list[str | None]:
    return [options.weight, options.groups, options.offset]


def _unwrap_single_name(names: list[str]) -> str | list[str]:
    return names[0] if len(names) == 1 else names


def _get_fitted_column_types(model: Any, x_names: list[str], y_names: list[str]) -> dict[str, str]:
    """Return `column_types` that read each CSV column as the kind that it had in `fit`."""
    model = getattr(model, "best_estimator_", model)
    has_text_labels = any(isinstance(label, str) for label in getattr(model, "classes_", []))
    column_types = dict.fromkeys(y_names if has_text_labels else [], "text")
    schema = getattr(model, "schema_", None)
    if schema and not schema.is_raw:
        kinds = schema.kinds
        for column in schema.categorical_columns:
            kinds[column.column_index] = select_category_kind(column.categories)
        column_types |= zip(x_names, kinds, strict=False)  # the model checks the column count
    return column_types


def open_source(options: Namespace, allow_eager: bool = False) -> Any:
    """With `allow_eager`, a table of one partition is read into memory."""
    return ZarrSource(options) if _is_zarr(options.store) else TableSource(options, allow_eager)


def _is_zarr(location: str) -> bool:
    filesystem, path = resolve_location(location)
    if path.lower().removesuffix(".zip").endswith(PARQUET_SUFFIXES + CSV_SUFFIXES):
        return False
    if "://" not in location and Path(path).is_file():
        return path.endswith(".zip")
    root = StoreLocation.from_store(location)
    if root.read_metadata():
        return True
    with redact_errors(location, filesystem.storage_options):
        exists = filesystem.exists(path) or filesystem.glob(path)
    if not exists:
        raise FileNotFoundError(f"{location} does not exist.")
    # A directory of arrays need not be a group.
    return any((root / name).read_metadata() for name in root.list_children()[:MAX_PROBED_CHILDREN])

"""Writing models and predictions. Outputs are validated first, and staged before replacement."""

import itertools
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

import pandas as pd
from fsspec.implementations.local import LocalFileSystem
lazy import dask
lazy import dask.dataframe as dd

from distlearn.cli.errors import UsageError
from distlearn.data.slicing import is_lazy
from distlearn.io.files import redact_errors, resolve_location, write_file_atomically
from distlearn.io.table_files import TableFile
from distlearn.io.tables import PARQUET_SUFFIXES
from distlearn.persistence import save
from distlearn.utils.reporting import build_task_name
from distlearn.utils.types import ArrayLike
lazy from distlearn.io.zarr.writing import write_zarr

PART_NAME = "prediction-{:08}.parquet"  # padded, so that any reader sorts the parts by row
CSV_BATCH_SIZE = 16  # partitions that the driver holds at once

# A spreadsheet evaluates a cell that starts with one of these, unless it is a number.
FORMULA_START = r"^(?=[-+=@\t\r])(?![-+]\d*\.?\d+\Z)"

# These name other formats, so they must not become Zarr directories.
UNSUPPORTED_SUFFIXES = (".gz", ".tsv", ".txt", ".json", ".xlsx", ".npy", ".feather", ".h5", ".nc")


def _has_suffix(location: str, *suffixes: str) -> bool:
    return location.rstrip("/").lower().endswith(suffixes)


def _build_sibling_location(location: str, suffix: str = "") -> str:
    return f"{location.rstrip('/')}.{uuid.uuid4().hex[:8]}{suffix}"


def _send_request(location: str, method_name: str, *arguments: Any, **options: Any) -> Any:
    file = TableFile(*resolve_location(location))
    file.filesystem.invalidate_cache()  # the workers and other programs write too
    return file.send_request(method_name, *arguments, **options)


def check_inputs_preserved(output: str, *inputs: str) -> None:
    """Even --overwrite must not destroy what the command reads."""
    for source in inputs:
        if is_within(source, output):
            raise ValueError(f"The output {output} would replace the input {source}.")


def check_output_format(location: str, has_keys: bool) -> None:
    if _has_suffix(location, *UNSUPPORTED_SUFFIXES):
        raise UsageError(f"Predictions are written as .parquet, .csv or .zarr, not as {location}.")
    if has_keys and not _has_suffix(location, ".csv", *PARQUET_SUFFIXES):
        raise UsageError("--keep needs an output that ends in .parquet or .csv.")


def is_within(location: str, directory: str) -> bool:
    filesystem, path = _resolve_real_path(location)
    parent_filesystem, parent = _resolve_real_path(directory)
    return filesystem == parent_filesystem and path.is_relative_to(parent)


def _resolve_real_path(location: str) -> tuple[Any, PurePath]:
    filesystem, path = resolve_location(location)
    is_local = isinstance(filesystem, LocalFileSystem)
    return filesystem, Path(path).resolve() if is_local else PurePosixPath(path)


def _check_absent(location: str, overwrite: bool) -> None:
    if not overwrite and _send_request(location, "exists"):
        raise FileExistsError(f"{location} exists. Pass --overwrite to replace it.")


def check_output(location: str, overwrite: bool, is_directory: bool = False) -> None:
    """Write a probe file, since permissions do not describe object stores or read-only mounts."""
    if not is_directory and _send_request(location, "isdir"):
        raise IsADirectoryError(f"{location} is a directory, but the output is one file.")
    _check_absent(location, overwrite)
    try:
        write_file_atomically(probe := _build_sibling_location(location, ".partial"), b"probe")
    except OSError as error:
        raise OSError(f"{location} cannot be written: {error}") from error
    _send_request(probe, "rm_file")


def write_model(model: Any, location: str, overwrite: bool) -> None:
    if not overwrite and _send_request(location, "exists"):
        save(model, fallback := _build_sibling_location(location))
        raise FileExistsError(f"{location} appeared during the fit, so the model is in {fallback}.")
    save(model, location)


def write_predictions(
    array: ArrayLike, columns: list[str], keys: Any, location: str, overwrite: bool
) -> None:
    """`keys` is None, or a dataframe whose partitions match the chunks of `array`."""
    if not _has_suffix(location, ".csv", *PARQUET_SUFFIXES):
        write_zarr(array, location, overwrite=overwrite)
        return
    matrix = array[:, None] if array.ndim == 1 else array
    table = (dd.from_dask_array if is_lazy(array) else pd.DataFrame)(matrix, columns=columns)
    if keys is not None:
        # Dask would store a categorical column with codes too narrow for its unknown categories.
        keys = keys.astype(dict.fromkeys(keys.select_dtypes("category").columns, "str"))
        table = (dd if is_lazy(array) else pd).concat([keys, table], axis=1)
    (_write_csv if _has_suffix(location, ".csv") else _write_parquet)(table, location, overwrite)


@contextmanager
def _stage_output(location: str, overwrite: bool, is_directory: bool) -> Iterator[str]:
    """Yield a location beside `location`, which is removed if writing to it fails."""
    check_output(location, overwrite, is_directory)
    staging_location = _build_sibling_location(location, ".partial")
    try:
        yield staging_location
        _check_absent(location, overwrite)
    except BaseException:
        _remove_location(staging_location)
        raise


def _write_csv(table: Any, location: str, overwrite: bool) -> None:
    """The driver appends the partitions to a staging file, which is then renamed to `location`."""
    with (
        _stage_output(location, overwrite, is_directory=False) as staging_location,
        _send_request(staging_location, "open", "wb") as file,
    ):
        for data in _generate_csv(table):
            with redact_errors(location):
                file.write(data)
        with redact_errors(location):
            file.close()  # completes an upload
    _send_request(staging_location, "mv", resolve_location(location)[1])


def _generate_csv(table: Any) -> Iterator[bytes]:
    if not is_lazy(table):
        yield _format_csv(table, has_header=True)
        return
    parts = (
        dask.delayed(_format_csv)(part, index == 0, dask_key_name=build_task_name("write-csv"))
        for index, part in enumerate(table.to_delayed())
    )
    for batch in itertools.batched(parts, CSV_BATCH_SIZE, strict=False):
        yield b"".join(dask.compute(*batch))


def _format_csv(frame: Any, has_header: bool) -> bytes:
    """An apostrophe before text that resembles a formula keeps it text in a spreadsheet."""
    frame = frame.copy()
    for name in frame.select_dtypes(["object", "string"]):
        frame[name] = frame[name].astype("str").str.replace(FORMULA_START, "'", regex=True)
    header = has_header and frame.columns.str.replace(FORMULA_START, "'", regex=True).tolist()
    text = frame.to_csv(header=header, index=False, lineterminator="\r\n")
    return text.encode("utf-8-sig" if has_header else "utf-8")  # Excel needs the byte-order mark


def _write_parquet(table: Any, location: str, overwrite: bool) -> None:
    """The workers write to a staging directory, which is then renamed to `location`."""
    old_files = _send_request(location, "find") if _send_request(location, "isdir") else []
    if not all(PurePosixPath(path).match("prediction-*.parquet") for path in old_files):
        raise FileExistsError(f"{location} contains files other than predictions.")
    with _stage_output(location, overwrite, is_directory=True) as staging_location:
        if is_lazy(table):
            table.to_parquet(staging_location, write_index=False, name_function=PART_NAME.format)
        else:
            data = table.to_parquet(index=False)
            write_file_atomically(f"{staging_location}/{PART_NAME.format(0)}", data)
        if len(files := _send_request(staging_location, "find")) != getattr(
            table, "npartitions", 1
        ):
            raise FileNotFoundError(f"The workers do not share the directory of {location}.")
    _remove_location(location)
    filesystem, path = resolve_location(location)
    if isinstance(filesystem, LocalFileSystem):
        _send_request(staging_location, "mv", path)
        return
    # A recursive move fails on an object store, where the directory itself is no object.
    with redact_errors(location, filesystem.storage_options):
        filesystem.makedirs(path, exist_ok=True)
        filesystem.copy(files, [str(PurePosixPath(path, Path(file).name)) for file in files])
    _remove_location(staging_location)


def _remove_location(location: str) -> None:
    with suppress(FileNotFoundError):
        _send_request(location, "rm", recursive=True)

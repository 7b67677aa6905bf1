"""The model file: an uncompressed zip of one JSON document, and the arrays that it refers to."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

from sklearn.utils.validation import check_is_fitted

from distlearn.io.files import (
    Location,
    StorageOptions,
    read_file_bytes,
    redact_location,
    write_file_atomically,
)
from distlearn.persistence.decoding import ModelDecoder
from distlearn.persistence.encoding import ModelEncoder
from distlearn.utils.pickling import FORMAT_VERSION
from distlearn.utils.serialization import (
    FIRST_NAME_OFFSET,
    UnsupportedTypeError,
    pack_archive,
    unpack_archive,
)

DOCUMENT_NAME = "distlearn.json"


def save(
    model: Any,
    location: Location,
    storage_options: StorageOptions = None,
    *,
    include_reservoir: bool = False,
) -> None:
    """Write a fitted estimator or feature map to one file, atomically.

    `checkpoint` is saved as None. So are, with a warning, a solver's `callback` or `schedule` and
    a splitter given as `cv`.

    Parameters
    ----------
    model : estimator or feature map
        The fitted model.
    location : str or path-like
        A path or an fsspec URL. An existing file is replaced.
    storage_options : dict, default=None
        Options for the URL's fsspec file system. They are not saved.
    include_reservoir : bool, default=False
        Whether to save the training rows in the `reservoir_` of a model from `partial_fit`.
        Without them, the loaded model keeps its schema and features in later batches.

    Raises
    ------
    TypeError
        If the model holds an object that the format does not support, such as a third-party
        transformer. Use pickle for such a model.
    """
    check_is_fitted(model)
    encoder = ModelEncoder(include_reservoir=include_reservoir)
    try:
        node = encoder.encode_value(model, type(model).__name__)
    except UnsupportedTypeError as error:
        raise TypeError(
            f"A model file cannot hold {error.path}, which is of type {error.type_name}. "
            "Save this model with pickle instead."
        ) from None
    document = {"format": FORMAT_VERSION, "written_by": version("distlearn"), "model": node}
    data = pack_archive(DOCUMENT_NAME, document, encoder.members)
    write_file_atomically(location, data, storage_options)
    if encoder.omitted_paths:
        warnings.warn(
            f"A model file holds no code, so it has None for {', '.join(encoder.omitted_paths)}."
            " Predictions are unaffected.",
            stacklevel=2,
        )


def load(location: Location, storage_options: StorageOptions = None) -> Any:
    """Read a model that `save` wrote, in this release or an earlier one.

    Loading runs no code from the file.

    Parameters
    ----------
    location : str or path-like
        A path or an fsspec URL.
    storage_options : dict, default=None
        Options for the URL's fsspec file system.

    Returns
    -------
    model : estimator or feature map
        The fitted model.

    Raises
    ------
    ValueError
        If the file is not a model file, is damaged, or needs a newer release.
    """
    name = redact_location(location)
    prefix_size = FIRST_NAME_OFFSET + len(DOCUMENT_NAME)
    prefix = read_file_bytes(location, storage_options, start=0, end=prefix_size)
    if not prefix.startswith(DOCUMENT_NAME.encode(), FIRST_NAME_OFFSET):
        raise ValueError(
            f"{name} is not a distlearn model file: "
            + ("it does not start as one." if prefix else "it is empty.")
        )
    data = read_file_bytes(location, storage_options)
    with _convert_errors(f"{name} is damaged or cut short"):
        document, members = unpack_archive(DOCUMENT_NAME, data)
        format_version, release = int(document["format"]), document["written_by"]
    if format_version > FORMAT_VERSION:
        raise ValueError(
            f"{name} has format {format_version}, from distlearn {release}, and this release "
            f"reads up to format {FORMAT_VERSION}. Upgrade distlearn."
        )
    with _convert_errors(f"{name}, from distlearn {release}, is damaged or needs a newer release"):
        model = ModelDecoder(members, format_version).decode_node(document["model"])
        check_is_fitted(model)
    return model


@contextmanager
def _convert_errors(message: str) -> Iterator[None]:
    """Invalid bytes can raise almost any exception, from zipfile, NumPy or a constructor."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{message} ({type(error).__name__}: {error}).") from error

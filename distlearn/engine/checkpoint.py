"""A directory from which an interrupted fit resumes: a header, and a `ReductionCache`."""

import json
import os
from numbers import Integral
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from distlearn import migrations
from distlearn.data.sampling import draw_seed
from distlearn.engine.cache import ReductionCache
from distlearn.engine.driver_sample import DriverSample
from distlearn.engine.engine import Engine
from distlearn.engine.fingerprint import compute_fingerprint, get_changed_parameters
from distlearn.io.files import (
    call_filesystem,
    read_file_bytes,
    redact_location,
    write_file_atomically,
)

FORMAT = "distlearn checkpoint"
VERSION = 2
HEADER_NAME = "checkpoint.json"

# These may differ between the runs of one fit. `_random_state` is that of SciPy's distributions.
IGNORED_NAMES = ("checkpoint", "verbose", "callback", "_sklearn_version", "_random_state")


class Checkpoint:
    """Supplies the fit's `seed`, and does nothing else if `location` is None."""

    def __init__(self, estimator: Any, location: Any) -> None:
        self.seed = draw_seed(estimator.random_state)
        if not isinstance(location, str | os.PathLike | None) or location == "":
            raise ValueError(f"checkpoint must be a path, a URL or None; got {location!r}.")
        self._directory = "" if location is None else os.fspath(location).rstrip("/") or "/"
        if not self._directory:
            return
        # A generator advances between runs, so `seed` replaces it.
        seed = estimator.random_state if isinstance(estimator.random_state, Integral) else None
        parameters = get_changed_parameters(estimator) | {"random_state": seed}
        self._parameters = {"class": type(estimator).__name__} | {
            name: compute_fingerprint(value, IGNORED_NAMES)
            for name, value in parameters.items()
            if name not in IGNORED_NAMES
        }
        self._file_names = call_filesystem(_list_files, self._directory)
        self._header = header = _read_header(self._directory) if self._file_names else {}
        if header:
            self.seed, hashes = header["seed"], self._parameters
            if header["version"] == 1:
                hashes = migrations.hash_parameters_v1(estimator, header["parameters"])
            self._check_hashes("parameters", hashes)

    def attach_engine(self, engine: Engine, sample: DriverSample, is_split: bool = False) -> None:
        """Check the rows' layout and sample, then replay and store the engine's rounds.

        The engine verifies the other rows as it reads them, at the latest when it closes. So a
        model must not be published before then. A sample that `is_split` by keys has no
        counterpart in format 1, whose rounds are not replayed.
        """
        if not self._directory:
            return
        sample_arrays = sample.rows.X, sample.rows.y, sample.rows.sample_weight
        data = {
            "shape": [int(size) for size in engine.rows.X.shape],
            "chunks": compute_fingerprint(np.array(engine.rows.bounds, "<i8")),
            "sample": compute_fingerprint(sample_arrays),
        }
        if not self._header:
            header = {"format": FORMAT, "version": VERSION, "seed": self.seed}
            text = json.dumps(header | {"parameters": self._parameters, "data": data}, indent=2)
            write_file_atomically(f"{self._directory}/{HEADER_NAME}", f"{text}\n".encode())
        elif self._header["version"] == 1:
            hashes = migrations.hash_data_v1(data, None if is_split else sample_arrays)
            self._check_hashes("data", self._header["data"] | hashes)
        else:
            self._check_hashes("data", data)
        namespace = self._parameters, data
        engine.attach_cache(ReductionCache(self._directory, self._file_names, namespace))

    def _check_hashes(self, part: str, actual: dict[str, Any]) -> None:
        stored = self._header[part]
        if names := [name for name in actual | stored if actual.get(name) != stored.get(name)]:
            raise ValueError(
                f"The checkpoint {redact_location(self._directory)} is from a fit with other "
                f"{part}: it differs in {', '.join(names)}. Delete it to start again, or choose "
                "another directory."
            )


def _list_files(filesystem: Any, directory: str) -> list[str]:
    filesystem.invalidate_cache()
    try:  # not `exists`, which takes a failed request for an absent directory
        is_file = filesystem.info(directory)["type"] == "file"
        names = [PurePosixPath(path).name for path in filesystem.ls(directory, detail=False)]
    except FileNotFoundError:
        return []
    names = [name for name in names if not name.startswith(".")]  # left by an interrupted write
    if is_file or (names and HEADER_NAME not in names):
        raise FileExistsError(
            f"{redact_location(directory)} exists and is not a checkpoint. checkpoint needs a new "
            "or empty directory."
        )
    return names


def _read_header(directory: str) -> dict[str, Any]:
    location = f"{directory}/{HEADER_NAME}"
    try:
        header = migrations.migrate_checkpoint_header(json.loads(read_file_bytes(location)))
    except ValueError:
        header = None
    match header:
        case {"format": name, "version": int(number)} if name == FORMAT and number > VERSION:
            raise ValueError(
                f"{redact_location(location)} has format version {number}, and this release reads "
                f"up to {VERSION}. Upgrade distlearn, or choose another directory."
            )
        case {"format": name, "version": int(), "seed": int(), "parameters": {}, "data": {}}:
            if name == FORMAT:
                return header
    raise ValueError(
        f"{redact_location(location)} is damaged, or is not the header of a checkpoint. Choose "
        "another directory."
    )

"""From `--model` and `--set` to an estimator."""

from argparse import Namespace
from typing import Any

import numpy as np

import distlearn as dl
from distlearn.cli.arguments import ESTIMATOR_NAMES
from distlearn.cli.errors import UsageError
from distlearn.data.inputs import convert_to_array
from distlearn.solvers.registry import SOLVERS, resolve_solver
from distlearn.utils.types import ArrayLike

FEATURE_MAPS = ("AdaptiveFourier", "RandomFourier", "StructuredFourier", "Nystroem")


def build_estimator(options: Namespace, y: ArrayLike) -> Any:
    kind = options.model or ("regressor" if options.offset else _infer_task(y))
    model = getattr(dl, ESTIMATOR_NAMES[kind])(verbose=options.progress)
    parameters = dict(options.set)
    if categorical := [name for name in options.categorical if name not in options.y]:
        parameters["categorical_features"] = categorical
    if options.checkpoint:
        parameters["checkpoint"] = options.checkpoint
    try:
        return model.set_params(**_instantiate_components(parameters))
    except ValueError as error:
        raise UsageError(f"--set: {error}") from error


def _infer_task(y: ArrayLike) -> str:
    """Return "regressor" or "classifier", from the dtype and first nonempty chunk of `y`."""
    y = convert_to_array(y)
    if y.dtype.kind in "mM" or np.prod(y.shape[1:]) > 1:
        return "regressor"
    if y.dtype.kind in "bSTU":
        return "classifier"
    chunks = (y.blocks[i].compute().ravel() for i in range(y.numblocks[0]))
    first_chunk = next(filter(len, chunks), None)
    if first_chunk is None:
        raise ValueError("The store has no rows.")
    if any(isinstance(value, str | bytes | bool) for value in first_chunk[:1]):
        return "classifier"
    if (first_chunk.astype(float) % 1 > 0).any():
        return "regressor"
    raise UsageError(
        "y starts with integers, which could be class labels or regression targets. Pass "
        "--model classifier or --model regressor."
    )


def _instantiate_components(parameters: dict[str, Any]) -> dict[str, Any]:
    """Replace transformer and solver names by instances, so that nested parameters apply."""
    nested_names = {name.partition("__")[0] for name in parameters if "__" in name}
    transformer = parameters.get(
        "transformer", "AdaptiveFourier" if "transformer" in nested_names else None
    )
    if transformer in FEATURE_MAPS:
        parameters["transformer"] = getattr(dl, transformer)()
    elif transformer and (transformer != "passthrough" or "transformer" in nested_names):
        raise ValueError(
            f"transformer must be one of {', '.join(FEATURE_MAPS)}, or passthrough, which has no "
            f"parameters; got {transformer!r}."
        )
    if "solver" in nested_names:
        if parameters.get("solver") not in list(SOLVERS):
            raise ValueError(f"a solver's parameters need solver= one of {', '.join(SOLVERS)}.")
        parameters["solver"] = resolve_solver("solver", parameters["solver"])
    return parameters

"""What plots read from a fitted model and from its data."""

from collections.abc import Sequence
from typing import Any

from sklearn.utils.validation import check_is_fitted

from distlearn.data.block import Block
from distlearn.data.dataset import BlockedDataset
from distlearn.data.dimensions import align_rows
from distlearn.data.inputs import validate_matrix
from distlearn.data.sampling import draw_sample_indices
from distlearn.engine.engine import Engine
from distlearn.utils.parameters import check_count
from distlearn.utils.types import ArrayLike


def get_fitted_attribute(model: Any, attribute: str) -> Any:
    """Return `attribute` of `model`, or of its `best_estimator_` if it is a search."""
    check_is_fitted(model)
    for owner in (model, getattr(model, "best_estimator_", None)):
        if hasattr(owner, attribute):
            return getattr(owner, attribute)
    raise TypeError(f"This plot needs `{attribute}`, which {type(model).__name__} does not have.")


def get_column_names(model: Any, names: Sequence[str] | None) -> Any:
    if names is None:
        return getattr(model, "feature_names_in_", None)
    if len(names) != model.n_features_in_:
        raise ValueError(f"names has {len(names)} entries for {model.n_features_in_} columns.")
    return list(names)


def draw_sample(model: Any, X: ArrayLike, max_rows: int, **arrays: ArrayLike) -> Block:
    """Return up to `max_rows` encoded rows from across X, with those of `y` and `offset`."""
    check_count("max_rows", max_rows)
    arrays = {name: align_rows(array, X, name) for name, array in arrays.items()}
    rows = BlockedDataset(validate_matrix(model, X, reset=False), **arrays)
    with Engine(rows.attach_encoder(model.schema_.encode_rows), reused=False) as engine:
        return engine.take_rows(draw_sample_indices(rows.row_count, max_rows, seed=0))

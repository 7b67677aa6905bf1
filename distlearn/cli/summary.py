"""The output of `distlearn info`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

MAX_LISTED_ITEMS = 20
MAX_LISTED_IMPORTANCES = 5


def summarize_model(model: Any) -> dict[str, str]:
    fields = {"model": _format_repr(model)}
    if hasattr(model, "best_params_"):
        parameters = _format_repr(model.best_params_)
        fields["best"] = f"{parameters}, {model.scoring_} {model.best_score_:.6g}"
    names = getattr(model, "feature_names_in_", None)
    fields["inputs"] = f"{model.n_features_in_}, unnamed" if names is None else _format_list(names)
    if names is None:
        names = [f"column {index}" for index in range(model.n_features_in_)]
    model = getattr(model, "best_estimator_", model)
    if schema := getattr(model, "schema_", None):
        fields |= _summarize_schema(schema, names)
    if hasattr(model, "classes_"):
        fields["classes"] = _format_list(model.classes_)
    if hasattr(model, "coef_"):
        fields["features"] = f"{model.coef_.shape[-1]}, from {_format_repr(model.transformer_)}"
        fields["alpha"] = f"{model.alpha_:.6g}"
        importances = model.feature_importances_
        indices = np.argsort(-importances)[:MAX_LISTED_IMPORTANCES]
        fields["importance"] = ", ".join(f"{names[i]} {importances[i]:.0%}" for i in indices)
    if hasattr(model, "prototypes_"):
        fields["prototypes"] = str(len(model.prototypes_))
    if hasattr(model, "converged_"):
        outcome = "converged" if model.converged_ else "not converged"
        fields["training"] = f"{model.n_passes_:.3g} passes, {outcome}"
    return fields


def _summarize_schema(schema: Any, names: Any) -> dict[str, str]:
    labels = {
        "categorical": [
            f"{names[column.column_index]} ({len(column.categories)})"
            for column in schema.categorical_columns
        ],
        "datetime": [names[index] for index in schema.datetime_indices],
        "missing": [names[index] for index in schema.missing_indices],
    }
    return {field: _format_list(items) for field, items in labels.items() if items}


def _format_repr(value: Any) -> str:
    return " ".join(repr(value).split())


def _format_list(items: Sequence[Any]) -> str:
    labels = [*map(str, items[:MAX_LISTED_ITEMS]), *["..."] * (len(items) > MAX_LISTED_ITEMS)]
    return f"{len(items)}: {', '.join(labels)}"

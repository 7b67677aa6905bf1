"""The base class of the LVQ estimators."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from distlearn.backends.specs import LVQSpec
from distlearn.data.dataset import BlockedDataset
from distlearn.engine.checkpoint import Checkpoint
from distlearn.engine.targets import build_class_targets
from distlearn.engine.training_data import open_sampled_engine, open_training_data
from distlearn.estimators.base import Attributes, Postprocessor
from distlearn.estimators.classification import Classifier
from distlearn.estimators.lvq import parameters
from distlearn.inspection.evaluation import RawPredictor
from distlearn.inspection.responses import compute_probabilities
from distlearn.losses import LogisticLoss
from distlearn.lvq.fit import (
    SAMPLE_ROWS,
    FittedLVQModel,
    LVQConfig,
    RelevanceConfig,
    fit_lvq_model,
    has_explicit_step_size,
)
from distlearn.lvq.model import LVQStructure, check_dense
from distlearn.schema.schema import Schema
from distlearn.schema.target_statistics import fit_target_statistics
from distlearn.solvers.base import FitReport
from distlearn.utils.parameters import check_choice, check_dtype
from distlearn.utils.partitions import generate_slices
from distlearn.utils.progress import show_progress
from distlearn.utils.types import ArrayLike, FloatArray, IntArray, Matrix

TILE_ROWS = 4096  # bounds the matrix of distances, however many classes there are
SOFTMAX_SCALE = 0.01  # as in sklvq


@dataclass(frozen=True)
class LVQPredictor:
    """The raw prediction of a class is the negated distance to its nearest prototype."""

    schema: Schema
    structure: LVQStructure
    spec: LVQSpec
    postprocess: Postprocessor

    def __call__(self, X: Matrix) -> Any:
        check_dense(X)
        tiles = (
            self.structure.compute_class_distances(self.spec, self.schema.expand_inputs(X[rows]))
            for rows in generate_slices(len(X), TILE_ROWS)
        )
        return np.concatenate([self.postprocess(-distances) for distances in tiles])


class PrototypeClassifier(Classifier):
    _convergence_advice = "Allow it more passes, or raise tol, in solver_params."
    _distance_types: ClassVar[tuple[str, ...]]
    # With sklvq's 1 the sigmoid is almost linear, so easy rows count as much as uncertain ones.
    # The values come from cross-validation on five small data sets.
    _sigmoid_beta: ClassVar[float]

    _model: LVQStructure

    def decision_function(self, X: ArrayLike) -> ArrayLike:
        """Compute how much nearer each class is than the nearest other.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows, in memory or lazy.

        Returns
        -------
        scores : array of shape (n_samples, n_classes), or (n_samples,) for two classes
            d₋ − d₊, lazy if X is. For two classes, that of `classes_[1]`.
        """
        return self._predict_rows(X, _compute_scores)

    def predict_proba(self, X: ArrayLike) -> ArrayLike:
        """Compute sklvq's confidences, which rank the classes but are not calibrated.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows, in memory or lazy.

        Returns
        -------
        confidences : array of shape (n_samples, n_classes)
            The softmax of 0.01·(d₋ − d₊), lazy if X is.
        """
        return self._predict_rows(X, _compute_confidences)

    def _validate_parameters(self) -> None:
        check_choice("distance_type", self.distance_type, self._distance_types)
        check_dtype(self.dtype)
        for name, default in parameters.FIXED_PARAMETERS.items():
            check_choice(name, getattr(self, name, default), [default])

    def _train_model(
        self, dataset: BlockedDataset, inputs: Attributes, is_resumed: bool
    ) -> tuple[Attributes, FitReport]:
        if dataset.validation:
            raise ValueError(f"{type(self).__name__} validates nothing, so it takes no X_val.")
        solver = parameters.build_solver(
            self.solver_type, self.solver_params, dataset.row_count, self.activation_type
        )
        beta = 1.0 if has_explicit_step_size(solver) else self._sigmoid_beta
        margin = parameters.build_margin(
            self.activation_type, self.activation_params, beta, self.distance_type != "euclidean"
        )
        checkpoint, targets = Checkpoint(self, self.checkpoint), build_class_targets(dataset)
        assert targets.class_counts is not None
        if (unweighted := targets.classes[targets.class_counts.weights == 0]).size:
            raise ValueError(
                f"The weights are zero in all rows of class {unweighted}, so its prototypes are "
                "undetermined. Leave those rows out."
            )
        schema = inputs["schema_"]
        if not schema.is_identity:  # the kernels take blocks of model inputs
            if any(column.fold_count for column in schema.categorical_columns):
                with open_sampled_engine(dataset, targets, SAMPLE_ROWS, 0) as (engine, _):
                    dataset, schema = engine.rows, fit_target_statistics(schema, engine, targets)
            dataset = dataset.attach_encoder(schema.compute_training_inputs, 8 * schema.input_count)
        labels, column_count = (
            parameters.build_prototype_labels(self.prototype_n_per_class, len(targets.classes)),
            schema.input_count,
        )
        init = parameters.validate_init(
            "prototype_init",
            self.prototype_init,
            ["class-conditional-mean"],
            (len(labels), column_count),
        )
        relevance = self._build_relevance_config(labels, column_count)
        config = LVQConfig(
            labels,
            None if isinstance(init, str) else init,
            relevance,
            margin,
            solver,
            np.dtype(self.dtype).name,
        )
        config.check_memory(dataset)
        with (
            open_training_data(dataset, targets, SAMPLE_ROWS, checkpoint, schema=schema) as data,
            show_progress(type(self).__name__, self.verbose) as callback,
        ):
            model = fit_lvq_model(data, config, callback)
        attributes = {
            "classes_": targets.classes,
            "schema_": schema.estimate_means(data.sample.rows),
        }
        return self._build_attributes(model) | attributes, model.report

    def _build_relevance_config(self, labels: IntArray, column_count: int) -> RelevanceConfig:
        return RelevanceConfig(np.zeros_like(labels), (0, 0, column_count))

    def _build_attributes(self, model: FittedLVQModel) -> Attributes:
        return {
            "_model": model.structure,
            "prototypes_": model.prototypes,
            "prototypes_labels_": model.structure.labels,
            "n_iter_": len(model.report.history) - 1,
        }

    def _build_predictor(self, postprocess: Postprocessor) -> tuple[Callable[[Matrix], Any], int]:
        omegas = np.reshape(getattr(self, "omega_", []), self._model.omega_shape)
        spec = self._model.to_spec(self.prototypes_[None], omegas[None])
        return LVQPredictor(self.schema_, self._model, spec, postprocess), len(self.classes_)

    def _build_raw_predictor(self) -> RawPredictor:
        predict, count = self._build_predictor(_compute_logits)
        return RawPredictor(predict, count if count > 2 else 1, LogisticLoss(has_labels=True))


def _compute_margins(raw: FloatArray) -> FloatArray:
    second, best = np.partition(raw, -2, axis=1)[:, -2:].T[..., None]
    return raw - np.where(raw == best, second, best)


def _compute_scores(raw: FloatArray) -> FloatArray:
    return raw[:, 1] - raw[:, 0] if raw.shape[1] == 2 else _compute_margins(raw)


def _compute_logits(raw: FloatArray) -> FloatArray:
    """Return the raw predictions of a logistic model whose probabilities are the confidences."""
    logits = SOFTMAX_SCALE * _compute_margins(raw)
    return np.diff(logits) if raw.shape[1] == 2 else logits


def _compute_confidences(raw: FloatArray) -> FloatArray:
    return compute_probabilities(_compute_logits(raw))

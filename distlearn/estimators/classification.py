"""The predictions of all classifiers, and the classes and probabilities of linear ones."""

import functools
from typing import Any, ClassVar, Self

import numpy as np
from scipy import special
from sklearn.base import ClassifierMixin
from sklearn.utils.metaestimators import available_if

from distlearn.data.dataset import BlockedDataset
from distlearn.data.labels import normalize_labels
from distlearn.engine.targets import Targets, check_class_weight, squeeze_single_output
from distlearn.engine.training_data import TrainingData
from distlearn.estimators.base import Attributes, SupervisedEstimator
from distlearn.estimators.linear import LinearEstimator
from distlearn.estimators.partial_fit import fit_batch
from distlearn.inspection.responses import (
    compute_log_probabilities,
    compute_probabilities,
    select_class_indices,
    select_indicators,
)
from distlearn.linear.config import LinearConfig
from distlearn.linear.model import FittedLinearModel
from distlearn.losses import CLASSIFICATION_LOSSES, Loss
from distlearn.utils.types import ArrayLike, FloatArray


class Classifier(ClassifierMixin, SupervisedEstimator):
    """The raw prediction is a score per class, or one that is positive for the second of two."""

    classes_: Any

    @property
    def _is_multilabel(self) -> bool:
        return False

    def predict(self, X: ArrayLike) -> ArrayLike:
        """Predict the class with the highest score.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows, in memory or lazy.

        Returns
        -------
        labels : array of shape (n_samples,) or (n_samples, n_labels)
            Values of `classes_`, lazy if X is. A multilabel model predicts an indicator matrix.
        """
        self._check_fitted()
        if self._is_multilabel:
            return self._predict_rows(X, select_indicators)
        return self._predict_rows(X, functools.partial(_select_labels, self.classes_))

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None) -> float:
        """Compute the accuracy in one streaming pass.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows, in memory or lazy.
        y : array-like of shape (n_samples,) or (n_samples, n_labels)
            The true labels, or their indicator matrix for a multilabel model.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights of the rows. None weights all rows equally.

        Returns
        -------
        score : float
            The weighted fraction of rows whose predicted labels are all correct.
        """
        return self._compute_metrics(X, y, sample_weight, ["accuracy"])["accuracy"]


def _has_probabilities(classifier: LinearClassifier) -> bool:
    if not classifier.LOSSES.get(str(classifier.loss), Loss).has_probabilities:
        raise AttributeError(f'Probabilities need loss="logistic", not {classifier.loss!r}.')
    return True


class LinearClassifier(Classifier, LinearEstimator):
    """Two classes share one output. More, and the columns of an indicator matrix, get one each."""

    LOSSES: ClassVar = CLASSIFICATION_LOSSES

    @property
    def _is_multilabel(self) -> bool:
        self._check_fitted()
        return self._model.loss.is_multilabel

    def partial_fit(
        self, X: ArrayLike, y: ArrayLike, classes: ArrayLike = None, sample_weight: ArrayLike = None
    ) -> Self:
        """Add a batch of rows to the previous ones. The batches may be sorted.

        The model keeps a bounded sample of all batches in `reservoir_`, from which it learns the
        schema, the features and alpha again when the data has grown or changed.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The batch, in memory or lazy.
        y : array-like of shape (n_samples,) or (n_samples, n_labels)
            The labels, or a multilabel indicator matrix.
        classes : array-like of shape (n_classes,), default=None
            All classes. The first call needs them unless its y has them all.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights of the rows. None gives each row a weight of 1.

        Returns
        -------
        self : object
            The updated estimator.
        """
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            raise ValueError('class_weight="balanced" needs all rows. Give partial_fit a dict.')
        return fit_batch(self, X, y, sample_weight, classes=classes)

    def decision_function(self, X: ArrayLike) -> ArrayLike:
        """Compute the raw predictions.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows, in memory or lazy.

        Returns
        -------
        scores : array of shape (n_samples, n_classes), or (n_samples,) for two classes
            Lazy if X is. For two classes, a positive score predicts `classes_[1]`.
        """
        return self._predict_rows(X, squeeze_single_output)

    @available_if(_has_probabilities)
    def predict_proba(self, X: ArrayLike) -> ArrayLike:
        """Predict the probability of each class. It needs the logistic loss.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows, in memory or lazy.

        Returns
        -------
        probabilities : array of shape (n_samples, n_classes)
            In the order of `classes_`, lazy if X is. Rows sum to 1, unless the model is multilabel.
        """
        return self._predict_rows(
            X, special.expit if self._is_multilabel else compute_probabilities
        )

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: ArrayLike) -> ArrayLike:
        """Predict the logarithm of each class's probability. It needs the logistic loss.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows, in memory or lazy.

        Returns
        -------
        log_probabilities : array of shape (n_samples, n_classes)
            In the order of `classes_`, lazy if X is.
        """
        return self._predict_rows(
            X, special.log_expit if self._is_multilabel else compute_log_probabilities
        )

    def _validate_parameters(self) -> None:
        super()._validate_parameters()
        check_class_weight(self.class_weight)

    def _build_targets(
        self,
        dataset: BlockedDataset,
        config: LinearConfig,
        previous: FittedLinearModel | None,
        classes: ArrayLike,
    ) -> Targets:
        if previous and previous.loss.is_multilabel != config.loss.is_multilabel:
            form = "an indicator matrix" if previous.loss.is_multilabel else "one label per row"
            raise ValueError(f"The model was fitted on {form}, but y has shape {dataset.y.shape}.")
        if previous and classes is not None:
            declared = np.unique(normalize_labels(np.asarray(classes)))
            if not np.array_equal(declared, self.classes_):
                raise ValueError(f"classes is {declared}, but the model has {self.classes_}.")
        return config.build_targets(dataset, self.classes_ if previous else classes)

    def _build_attributes(
        self, model: FittedLinearModel, data: TrainingData, *arguments: Any
    ) -> Attributes:
        is_multilabel, targets = model.loss.is_multilabel, data.targets
        classes = np.arange(targets.output_count) if is_multilabel else targets.classes
        return super()._build_attributes(model, data, *arguments) | {"classes_": classes}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


def _select_labels(classes: Any, raw: FloatArray) -> Any:
    return classes[select_class_indices(raw)]

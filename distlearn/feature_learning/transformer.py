"""The AdaptiveFourier transformer."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.utils import check_random_state

from distlearn.backends.specs import PANEL_WIDTH
from distlearn.data.dataset import BlockedDataset
from distlearn.engine.checkpoint import Checkpoint
from distlearn.engine.targets import infer_targets
from distlearn.engine.training_data import MAX_SMALL_SAMPLE_ROWS, TrainingData, open_training_data
from distlearn.feature_learning.embedding_operator import EmbeddingOperator
from distlearn.feature_learning.groups import attach_inferred_groups
from distlearn.feature_learning.inputs import estimate_input_count
from distlearn.feature_learning.warp import Warp
from distlearn.feature_learning.waves import Waves
from distlearn.features.base import FeatureMap, LinearHead, Supervision
from distlearn.features.operator import FeatureOperator
from distlearn.features.wrappers import (
    AugmentedOperator,
    ConcatenatedOperator,
    PredictionOperator,
    PreprocessedOperator,
    prepend_schema,
    select_tile_row_count,
)
from distlearn.linalg.statistics import compute_column_moments
from distlearn.schema.inference import fit_with_schema, resolve_categorical_features
from distlearn.schema.schema import Schema
from distlearn.schema.target_statistics import complete_schema
from distlearn.utils.parameters import check_count, check_number, store_parameters
from distlearn.utils.types import ArrayLike, FloatArray, Seed
lazy from distlearn.feature_learning.blending import LearnedFeatures, learn_blended_features
lazy from distlearn.feature_learning.embedding import Effort
lazy from distlearn.feature_learning.gaussian_process import is_wide, sample_prior_features
lazy from distlearn.feature_learning.task import LearningTask

PRIOR_FEATURES = 1536
MULTIOUTPUT_PRIOR_FEATURES = 1024  # the solvers factor a matrix for each output
CONSTANT_AMPLITUDE = 10.0
MAX_OFFSET = 1e7  # in deviations of y; float32 resolves no more
VALIDATED_PARAMETER_COUNT = 5  # the stopping step, the use of crosses and the blending weights


class AdaptiveFourier(FeatureMap):
    """Fourier features of an embedding that is learned from all rows, with nothing to tune.

    A network of lookup tables and ReLU layers computes the embedding, from the columns and from
    cross-fitted statistics of their combinations. Up to 20,000 rows, the predictions of a
    Gaussian process join its features, and up to 800 rows its own features replace them. The last
    features, one per output, are the validated blend of the others.

    Parameters
    ----------
    n_components : int or "auto", default="auto"
        The number of features. "auto" is 63 or 127 from the network and up to two for each
        output, or up to 1,536 from the Gaussian process alone.
    hidden_layer_sizes : sequence of int or "auto", default="auto"
        The units of each ReLU layer. "auto" is (64,), or (128, 128) if a trial network's loss is
        still falling when it ends. A sequence trains a network on any number of rows.
    max_epochs : float or "auto", default="auto"
        The network's passes over the rows. It stops sooner if the validation loss keeps rising.
        "auto" falls from 30 to 1 as the rows grow. A number trains a network on any number of rows.
    random_state : int, RandomState instance or None, default=None
        Seeds the row sample, the initial parameters and the order of the batches.
    categorical_features : list of str, int or bool, or "from_dtype", default="from_dtype"
        The names, indices or mask of columns that are categories, beside those of text or of a
        categorical type.

    Attributes
    ----------
    schema_ : Schema
        The kind and the categories of each column, and how it becomes model inputs.
    embedding_ : operator or None
        The network: its input `encoder`, its `widths` and its `parameters`.
    history_ : list of dict
        One entry per waypoint of the network's training: the epochs `n_passes`, the validation
        losses of the iterate (`nfun`), of the waypoints' mean (`tfun`) and of the best point so far
        (`fun`), the `step_size`, and whether the last stretch was `rejected`.
    warp_ : named tuple or None
        The `columns` and `tables` that give the Gaussian process's inputs u.
    waves_ : named tuple or None
        The `frequencies` W, `phases` c and `amplitudes` a of its features a·cos(uW + c).
    ridge_coef_ : ndarray of shape (n_outputs, n_process_features) or None
        Beside a network, the coefficients that reduce those features to one for each output.
    blends_ : ndarray of shape (n_other_features, n_outputs or 0)
        The coefficients of the blended features.
    n_features_out_ : int
        The number of features.

    Examples
    --------
    >>> import numpy as np
    >>> from distlearn import AdaptiveFourier
    >>> X = np.random.default_rng(0).normal(size=(50, 3))
    >>> AdaptiveFourier(16, random_state=0).fit_transform(X, np.sin(X[:, 0])).shape
    (50, 16)
    """

    warp_: Warp | None
    waves_: Waves | None
    embedding_: EmbeddingOperator | None
    ridge_coef_: FloatArray | None
    blends_: FloatArray

    sample_size = 131072
    min_sample_size = 10

    def __init__(
        self,
        n_components: int | str = "auto",
        *,
        hidden_layer_sizes: Any = "auto",
        max_epochs: float | str = "auto",
        random_state: Seed = None,
        categorical_features: Any = "from_dtype",
    ) -> None:
        store_parameters(self, locals())

    def validate_parameters(self) -> None:
        if not _is_auto(self.n_components):
            check_count('n_components, unless it is "auto",', self.n_components)
        check_number("max_epochs", self.max_epochs, strict=True, alternatives=["auto"])
        if not _is_auto(sizes := self.hidden_layer_sizes):
            if np.array(sizes, object).ndim != 1 or not len(sizes):
                raise ValueError(
                    f'hidden_layer_sizes must be "auto" or a tuple like (64, 64); got {sizes!r}.'
                )
            for size in sizes:
                check_count("Each of hidden_layer_sizes", size, minimum=2)

    @staticmethod
    def count_stored_values(shape: tuple[int, int], feature_count: int) -> int:
        return feature_count * max(estimate_input_count(shape[1]), 128)

    def fit(self, X: ArrayLike, y: ArrayLike = None) -> Self:
        """Learn the features for the squared loss, or for the logistic loss if y holds classes.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows, in memory or lazy.
        y : array-like of shape (n_samples,) or (n_samples, n_targets), default=None
            Required. Strings, booleans and up to 64 distinct integers are class labels, and other
            values are regression targets.

        Returns
        -------
        self : object
            The fitted map.
        """
        self._fit_alone(X, y)
        return self

    def fit_transform(self, X: ArrayLike, y: ArrayLike = None) -> ArrayLike:
        """Fit, and compute features in which no row's cell statistics include its own target.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows, in memory or lazy.
        y : array-like of shape (n_samples,) or (n_samples, n_targets), default=None
            Required, as in `fit`.

        Returns
        -------
        features : array of shape (n_samples, n_features_out_)
            Lazy if X is. Train the next model on these, as with scikit-learn's `TargetEncoder`.
        """
        embedding = self._fit_alone(X, y)
        return self._transform_rows(X, lambda dtype: self._combine_operators(embedding, dtype))

    def _fit_alone(self, X: ArrayLike, y: ArrayLike) -> EmbeddingOperator | None:
        if y is None:
            raise ValueError("AdaptiveFourier requires y to be passed, but the target y is None.")

        def fit_encoded(dataset: BlockedDataset, schema: Schema) -> EmbeddingOperator | None:
            targets, loss = infer_targets(dataset)
            checkpoint = Checkpoint(self, None)
            with open_training_data(
                dataset, targets, self.sample_size, checkpoint, schema=schema
            ) as data:
                return self._learn_features(
                    attach_inferred_groups(complete_schema(data)), LinearHead(loss)
                )

        dataset = self._validate_dataset(X, y)
        indices = resolve_categorical_features(self.categorical_features, vars(self))
        return fit_with_schema(fit_encoded, dataset, indices, is_supervised=False)

    def fit_operator(self, data: TrainingData, head: LinearHead) -> FeatureOperator:
        return self._combine_operators(self._learn_features(data, head), head.dtype)

    def _learn_features(self, data: TrainingData, head: LinearHead) -> EmbeddingOperator | None:
        """Set the fitted attributes, and return the embedding for the training rows."""
        rng = check_random_state(self.random_state)
        count, sizes, epochs = (
            None if _is_auto(value) else value
            for value in (self.n_components, self.hidden_layer_sizes, self.max_epochs)
        )
        effort = Effort(None if sizes is None else tuple(map(int, sizes)), None, epochs)
        # The selection of a wide table's columns needs validation rows, as a network does.
        min_row_count = self.min_sample_size if is_wide(data.schema) else MAX_SMALL_SAMPLE_ROWS
        has_network = any(effort) or data.sample.rows.row_count > min_row_count
        task = LearningTask.from_data(data, head, int(rng.randint(2**31)), holds_out=has_network)
        max_count = PRIOR_FEATURES if task.output_count <= 4 else MULTIOUTPUT_PRIOR_FEATURES
        prior_count = min(max_count, PANEL_WIDTH * (2 + task.sample.row_count // 16))
        if has_network:
            count = count and count - (not head.fit_intercept)
            features = learn_blended_features(task, effort, count, prior_count)
        else:
            warp, waves, *_ = sample_prior_features(task, count or prior_count, rng)
            features = LearnedFeatures(
                warp, waves, None, None, np.empty((len(waves.phases), 0)), []
            )
        if not head.fit_intercept:
            features = _add_constant_feature(features, data, head)
        self.schema_, embedding = data.schema, features.embedding
        self.warp_, self.waves_, self.ridge_coef_, _, self.blends_, self.history_ = features
        self.embedding_ = embedding and embedding.merge_folds()
        self.n_features_out_ = sum(self.blends_.shape)
        return embedding

    def get_supervision(self) -> Supervision:
        if self.blends_.size or not self.waves_:
            return Supervision(VALIDATED_PARAMETER_COUNT, used_validation_rows=True)
        # The prior fits about one parameter per input: its relevance.
        return Supervision(len(self.waves_.frequencies), used_validation_rows=False)

    def build_operator(self, dtype: str) -> FeatureOperator:
        return self._combine_operators(self.embedding_, dtype)

    def _combine_operators(
        self, embedding: EmbeddingOperator | None, dtype: str
    ) -> FeatureOperator:
        parts: list[FeatureOperator] = [replace(embedding, dtype=dtype)] if embedding else []
        if self.warp_ and self.waves_:
            columns, tables = self.warp_
            tile_row_count = select_tile_row_count(16 * len(columns.mean))
            fourier = self.waves_.build_operator(tables, dtype)
            fourier = PreprocessedOperator(fourier, columns, tile_row_count)
            if self.ridge_coef_ is not None:
                fourier = PredictionOperator(fourier, self.ridge_coef_)
            parts.insert(0, prepend_schema(fourier, self.schema_))
        features = ConcatenatedOperator(tuple(parts)) if len(parts) > 1 else parts[0]
        return AugmentedOperator(features, self.blends_.T) if self.blends_.size else features

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def _add_constant_feature(
    features: LearnedFeatures, data: TrainingData, head: LinearHead
) -> LearnedFeatures:
    """Give the intercept's role to a constant so large that its penalty is negligible."""
    amplitude, rows = CONSTANT_AMPLITUDE, data.sample.rows
    if not head.loss.has_labels:
        mean, deviation = compute_column_moments(rows.y, rows.sample_weight)
        amplitude *= 1 + min(np.abs(mean / deviation).max(), MAX_OFFSET)
    if embedding := features.embedding:  # its last unit is constant
        embedding = replace(embedding, amplitudes=np.r_[embedding.amplitudes, amplitude])
        return features._replace(
            embedding=embedding, blends=np.pad(features.blends, [(0, 1), (0, 0)])
        )
    assert features.waves
    frequencies, phases, amplitudes = features.waves
    index = amplitudes.argmin()  # the least useful feature is replaced
    frequencies[:, index], phases[index], amplitudes[index] = 0, 0, amplitude
    return features

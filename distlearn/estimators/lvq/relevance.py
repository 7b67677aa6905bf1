"""What the models with a learned metric add: their matrices, and the projection on their axes."""

import functools
from abc import abstractmethod
from typing import Any

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from distlearn.estimators.base import Attributes
from distlearn.estimators.lvq.base import PrototypeClassifier
from distlearn.estimators.lvq.parameters import validate_init
from distlearn.lvq.fit import FittedLVQModel, RelevanceConfig
from distlearn.lvq.model import check_dense
from distlearn.schema.schema import Schema
from distlearn.utils.parameters import check_count, check_flag
from distlearn.utils.threads import limit_blas_threads
from distlearn.utils.types import ArrayLike, FloatArray, IntArray, Matrix

MAX_LAMBDA_ENTRIES = 2**26


class RelevanceClassifier(ClassNamePrefixFeaturesOutMixin, TransformerMixin, PrototypeClassifier):
    _sigmoid_beta = 7.0

    def fit_transform(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None, **transform_params: Any
    ) -> ArrayLike:
        """Fit, and then transform X.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training rows, in memory or lazy.
        y : array-like of shape (n_samples,)
            The class labels.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights of the rows. None weights all rows equally.
        **transform_params : dict
            Further arguments of `transform`.

        Returns
        -------
        coordinates : array of shape (n_samples, n_features)
            The result of `transform`.
        """
        return self.fit(X, y, sample_weight).transform(X, **transform_params)

    @property
    def omega_hat_(self) -> FloatArray:
        """sklvq's name for `eigenvectors_`."""
        return self.eigenvectors_

    @property
    def _n_features_out(self) -> int:
        return self.eigenvalues_.shape[-1]

    @abstractmethod
    def _assign_matrices(self, labels: IntArray) -> IntArray:
        """Return the index of each prototype's matrix."""

    def _build_relevance_config(self, labels: IntArray, column_count: int) -> RelevanceConfig:
        check_flag("relevance_normalization", self.relevance_normalization)
        matrix_indices, rank = self._assign_matrices(labels), self.relevance_n_components
        matrix_count = int(matrix_indices[-1]) + 1
        if matrix_count * column_count**2 > MAX_LAMBDA_ENTRIES:
            raise ValueError(
                f"lambda_ would hold {matrix_count} × {column_count} × {column_count} numbers, and "
                f"the limit is {MAX_LAMBDA_ENTRIES}. Reduce the columns of X first, or use GLVQ."
            )
        rank = column_count if isinstance(rank, str) and rank == "all" else rank
        check_count('relevance_n_components, unless it is "all",', rank)
        if rank > column_count:
            raise ValueError(
                f"relevance_n_components is {rank}, but X has {column_count} feature(s)."
            )
        shape = matrix_count, int(rank), column_count
        init = validate_init(
            "relevance_init", self.relevance_init, ["auto", "identity", "random"], shape[1:], shape
        )
        if not isinstance(init, str) and not init.any(axis=(-2, -1)).all():
            raise ValueError("relevance_init has a matrix of zeros, which measures no distance.")
        return RelevanceConfig(matrix_indices, shape, bool(self.relevance_normalization), init)

    def _build_attributes(self, model: FittedLVQModel) -> Attributes:
        with limit_blas_threads():
            lambdas = model.omegas.mT @ model.omegas
            values, vectors = _compute_eigenpairs(model.omegas, lambdas)
        matrices = {
            "omega_": model.omegas,
            "lambda_": lambdas,
            "eigenvalues_": values,
            "eigenvectors_": vectors,
        }
        return super()._build_attributes(model) | matrices

    def _project_rows(self, X: ArrayLike, scale: bool, matrix_index: Any) -> ArrayLike:
        """Return X on the axes of the matrices at `matrix_index`, as (row, axis[, matrix])."""
        check_is_fitted(self)
        check_flag("scale", scale)
        axes = self.eigenvectors_[matrix_index]
        if scale:
            axes = axes * np.sqrt(self.eigenvalues_[matrix_index])[..., None]
        compute = functools.partial(_compute_coordinates, self.schema_, axes.T)
        return self._map_rows(compute, X, axes.T.shape[1:], float)


def _compute_eigenpairs(omegas: FloatArray, lambdas: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the eigenvalues of ΩᵀΩ in descending order, and its eigenvectors as rows."""
    rank, column_count = omegas.shape[-2:]
    if rank > column_count / 2:
        values, vectors = np.linalg.eigh(lambdas)
        return np.maximum(values[..., ::-1], 0), vectors.mT[..., ::-1, :].copy()
    # At low rank, eigh would take most of the fit's time.
    _, singular_values, vectors = np.linalg.svd(omegas)
    padded = np.zeros(vectors.shape[:-1])
    padded[..., :rank] = singular_values**2
    return padded, vectors


def _compute_coordinates(schema: Schema, axes: FloatArray, X: Matrix) -> FloatArray:
    check_dense(X)
    return np.tensordot(schema.expand_inputs(X), axes, 1)

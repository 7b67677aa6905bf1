"""Nyström features of the RBF kernel."""

import math
from typing import Any

import numpy as np
from scipy import linalg

from distlearn.backends.specs import RBFSpec
from distlearn.data.block import Block, to_dense
from distlearn.features.base import UnsupervisedMap, select_gamma
from distlearn.features.fused import FusedOperator
from distlearn.features.operator import FeatureOperator
from distlearn.features.wrappers import LinearMapOperator
from distlearn.linalg.statistics import compute_column_moments
from distlearn.utils.parameters import check_flag, check_number, store_parameters
from distlearn.utils.types import FloatArray, Seed

# Added to the centers' kernel matrix. It bounds how much the normalization amplifies rounding.
JITTER = 1e-5


class Nystroem(UnsupervisedMap):
    """The RBF kernel between a standardized row and centers drawn from across the data.

    The features are normalized so that their inner products approximate exp(−γ‖u − v‖²).

    Parameters
    ----------
    n_components : int, default=1024
        The number of centers. Data with fewer rows gets one per row.
    gamma : float or "auto", default="auto"
        γ. "auto" is 2 over the median squared distance between rows.
    standardize : bool, default=True
        Whether columns are divided by their standard deviations.
    random_state : int, RandomState or None, default=None
        Seeds the choice of the centers.
    categorical_features : list of str, int or bool, or "from_dtype", default="from_dtype"
        The names, indices or mask of columns that are categories, beside those of text or of a
        categorical type.

    Attributes
    ----------
    schema_ : Schema
        The kind and the categories of each column, and how it becomes model inputs.
    components_ : ndarray of shape (n_components, n_features)
        The centers, in the units of X.
    normalization_ : ndarray of shape (n_components, n_components)
        The features are the kernel values @ normalization_.T.
    scale_ : ndarray of shape (n_features,)
        The divisors of the columns.
    gamma_ : float
        The γ in use.

    Examples
    --------
    >>> import numpy as np
    >>> from distlearn import Nystroem
    >>> Nystroem(8, random_state=0).fit_transform(np.eye(20)).shape
    (20, 8)
    """

    def __init__(
        self,
        n_components: int = 1024,
        *,
        gamma: float | str = "auto",
        standardize: bool = True,
        random_state: Seed = None,
        categorical_features: Any = "from_dtype",
    ) -> None:
        store_parameters(self, locals())

    @property
    def sample_size(self) -> int:  # type: ignore[override]
        return max(UnsupervisedMap.sample_size, self.n_components)

    @staticmethod
    def count_stored_values(shape: tuple[int, int], feature_count: int) -> int:
        center_count = min(feature_count, shape[0])
        return center_count * (center_count + shape[1])

    def validate_parameters(self) -> None:
        super().validate_parameters()
        check_number("gamma", self.gamma, strict=True, alternatives=["auto"])
        check_flag("standardize", self.standardize)

    def _fit_features(self, rows: Block, rng: np.random.RandomState) -> None:
        X = rows.X
        _, deviation = compute_column_moments(X, rows.sample_weight)
        self.scale_ = deviation if self.standardize else np.ones_like(deviation)
        centers = X[rng.permutation(X.shape[0])[: self.n_components]]
        self.components_ = np.asarray(to_dense(centers), float)
        self.n_features_out_ = len(self.components_)
        self.gamma_ = select_gamma(self.gamma, X, self.scale_, 2, rng)
        kernel = self._build_kernel_operator("float64").compute_features(self.components_)
        identity = np.eye(len(kernel))
        factor = linalg.cholesky(kernel + JITTER * identity, lower=True)
        self.normalization_ = linalg.solve_triangular(factor, identity, lower=True)

    def _build_kernel_operator(self, dtype: str) -> FeatureOperator:
        return build_rbf_operator(self.components_, math.sqrt(self.gamma_) / self.scale_, dtype)

    def _build_input_operator(self, dtype: str) -> FeatureOperator:
        return LinearMapOperator(self._build_kernel_operator(dtype), self.normalization_)


def build_rbf_operator(centers: FloatArray, scale: FloatArray, dtype: str) -> FeatureOperator:
    """Return the operator of exp(−‖(x − center)·scale‖²) for each of the `centers`."""
    return FusedOperator(RBFSpec(centers, np.median(centers, axis=0), scale), dtype)

"""Random Fourier features of a fixed kernel, with dense or with structured frequencies."""

import math
from abc import abstractmethod
from typing import Any

import numpy as np

from distlearn.backends.specs import FourierSpec, HadamardSpec, compute_hadamard_size, pair_features
from distlearn.data.block import Block
from distlearn.features.base import UnsupervisedMap, select_gamma
from distlearn.features.fused import FusedOperator
from distlearn.features.operator import FeatureOperator
from distlearn.linalg.statistics import compute_column_moments
from distlearn.utils.parameters import check_choice, check_flag, check_number, store_parameters
from distlearn.utils.types import FloatArray, Seed

# Pairs halve the number of frequencies, which must still span the columns well.
MIN_FEATURES_PER_COLUMN_FOR_PAIRS = 4
# With fewer rounds, the frequencies are too far from Gaussian for rows that differ in few columns.
HADAMARD_ROUNDS = 3


class FourierMap(UnsupervisedMap):
    """The parameters and the scaling of a fixed kernel. Subclasses draw the frequencies."""

    kernels: tuple[str, ...]

    def __init__(
        self,
        n_components: int = 1024,
        *,
        kernel: str = "rbf",
        gamma: float | str = "auto",
        nu: float = 1.5,
        standardize: bool = True,
        random_state: Seed = None,
        categorical_features: Any = "from_dtype",
    ) -> None:
        store_parameters(self, locals())

    def validate_parameters(self) -> None:
        super().validate_parameters()
        check_choice("kernel", self.kernel, self.kernels)
        check_number("gamma", self.gamma, strict=True, alternatives=["auto"])
        check_number("nu", self.nu, strict=True)
        check_flag("standardize", self.standardize)

    def _fit_features(self, rows: Block, rng: np.random.RandomState) -> None:
        self.mean_, deviation = compute_column_moments(rows.X, rows.sample_weight)
        self.scale_ = deviation if self.standardize else np.ones_like(deviation)
        frequencies = self._draw_frequencies(rng)
        power = 1 if self.kernel == "laplacian" else 2
        self.gamma_ = select_gamma(self.gamma, rows.X, self.scale_, power, rng)
        frequencies *= (power * self.gamma_) ** (1 / power)
        self.n_features_out_ = self.n_components

    @abstractmethod
    def _draw_frequencies(self, rng: np.random.RandomState) -> FloatArray:
        """Set the random attributes for length scale one, and return the one that scales."""

    def _draw_tail_factors(self, rng: np.random.RandomState) -> FloatArray | float:
        """Return factors that turn Gaussian frequencies into Student's t, the Matérn spectrum."""
        if self.kernel != "matern":
            return 1.0
        return np.sqrt(2 * self.nu / rng.chisquare(2 * self.nu, self.n_components))


class RandomFourier(FourierMap):
    """Random Fourier features √(2/D)·cos(uW + c) of the standardized row u (Rahimi and Recht).

    Their inner products approximate a kernel. From four features per column, every second run of
    64 features repeats the frequencies of the previous run, with sines for cosines. Such pairs
    approximate the kernel as well, with half the products.

    Parameters
    ----------
    n_components : int, default=1024
        D, the number of features.
    kernel : {"rbf", "laplacian", "matern"}, default="rbf"
        exp(−γ‖u − v‖²), exp(−γ‖u − v‖₁), or the Matérn kernel with length scale 1/√(2γ).
    gamma : float or "auto", default="auto"
        γ. "auto" is 2 over the median squared distance between rows; for the Laplacian kernel,
        1 over the median L1 distance.
    nu : float, default=1.5
        The smoothness of the Matérn kernel, which tends to the RBF kernel as `nu` grows.
    standardize : bool, default=True
        Whether columns are divided by their standard deviations.
    random_state : int, RandomState or None, default=None
        Seeds the sample of rows and the frequencies.
    categorical_features : list of str, int or bool, or "from_dtype", default="from_dtype"
        The names, indices or mask of columns that are categories, beside those of text or of a
        categorical type.

    Attributes
    ----------
    schema_ : Schema
        The kind and the categories of each column, and how it becomes model inputs.
    mean_, scale_ : ndarray of shape (n_features,)
        u = (x − mean_) / scale_.
    random_weights_ : ndarray of shape (n_features, n_components)
        The frequencies W.
    random_offset_ : ndarray of shape (n_components,)
        The phases c.
    gamma_ : float
        The γ in use.

    Examples
    --------
    >>> from distlearn import RandomFourier
    >>> RandomFourier(64, random_state=0).fit_transform([[0.0, 1.0], [2.0, 3.0]]).shape
    (2, 64)
    """

    kernels = ("rbf", "laplacian", "matern")

    @staticmethod
    def count_stored_values(shape: tuple[int, int], feature_count: int) -> int:
        return feature_count * shape[1]

    def _draw_frequencies(self, rng: np.random.RandomState) -> FloatArray:
        draw = rng.standard_cauchy if self.kernel == "laplacian" else rng.standard_normal
        frequencies: FloatArray = draw(
            (self.schema_.input_count, self.n_components)
        ) * self._draw_tail_factors(rng)
        phases: FloatArray = rng.uniform(0, math.tau, self.n_components)
        if self.n_components >= MIN_FEATURES_PER_COLUMN_FOR_PAIRS * self.schema_.input_count:
            frequencies, phases = pair_features(frequencies, phases)
        self.random_weights_, self.random_offset_ = frequencies, phases
        return frequencies

    def _build_input_operator(self, dtype: str) -> FeatureOperator:
        spec = FourierSpec(self.random_weights_, self.random_offset_, self.mean_, 1 / self.scale_)
        return FusedOperator(spec, dtype)


class StructuredFourier(FourierMap):
    """`RandomFourier` for wide rows, by structured orthogonal random features (Yu and others).

    W is never formed, and a feature costs O(log d) instead of O(d). The standardized row is padded
    with zeros to a power of two, P. Each block of P features takes its directions from an
    orthogonal matrix H·S₃·H·S₂·H·S₁, where H is the Hadamard matrix over √P and each S is a
    diagonal of random signs. The lengths of the frequencies determine the kernel.

    A row costs at least one whole block, however sparse it is, so `RandomFourier` is faster for
    rows with few columns or few stored values.

    Parameters
    ----------
    n_components : int, default=1024
        D, the number of features.
    kernel : {"rbf", "matern"}, default="rbf"
        As in `RandomFourier`. The Laplacian kernel is not rotation-invariant, so it is not offered.
    gamma : float or "auto", default="auto"
        The kernel's γ. "auto" is 2 over the median squared distance between rows.
    nu : float, default=1.5
        The smoothness of the Matérn kernel.
    standardize : bool, default=True
        Whether columns are divided by their standard deviations.
    random_state : int, RandomState or None, default=None
        Seeds the sample of rows and the frequencies.
    categorical_features : list of str, int or bool, or "from_dtype", default="from_dtype"
        The names, indices or mask of columns that are categories, beside those of text or of a
        categorical type.

    Attributes
    ----------
    schema_ : Schema
        The kind and the categories of each column, and how it becomes model inputs.
    mean_, scale_, random_offset_, gamma_
        As in `RandomFourier`.
    signs_ : ndarray of shape (⌈D/P⌉, 3, P)
        The diagonals of each block's S₁, S₂ and S₃.
    radii_ : ndarray of shape (n_components,)
        The lengths of the frequencies.

    Examples
    --------
    >>> import numpy as np
    >>> from distlearn import StructuredFourier
    >>> StructuredFourier(256, random_state=0).fit_transform(np.eye(100)).shape
    (100, 256)
    """

    kernels = ("rbf", "matern")

    def _draw_frequencies(self, rng: np.random.RandomState) -> FloatArray:
        size = compute_hadamard_size(self.schema_.input_count)
        shape = -(-self.n_components // size), HADAMARD_ROUNDS, size
        self.signs_ = rng.choice(np.array([-1, 1], np.int8), shape)
        self.radii_ = np.sqrt(rng.chisquare(size, self.n_components)) * self._draw_tail_factors(rng)
        self.random_offset_ = rng.uniform(0, math.tau, self.n_components)
        return self.radii_

    def _build_input_operator(self, dtype: str) -> FeatureOperator:
        spec = HadamardSpec(
            self.signs_, self.radii_, self.random_offset_, self.mean_, 1 / self.scale_
        )
        return FusedOperator(spec, dtype)

"""What all methods of a comparison solve: the same rows, features and penalty."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.kernel_approximation import RBFSampler

import distlearn as dl
from benchmarks.data import Dataset


class PairedSampler:
    """A `RandomFourier` of unscaled columns in NumPy, with one projection per cosine-sine pair."""

    def __init__(self, transformer: dl.RandomFourier) -> None:
        weights, self.n_components = transformer.random_weights_, transformer.n_components
        # Panels of cosines alternate with panels of sines that repeat their frequencies.
        repeats = np.flatnonzero((weights == weights[:, :1]).all(axis=0))
        self.panel_size = repeats[1] if len(repeats) > 1 else self.n_components
        is_cosine = np.arange(self.n_components) // self.panel_size % 2 == 0
        padding = (0, -is_cosine.sum() % self.panel_size)
        self.weights = np.pad(weights[:, is_cosine], [(0, 0), padding]).astype("f", order="C")
        self.offset = np.pad(transformer.random_offset_[is_cosine], padding).astype("f")

    def transform(self, X: Any) -> np.ndarray:
        angles = X @ self.weights
        angles += self.offset
        angles = angles.reshape(len(angles), -1, self.panel_size)
        features = np.empty((*angles.shape[:2], 2, self.panel_size), np.float32)
        np.cos(angles, out=features[:, :, 0])
        np.sin(angles, out=features[:, :, 1])
        features *= (2 / self.n_components) ** 0.5
        return features.reshape(len(features), -1)[:, : self.n_components]


@dataclass(frozen=True)
class Problem:
    dataset: Dataset
    feature_count: int = 1024
    is_paired: bool = False  # whether the features are `RandomFourier`'s instead of `RBFSampler`'s

    @property
    def alpha(self) -> float:
        """scikit-learn's default penalty, in both Ridge and LogisticRegression."""
        return 1 / self.dataset.row_count

    @property
    def gamma(self) -> float:
        return 1 / self.dataset.nonzeros_per_row

    @cached_property
    def transformer(self) -> Any:
        map_class = dl.RandomFourier if self.is_paired else RBFSampler
        transformer = map_class(n_components=self.feature_count, gamma=self.gamma, random_state=0)
        return transformer.fit(np.zeros((1, self.dataset.column_count), np.float32))

    @cached_property
    def sampler(self) -> Any:
        """The same features as `transformer`, for the baselines."""
        return PairedSampler(self.transformer) if self.is_paired else self.transformer

    def replace_dataset(self, **changes: object) -> Problem:
        return replace(self, dataset=replace(self.dataset, **changes))

    def make_warm_up_problem(self) -> Problem:
        """Return a small problem that needs the same imports and kernels, on every worker."""
        row_count = min(self.dataset.row_count, 2**19, 2**24 // self.dataset.nonzeros_per_row)
        feature_count = min(self.feature_count, 64)
        return replace(self.replace_dataset(row_count=row_count), feature_count=feature_count)

    def __str__(self) -> str:
        return f"{self.dataset}, D = {self.feature_count:,}"

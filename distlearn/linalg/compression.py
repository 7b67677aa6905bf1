"""Hessians in little space, for model files."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import linalg

from distlearn.linalg.moments import HessianMoments
from distlearn.utils.threads import limit_blas_threads
from distlearn.utils.types import FloatArray


@dataclass(frozen=True, eq=False)
class CompressedHessians(Sequence[HessianMoments]):
    """Each scatter is its leading eigenpairs, plus the diagonal of the rest.

    The first axis of each field is the Hessian. They are expanded on first use.
    """

    weight_sums: FloatArray
    means: FloatArray
    eigenvalues: FloatArray
    eigenvectors: FloatArray  # in float16, whose rounding only turns them slightly
    diagonals: FloatArray

    @classmethod
    def from_hessians(cls, hessians: Sequence[HessianMoments], max_bytes: int) -> Self:
        """The eigenvectors of each Hessian take up to `max_bytes`."""

        def compress_hessian(hessian: HessianMoments) -> tuple[Any, ...]:
            size = len(hessian.mean)
            indices = max(size - max_bytes // (2 * size), 0), size - 1
            values, vectors = linalg.eigh(hessian.scatter.astype(float), subset_by_index=indices)
            values = values.clip(0)
            diagonal = (hessian.diagonal - vectors**2 @ values).clip(0)
            return hessian.weight_sum, hessian.mean, values, vectors.astype(np.float16), diagonal

        with limit_blas_threads():
            return cls(*map(np.array, zip(*map(compress_hessian, hessians), strict=True)))

    @functools.cached_property
    def hessians(self) -> list[HessianMoments]:
        roots = self.eigenvectors * np.sqrt(self.eigenvalues)[:, None]
        with limit_blas_threads():
            scatters = [r @ r.T + np.diag(d) for r, d in zip(roots, self.diagonals, strict=True)]
        return list(map(HessianMoments, self.weight_sums, self.means, scatters, strict=True))

    def __len__(self) -> int:
        return len(self.means)

    def __getitem__(self, index: Any) -> Any:
        return self.hessians[index]

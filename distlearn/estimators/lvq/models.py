"""The three LVQ estimators."""

from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from distlearn.estimators.base import Attributes
from distlearn.estimators.lvq.base import PrototypeClassifier
from distlearn.estimators.lvq.relevance import RelevanceClassifier
from distlearn.io.files import Location
from distlearn.lvq.fit import FittedLVQModel
from distlearn.solvers.base import Solver
from distlearn.utils.parameters import check_choice, store_parameters
from distlearn.utils.types import ArrayLike, IntArray, Seed


class GLVQ(PrototypeClassifier):
    """Generalized learning vector quantization: a row gets the class of its nearest prototype.

    It minimizes Σ weight·φ((d₊ − d₋)/(d₊ + d₋)), where d₊ is a row's distance to the nearest
    prototype of its class, and d₋ to the nearest of any other.

    Parameters
    ----------
    distance_type : {"squared-euclidean", "euclidean"}, default="squared-euclidean"
        The distance d.
    distance_params : None, default=None
        sklvq's parameter. Any other value is refused.
    activation_type : {"identity", "sigmoid", "soft+", "swish"}, default="sigmoid"
        φ(s) is s, σ(βs), ln(1 + exp(βs)) or s·σ(βs).
    activation_params : dict, default=None
        `beta`. It is 1 by default, but unless a `step_size` is given the sigmoid is steeper: 10 for
        GLVQ, and 7 with a learned metric.
    discriminant_type : {"relative-distance"}, default="relative-distance"
        (d₊ − d₋)/(d₊ + d₋), as in sklvq.
    discriminant_params : None, default=None
        sklvq's parameter. Any other value is refused.
    solver_type : str or solver, default="waypoint-gradient-descent"
        "waypoint-gradient-descent" (or "wgd"), "lbfgs", "averaged-sgd", or a solver object.
    solver_params : dict, default=None
        The solver's parameters. By default its steps are scaled to the data, and it stops when the
        cost plateaus. Given `max_runs`, waypoint descent makes exactly that many. A `step_size` is
        in the units of X, and may be a pair: one for the prototypes and one for Ω.
    prototype_init : str or array of shape (n_prototypes, n_features), \
            default="class-conditional-mean"
        The initial prototypes: near their class's mean, or listed class by class.
    prototype_n_per_class : int or array of shape (n_classes,), default=1
        The number of prototypes of each class.
    random_state : int, RandomState or None, default=None
        Seeds the sample, the initialization and the batches.
    force_all_finite : True, default=True
        sklvq's parameter. Any other value is refused. Infinity is an error, and NaN is imputed.
    dtype : {"float32", "float64"}, default="float32"
        The precision of distances. Rows are centered, and sums are kept, in float64.
    verbose : bool or None, default=None
        Whether to show a progress bar. With None, long fits in a terminal or notebook do.
    checkpoint : path, URL or None, default=None
        A directory where `fit` logs its rounds, so that the same call resumes after an
        interruption.
    categorical_features : list of str, int or bool, or "from_dtype", default="from_dtype"
        The names, indices or mask of columns that are categories, beside those of text or of a
        categorical type.

    Attributes
    ----------
    schema_ : Schema
        The kind and the categories of each column, and how it becomes model inputs.
    n_skipped_cells_ : int
        The number of cells without a target. Defined only if X is a cube.
    classes_ : ndarray of shape (n_classes,)
        The sorted labels.
    prototypes_ : ndarray of shape (n_prototypes, n_features)
        The prototypes, class by class.
    prototypes_labels_ : ndarray of shape (n_prototypes,)
        Their indices into `classes_`.
    history_, n_iter_, n_passes_, converged_
        The solver's rounds, their number after the start, its passes, and whether it converged.

    Examples
    --------
    >>> from distlearn import GLVQ
    >>> X, y = [[0, 0], [0, 1], [5, 0], [5, 1]], ["left", "left", "right", "right"]
    >>> GLVQ(random_state=0).fit(X, y).predict([[1, 1], [4, 0]]).tolist()
    ['left', 'right']
    """

    _distance_types = ("squared-euclidean", "euclidean")
    _sigmoid_beta = 10.0

    def __init__(
        self,
        distance_type: str = "squared-euclidean",
        distance_params: None = None,
        activation_type: str = "sigmoid",
        activation_params: dict[str, float] | None = None,
        discriminant_type: str = "relative-distance",
        discriminant_params: None = None,
        solver_type: str | Solver = "waypoint-gradient-descent",
        solver_params: dict[str, Any] | None = None,
        prototype_init: ArrayLike = "class-conditional-mean",
        prototype_n_per_class: ArrayLike = 1,
        random_state: Seed = None,
        force_all_finite: bool = True,
        dtype: Any = "float32",
        verbose: bool | int | None = None,
        checkpoint: Location | None = None,
        categorical_features: Any = "from_dtype",
    ) -> None:
        store_parameters(self, locals())


class GMLVQ(RelevanceClassifier):
    """Generalized matrix LVQ: `GLVQ` with the distance ‖Ω(x − w)‖², where Ω is learned too.

    Parameters
    ----------
    distance_type : {"adaptive-squared-euclidean"}, default="adaptive-squared-euclidean"
        The distance ‖Ω(x − w)‖².
    distance_params : None, default=None
        sklvq's parameter. Any other value is refused.
    activation_type : {"identity", "sigmoid", "soft+", "swish"}, default="sigmoid"
        φ(s) is s, σ(βs), ln(1 + exp(βs)) or s·σ(βs).
    activation_params : dict, default=None
        `beta`. It is 1 by default, but unless a `step_size` is given the sigmoid is steeper: 10 for
        GLVQ, and 7 with a learned metric.
    discriminant_type : {"relative-distance"}, default="relative-distance"
        (d₊ − d₋)/(d₊ + d₋), as in sklvq.
    discriminant_params : None, default=None
        sklvq's parameter. Any other value is refused.
    solver_type : str or solver, default="waypoint-gradient-descent"
        "waypoint-gradient-descent" (or "wgd"), "lbfgs", "averaged-sgd", or a solver object.
    solver_params : dict, default=None
        The solver's parameters. By default its steps are scaled to the data, and it stops when the
        cost plateaus. Given `max_runs`, waypoint descent makes exactly that many. A `step_size` is
        in the units of X, and may be a pair: one for the prototypes and one for Ω.
    prototype_init : str or array of shape (n_prototypes, n_features), \
            default="class-conditional-mean"
        The initial prototypes: near their class's mean, or listed class by class.
    prototype_n_per_class : int or array of shape (n_classes,), default=1
        The number of prototypes of each class.
    relevance_init : {"auto", "identity", "random"} or array, default="auto"
        The initial Ω, as an array of shape (n_components, n_features). "auto" standardizes the
        columns and emphasizes those in which the prototypes differ; with a `step_size` it is
        "identity".
    relevance_normalization : bool, default=True
        Whether Ω is constrained to Frobenius norm one.
    relevance_n_components : int or "all", default="all"
        The number of rows of Ω.
    relevance_regularization : 0, default=0
        sklvq ignores it. Any other value is refused.
    random_state : int, RandomState or None, default=None
        Seeds the sample, the initialization and the batches.
    force_all_finite : True, default=True
        sklvq's parameter. Any other value is refused. Infinity is an error, and NaN is imputed.
    dtype : {"float32", "float64"}, default="float32"
        The precision of distances. Rows are centered, and sums are kept, in float64.
    verbose : bool or None, default=None
        Whether to show a progress bar. With None, long fits in a terminal or notebook do.
    checkpoint : path, URL or None, default=None
        A directory where `fit` logs its rounds, so that the same call resumes after an
        interruption.
    categorical_features : list of str, int or bool, or "from_dtype", default="from_dtype"
        The names, indices or mask of columns that are categories, beside those of text or of a
        categorical type.

    Attributes
    ----------
    schema_ : Schema
        The kind and the categories of each column, and how it becomes model inputs.
    n_skipped_cells_ : int
        The number of cells without a target. Defined only if X is a cube.
    omega_ : ndarray of shape (n_components, n_features)
        Ω. The other attributes of `GLVQ` exist too.
    lambda_ : ndarray of shape (n_features, n_features)
        ΩᵀΩ. Its diagonal is the relevance of each column.
    eigenvalues_, eigenvectors_ : ndarrays of shapes (n_features,) and (n_features, n_features)
        Of `lambda_`, in descending order. Each row of `eigenvectors_` is a vector.

    Examples
    --------
    >>> from distlearn import GMLVQ
    >>> X, y = [[0, 0], [0, 1], [5, 0], [5, 1]], ["left", "left", "right", "right"]
    >>> GMLVQ(random_state=0).fit(X, y).predict([[1, 1], [4, 0]]).tolist()
    ['left', 'right']
    """

    _distance_types = ("adaptive-squared-euclidean",)

    def __init__(
        self,
        distance_type: str = "adaptive-squared-euclidean",
        distance_params: None = None,
        activation_type: str = "sigmoid",
        activation_params: dict[str, float] | None = None,
        discriminant_type: str = "relative-distance",
        discriminant_params: None = None,
        solver_type: str | Solver = "waypoint-gradient-descent",
        solver_params: dict[str, Any] | None = None,
        prototype_init: ArrayLike = "class-conditional-mean",
        prototype_n_per_class: ArrayLike = 1,
        relevance_init: ArrayLike = "auto",
        relevance_normalization: bool = True,
        relevance_n_components: int | str = "all",
        relevance_regularization: float = 0,
        random_state: Seed = None,
        force_all_finite: bool = True,
        dtype: Any = "float32",
        verbose: bool | int | None = None,
        checkpoint: Location | None = None,
        categorical_features: Any = "from_dtype",
    ) -> None:
        store_parameters(self, locals())

    def transform(self, X: ArrayLike, scale: bool = False) -> ArrayLike:
        """Project X on the eigenvectors, the most discriminant first.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows, in memory or lazy.
        scale : bool, default=False
            Whether squared Euclidean distances in the result equal the model's distances.

        Returns
        -------
        coordinates : array of shape (n_samples, n_features)
            Lazy if X is.
        """
        return self._project_rows(X, scale, ...)

    def _assign_matrices(self, labels: IntArray) -> IntArray:
        return np.zeros_like(labels)

    def _build_attributes(self, model: FittedLVQModel) -> Attributes:
        return super()._build_attributes(model._replace(omegas=model.omegas[0]))


class LGMLVQ(RelevanceClassifier):
    """Localized `GMLVQ`: a matrix Ω per prototype or class, which gives quadratic boundaries.

    The attributes are those of `GMLVQ`, with a first axis over the matrices.

    Parameters
    ----------
    distance_type : str, default="local-adaptive-squared-euclidean"
        The distance ‖Ω(x − w)‖², with the matrix Ω of the prototype w.
    distance_params : None, default=None
        sklvq's parameter. Any other value is refused.
    activation_type : {"identity", "sigmoid", "soft+", "swish"}, default="identity"
        φ(s) is s, σ(βs), ln(1 + exp(βs)) or s·σ(βs).
    activation_params : dict, default=None
        `beta`. It is 1 by default, but unless a `step_size` is given the sigmoid is steeper: 10 for
        GLVQ, and 7 with a learned metric.
    discriminant_type : {"relative-distance"}, default="relative-distance"
        (d₊ − d₋)/(d₊ + d₋), as in sklvq.
    discriminant_params : None, default=None
        sklvq's parameter. Any other value is refused.
    solver_type : str or solver, default="waypoint-gradient-descent"
        "waypoint-gradient-descent" (or "wgd"), "lbfgs", "averaged-sgd", or a solver object.
    solver_params : dict, default=None
        The solver's parameters. By default its steps are scaled to the data, and it stops when the
        cost plateaus. Given `max_runs`, waypoint descent makes exactly that many. A `step_size` is
        in the units of X, and may be a pair: one for the prototypes and one for Ω.
    prototype_init : str or array of shape (n_prototypes, n_features), \
            default="class-conditional-mean"
        The initial prototypes: near their class's mean, or listed class by class.
    prototype_n_per_class : int or array of shape (n_classes,), default=1
        The number of prototypes of each class.
    relevance_init : {"auto", "identity", "random"} or array, default="auto"
        The initial Ω, as an array of one matrix or of all. "auto" standardizes the
        columns and emphasizes those in which the prototypes differ; with a `step_size` it is
        "identity".
    relevance_normalization : bool, default=True
        Whether Ω is constrained to Frobenius norm one.
    relevance_n_components : int or "all", default="all"
        The number of rows of Ω.
    relevance_localization : {"prototypes", "class"}, default="prototypes"
        Whether each prototype or each class has its own matrix.
    random_state : int, RandomState or None, default=None
        Seeds the sample, the initialization and the batches.
    force_all_finite : True, default=True
        sklvq's parameter. Any other value is refused. Infinity is an error, and NaN is imputed.
    dtype : {"float32", "float64"}, default="float32"
        The precision of distances. Rows are centered, and sums are kept, in float64.
    verbose : bool or None, default=None
        Whether to show a progress bar. With None, long fits in a terminal or notebook do.
    checkpoint : path, URL or None, default=None
        A directory where `fit` logs its rounds, so that the same call resumes after an
        interruption.
    categorical_features : list of str, int or bool, or "from_dtype", default="from_dtype"
        The names, indices or mask of columns that are categories, beside those of text or of a
        categorical type.

    Examples
    --------
    >>> from distlearn import LGMLVQ
    >>> X, y = [[0, 0], [0, 1], [5, 0], [5, 1]], ["left", "left", "right", "right"]
    >>> LGMLVQ(random_state=0).fit(X, y).predict([[1, 1], [4, 0]]).tolist()
    ['left', 'right']
    """

    _distance_types = ("local-adaptive-squared-euclidean",)

    def __init__(
        self,
        distance_type: str = "local-adaptive-squared-euclidean",
        distance_params: None = None,
        activation_type: str = "identity",
        activation_params: dict[str, float] | None = None,
        discriminant_type: str = "relative-distance",
        discriminant_params: None = None,
        solver_type: str | Solver = "waypoint-gradient-descent",
        solver_params: dict[str, Any] | None = None,
        prototype_init: ArrayLike = "class-conditional-mean",
        prototype_n_per_class: ArrayLike = 1,
        relevance_init: ArrayLike = "auto",
        relevance_normalization: bool = True,
        relevance_n_components: int | str = "all",
        relevance_localization: str = "prototypes",
        random_state: Seed = None,
        force_all_finite: bool = True,
        dtype: Any = "float32",
        verbose: bool | int | None = None,
        checkpoint: Location | None = None,
        categorical_features: Any = "from_dtype",
    ) -> None:
        store_parameters(self, locals())

    def transform(
        self, X: ArrayLike, scale: bool = False, omega_hat_index: int | list[int] = 0
    ) -> ArrayLike:
        """Project X on the eigenvectors of one or more matrices, the most discriminant first.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows, in memory or lazy.
        scale : bool, default=False
            Whether squared Euclidean distances in the result equal the model's distances.
        omega_hat_index : int or list of int, default=0
            The index of the matrix.

        Returns
        -------
        coordinates : array of shape (n_samples, n_features)
            Lazy if X is. Several indices add a last axis over them.
        """
        check_is_fitted(self)
        indices, count = np.squeeze(omega_hat_index), len(self.omega_)
        if indices.dtype.kind not in "iu" or not np.isin(indices, range(-count, count)).all():
            raise ValueError(
                f"omega_hat_index must select among the {count} matrices; got {omega_hat_index!r}."
            )
        return self._project_rows(X, scale, indices)

    def _assign_matrices(self, labels: IntArray) -> IntArray:
        check_choice("relevance_localization", self.relevance_localization, ("prototypes", "class"))
        return labels if self.relevance_localization == "class" else np.arange(len(labels))

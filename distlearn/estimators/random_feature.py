"""The main estimators: a linear model on a feature map, with a choice of solver."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distlearn.estimators.base import Attributes
from distlearn.estimators.classification import LinearClassifier
from distlearn.estimators.linear import LinearEstimator
from distlearn.estimators.regression import LinearRegressor
from distlearn.io.files import Location
from distlearn.linear.batch_solver import BatchSolver
from distlearn.linear.model import FittedLinearModel, LinearSolver
from distlearn.solvers.base import Solver
from distlearn.solvers.direct import Direct
from distlearn.solvers.registry import resolve_solver
from distlearn.utils.parameters import check_number, store_parameters
from distlearn.utils.types import FloatArray, Seed


class _RandomFeatureEstimator(LinearEstimator):
    def _validate_parameters(self) -> None:
        super()._validate_parameters()
        self._build_solver()

    def _build_solver(self) -> LinearSolver:
        """Refuse a solver that cannot minimize this loss and penalty."""
        if isinstance(self.solver, str) and self.solver == "auto":
            return BatchSolver(None, self.n_iter_no_change)
        solver = resolve_solver("solver", self.solver, other_names=("auto",))
        solver.validate_parameters()
        name = type(solver).__name__
        if isinstance(solver, Direct) and not self.LOSSES[self.loss].is_quadratic:
            raise ValueError(
                f'The {name} solver needs loss="squared", not {self.loss!r}. Use solver="auto".'
            )
        if np.size(getattr(solver, "step_size", 1)) > 1:
            raise ValueError("A linear model has one group of variables, so one step_size.")
        if self.l1_ratio and self.alpha and not solver.supports_l1:
            raise ValueError(
                f"The {name} solver cannot handle an L1 penalty (l1_ratio > 0) on the {self.loss} "
                'loss. Use solver="auto" or "sgd".'
            )
        return BatchSolver(solver, self.n_iter_no_change)


class RandomFeatureRegressor(LinearRegressor, _RandomFeatureEstimator):
    """Regression on tables and arrays of any size, with nothing to tune.

    With features z and raw prediction p = w·z + b, it minimizes

        mean(loss(p, y)) + alpha·(l1_ratio·‖w‖₁ + ½(1 − l1_ratio)·‖w‖²)

    where the mean is weighted by `sample_weight`, and the losses of several targets are summed.

    Parameters
    ----------
    transformer : scikit-learn transformer, "passthrough" or None, default=None
        The feature map. It is cloned. None is `AdaptiveFourier()`, which learns from all rows;
        other maps are fitted on a sample.
    loss : {"squared", "huber", "quantile", "poisson", "gamma", "tweedie"}, default="squared"
        ½(p − y)²; the same up to `epsilon`, then linear; the pinball loss at `quantile`; or half
        the Poisson, Gamma or Tweedie deviance of exp(p), which is then the prediction.
    alpha : float or "auto", default="auto"
        The strength of the penalty, at least 0. With "auto", it is selected by validation on the
        sample, scaled to the number of rows, and stored in `alpha_`.
    l1_ratio : float, default=0.0
        The L1 fraction of the penalty: 0 is ridge and 1 is lasso.
    fit_intercept : bool, default=True
        Whether the model has an intercept b.
    solver : {"auto", "sgd", "wgd", "lbfgs", "direct"} or solver, default="auto"
        The optimizer. "auto" selects the fastest for the loss and the shape of the data. An L1
        penalty needs "auto", "sgd" or "direct", and "direct" needs the squared loss.
    epsilon : float or "auto", default="auto"
        Huber's threshold, in the units of y. "auto" is 1.345 robust standard deviations of
        each target's residuals.
    quantile : float or list of float, default=0.5
        The quantile that the quantile loss predicts, in (0, 1). An increasing list gives a column
        of predictions for each, which never cross, and needs a single target.
    power : float, default=1.5
        The Tweedie loss assumes a variance proportional to mean^`power`. It is in [1, 2], where 1
        is the Poisson loss and 2 is the Gamma loss.
    warm_start : bool, default=False
        Whether `fit` keeps the fitted feature map and continues from the current coefficients.
    early_stopping : bool, default=False
        Whether to hold out validation rows, stop when their loss stops decreasing, and keep the
        coefficients with the lowest validation loss.
    validation_fraction : float, default=0.1
        The fraction of the rows that early stopping holds out.
    n_iter_no_change : int, default=5
        The number of passes without improvement after which early stopping ends the fit.
    dtype : {"float32", "float64"}, default="float32"
        The precision of the fused kernel. Sums, coefficients and predictions are always float64.
    verbose : bool or None, default=None
        Whether to show a progress bar. With None, long fits in a terminal or notebook do.
    random_state : int, RandomState or None, default=None
        Seeds the sample, the batches, the validation rows, and a feature map that has no seed.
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
    coef_ : ndarray of shape (D,) or (n_targets, D)
        The coefficients w of the D features.
    intercept_ : float or ndarray of shape (n_targets,)
        The intercept b.
    epsilon_ : float or ndarray of shape (n_targets,)
        Huber's threshold in use, with that loss. With "auto", each target has its own.
    transformer_ : transformer or "passthrough"
        The fitted feature map.
    alpha_ : float
        The alpha in use.
    feature_importances_ : ndarray of shape (n_features,)
        Each column's fraction of the variance of the predictions.
    reservoir_ : Reservoir or None
        After `partial_fit`, a bounded sample of the training rows. Set it to None to discard them.
    history_ : list of dict
        One entry per round, with at least `nit`, `fun` and `n_passes`.
    n_iter_ : int
        The number of rounds.
    n_passes_ : float
        The solver's passes over the rows in the last call.
    converged_ : bool
        Whether the solver met its tolerance.
    validation_losses_ : ndarray or None
        The validation loss after each pass, with early stopping.

    Examples
    --------
    >>> import numpy as np
    >>> from distlearn import RandomFeatureRegressor
    >>> X = np.linspace(0, 6, 200)[:, None]
    >>> model = RandomFeatureRegressor(random_state=0).fit(X, np.sin(X[:, 0]))
    >>> model.predict([[np.pi / 2]]).round(1)
    array([1.])
    """

    def __init__(
        self,
        transformer: Any = None,
        *,
        loss: str = "squared",
        alpha: float | str = "auto",
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        solver: str | Solver = "auto",
        epsilon: float | str = "auto",
        quantile: float | Sequence[float] = 0.5,
        power: float = 1.5,
        warm_start: bool = False,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 5,
        dtype: Any = "float32",
        verbose: bool | int | None = None,
        random_state: Seed = None,
        checkpoint: Location | None = None,
        categorical_features: Any = "from_dtype",
    ) -> None:
        store_parameters(self, locals())

    def _validate_parameters(self) -> None:
        super()._validate_parameters()
        check_number("epsilon", self.epsilon, strict=True, alternatives=["auto"])
        check_number("power", self.power, low=1, high=2)
        levels = np.array(self.quantile, object, ndmin=1)
        for level in levels:
            check_number("quantile", level, high=1, strict=True)
        if not levels.size or (np.diff(levels) <= 0).any():
            raise ValueError(
                f"quantile must be a number or an increasing list; got {self.quantile!r}."
            )

    def _build_attributes(self, model: FittedLinearModel, *arguments: Any) -> Attributes:
        return super()._build_attributes(model, *arguments) | model.loss.get_fitted_attributes()

    def _reshape_parameters(self, parameters: FloatArray) -> tuple[FloatArray, Any]:
        coef, intercept = super()._reshape_parameters(parameters)
        return (coef[0], intercept[0]) if len(coef) == 1 else (coef, intercept)


class RandomFeatureClassifier(LinearClassifier, _RandomFeatureEstimator):
    """Classification on tables and arrays of any size, with nothing to tune.

    With features z and raw prediction p = w·z + b, it minimizes

        mean(loss(p, y)) + alpha·(l1_ratio·‖w‖₁ + ½(1 − l1_ratio)·‖w‖²)

    where the mean is weighted by `sample_weight` and `class_weight`.

    Parameters
    ----------
    transformer : scikit-learn transformer, "passthrough" or None, default=None
        The feature map. It is cloned. None is `AdaptiveFourier()`, which learns from all rows;
        other maps are fitted on a sample.
    loss : {"logistic", "hinge", "squared_hinge", "squared"}, default="logistic"
        With t = ±1: ln(1 + e^(−tp)), max(0, 1 − tp), max(0, 1 − tp)² or ½(p − t)². With more than
        two classes, the logistic loss is multinomial and the others are one-vs-rest.
    alpha : float or "auto", default="auto"
        The strength of the penalty, at least 0. With "auto", it is selected by validation on the
        sample, scaled to the number of rows, and stored in `alpha_`.
    l1_ratio : float, default=0.0
        The L1 fraction of the penalty: 0 is ridge and 1 is lasso.
    fit_intercept : bool, default=True
        Whether the model has an intercept b.
    solver : {"auto", "sgd", "wgd", "lbfgs", "direct"} or solver, default="auto"
        The optimizer. "auto" selects the fastest for the loss and the shape of the data. An L1
        penalty needs "auto", "sgd" or "direct", and "direct" needs the squared loss.
    class_weight : dict, "balanced" or None, default=None
        A factor on the weights of each class's rows. "balanced" gives all classes equal weight.
    warm_start : bool, default=False
        Whether `fit` keeps the fitted feature map and continues from the current coefficients.
    early_stopping : bool, default=False
        Whether to hold out validation rows, stop when their loss stops decreasing, and keep the
        coefficients with the lowest validation loss.
    validation_fraction : float, default=0.1
        The fraction of the rows that early stopping holds out.
    n_iter_no_change : int, default=5
        The number of passes without improvement after which early stopping ends the fit.
    dtype : {"float32", "float64"}, default="float32"
        The precision of the fused kernel. Sums, coefficients and predictions are always float64.
    verbose : bool or None, default=None
        Whether to show a progress bar. With None, long fits in a terminal or notebook do.
    random_state : int, RandomState or None, default=None
        Seeds the sample, the batches, the validation rows, and a feature map that has no seed.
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
        The sorted labels, or the column indices of a multilabel indicator matrix.
    coef_ : ndarray of shape (n_classes, D), or (1, D) for two classes
        The coefficients w of the D features.
    intercept_ : ndarray of shape (n_classes,), or (1,) for two classes
        The intercepts b.
    transformer_ : transformer or "passthrough"
        The fitted feature map.
    alpha_ : float
        The alpha in use.
    feature_importances_ : ndarray of shape (n_features,)
        Each column's fraction of the variance of the predictions.
    reservoir_ : Reservoir or None
        After `partial_fit`, a bounded sample of the training rows. Set it to None to discard them.
    history_ : list of dict
        One entry per round, with at least `nit`, `fun` and `n_passes`.
    n_iter_ : int
        The number of rounds.
    n_passes_ : float
        The solver's passes over the rows in the last call.
    converged_ : bool
        Whether the solver met its tolerance.
    validation_losses_ : ndarray or None
        The validation loss after each pass, with early stopping.

    Examples
    --------
    >>> import numpy as np
    >>> from distlearn import RandomFeatureClassifier
    >>> X = np.linspace(-2, 2, 200)[:, None]
    >>> y = np.where(np.abs(X[:, 0]) < 1, "inside", "outside")
    >>> RandomFeatureClassifier(random_state=0).fit(X, y).predict([[0.0], [1.8]]).tolist()
    ['inside', 'outside']
    """

    def __init__(
        self,
        transformer: Any = None,
        *,
        loss: str = "logistic",
        alpha: float | str = "auto",
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        solver: str | Solver = "auto",
        class_weight: Any = None,
        warm_start: bool = False,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 5,
        dtype: Any = "float32",
        verbose: bool | int | None = None,
        random_state: Seed = None,
        checkpoint: Location | None = None,
        categorical_features: Any = "from_dtype",
    ) -> None:
        store_parameters(self, locals())

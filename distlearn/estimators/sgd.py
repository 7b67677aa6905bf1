"""Linear models on a feature map, with the parameters of pyrfm's SGD estimators."""

from typing import Any, ClassVar

from distlearn.estimators.classification import LinearClassifier
from distlearn.estimators.regression import LinearRegressor
from distlearn.estimators.sgd_base import SGDEstimator
from distlearn.io.files import Location
from distlearn.losses import CLASSIFICATION_LOSSES, SquaredLoss
from distlearn.utils.parameters import store_parameters
from distlearn.utils.types import Seed


class SGDRegressor(LinearRegressor, SGDEstimator):
    """Least squares on a feature map by stochastic gradient descent, with pyrfm's parameters.

    With features z and prediction p = w·z + b, it minimizes

        mean(½(p − y)²) + [alpha·(l1_ratio·‖w‖₁ + ½(1 − l1_ratio)·‖w‖²) + ½·intercept_decay·b²] / C

    where the mean is weighted by `sample_weight`, and the losses of several targets are summed.

    Parameters
    ----------
    transformer : scikit-learn transformer, "passthrough" or None, default=None
        The feature map. It is cloned. None is `AdaptiveFourier()`, which learns from all rows;
        other maps are fitted on a sample.
    eta0 : float or "auto", default="auto"
        The first step size. With `batch_size=1`, "auto" is the longest stable step. Otherwise
        steps are fractions of one that is measured on the data, and "auto" is 1.
    loss : {"squared"}, default="squared"
        ½(p − y)².
    C : float, default=1.0
        The divisor of the penalty.
    alpha : float or "auto", default="auto"
        The strength of the penalty, at least 0. With "auto", it is selected by validation on the
        sample, scaled to the number of rows, and stored in `alpha_`.
    l1_ratio : float, default=0.0
        The L1 fraction of the penalty: 0 is ridge and 1 is lasso.
    intercept_decay : float or None, default=None
        The ridge on the intercept. None is no penalty, and starts the intercept at the best
        constant instead of at zero.
    normalize : bool, default=False
        Whether z is standardized, as (z − mean_) / (10⁻⁶ + √var_).
    fit_intercept : bool, default=True
        Whether the model has an intercept b.
    max_iter : int, default=1000
        The maximum number of passes over the rows.
    tol : float, "auto" or None, default="auto"
        With `batch_size=1`, stop after an epoch whose steps' L1 lengths sum to less; "auto" stops
        when the cost plateaus. Otherwise, stop within about this fraction of the minimum. None
        makes all passes.
    learning_rate : {"constant", "pegasos", "inv_scaling", "optimal"}, default="optimal"
        With λ = alpha·(1 − l1_ratio)/C, step t is eta0, 1/(λt), eta0/t^power_t or
        eta0/(1 + eta0·λ·t)^power_t.
    power_t : float, default=0.75
        The exponent of those schedules.
    average : bool or int, default=True
        Whether the average of the iterates predicts. An int is the step from which it does.
    warm_start : bool, default=False
        Whether `fit` keeps the fitted feature map and continues from the current coefficients.
    random_state : int, RandomState or None, default=None
        Seeds the sample, the batches, the validation rows, and a feature map that has no seed.
    verbose : bool or None, default=None
        Whether to show a progress bar. With None, long fits in a terminal or notebook do.
    fast_solver : bool, default=True
        Whether to use the fused kernel. If False, features come from the transformer's
        `transform`.
    shuffle : bool, default=True
        Whether the order of the rows is random.
    batch_size : "auto" or 1, default="auto"
        "auto" takes a few large steps with `AveragedSGD`, on all workers at once. 1 steps after
        every row, as pyrfm does, on one core at a time; `partial_fit` is then one epoch.
    early_stopping : bool, default=False
        Whether to hold out validation rows, stop when their loss stops decreasing, and keep the
        coefficients with the lowest validation loss.
    validation_fraction : float, default=0.1
        The fraction of the rows that early stopping holds out.
    n_iter_no_change : int, default=5
        The number of passes without improvement after which early stopping ends the fit.
    dtype : {"float32", "float64"}, default="float32"
        The precision of the fused kernel. Sums, coefficients and predictions are always float64.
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
    coef_, intercept_ : ndarrays of shapes (D,) and (1,), or (n_targets, D) and (n_targets,)
        The last iterate.
    coef_average_, intercept_average_ : ndarrays of the same shapes
        The average, which predicts once it has begun and is zero until then.
    mean_, var_ : ndarray of shape (D,) or None
        The moments of the features, with `normalize`.
    t_ : int
        One more than the number of steps: rows with `batch_size=1`, and otherwise rounds.
    eta0_ : float
        The first step size in use.
    transformer_ : transformer or "passthrough"
        The fitted feature map.
    alpha_ : float
        The alpha in use.
    feature_importances_ : ndarray of shape (n_features,)
        Each column's fraction of the variance of the predictions.
    reservoir_ : Reservoir or None
        After `partial_fit`, a bounded sample of the training rows. Set it to None to discard them.
    history_ : list of dict
        One entry per round, with at least `nit`, `fun` and `n_passes`. With `batch_size=1`, a
        round is an epoch, `fun` is the mean cost of its rows before their steps, and `violation`
        is what `tol` is compared with.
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
    >>> from distlearn import RandomFourier, SGDRegressor
    >>> X = np.linspace(0, 6, 200)[:, None]
    >>> model = SGDRegressor(RandomFourier(64), random_state=0).fit(X, np.sin(X[:, 0]))
    >>> model.predict([[np.pi / 2]]).round(1)
    array([1.])
    """

    LOSSES: ClassVar = {"squared": SquaredLoss}

    def __init__(
        self,
        transformer: Any = None,
        eta0: float | str = "auto",
        loss: str = "squared",
        C: float = 1.0,
        alpha: float | str = "auto",
        l1_ratio: float = 0.0,
        intercept_decay: float | None = None,
        normalize: bool = False,
        fit_intercept: bool = True,
        max_iter: int = 1000,
        tol: float | str | None = "auto",
        learning_rate: str = "optimal",
        power_t: float = 0.75,
        average: bool | int = True,
        warm_start: bool = False,
        random_state: Seed = None,
        verbose: bool | int | None = None,
        fast_solver: bool = True,
        shuffle: bool = True,
        *,
        batch_size: int | str = "auto",
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 5,
        dtype: Any = "float32",
        checkpoint: Location | None = None,
        categorical_features: Any = "from_dtype",
    ) -> None:
        store_parameters(self, locals())


class SGDClassifier(LinearClassifier, SGDEstimator):
    """Classification on a feature map by stochastic gradient descent, with pyrfm's parameters.

    It minimizes the weighted mean loss plus the penalty of `SGDRegressor`.

    Parameters
    ----------
    transformer : scikit-learn transformer, "passthrough" or None, default=None
        The feature map. It is cloned. None is `AdaptiveFourier()`, which learns from all rows;
        other maps are fitted on a sample.
    eta0 : float or "auto", default="auto"
        The first step size. With `batch_size=1`, "auto" is the longest stable step. Otherwise
        steps are fractions of one that is measured on the data, and "auto" is 1.
    loss : {"squared_hinge", "hinge", "logistic", "log"}, default="squared_hinge"
        With t = ±1: max(0, 1 − tp)², max(0, 1 − tp), or ln(1 + e^(−tp)) under either name. With
        more than two classes, the logistic loss is multinomial and the others are one-vs-rest.
    C : float, default=1.0
        The divisor of the penalty.
    alpha : float or "auto", default="auto"
        The strength of the penalty, at least 0. With "auto", it is selected by validation on the
        sample, scaled to the number of rows, and stored in `alpha_`.
    l1_ratio : float, default=0.0
        The L1 fraction of the penalty: 0 is ridge and 1 is lasso.
    intercept_decay : float or None, default=None
        The ridge on the intercept. None is no penalty, and starts the intercept at the best
        constant instead of at zero.
    normalize : bool, default=False
        Whether z is standardized, as (z − mean_) / (10⁻⁶ + √var_).
    fit_intercept : bool, default=True
        Whether the model has an intercept b.
    max_iter : int, default=1000
        The maximum number of passes over the rows.
    tol : float, "auto" or None, default="auto"
        With `batch_size=1`, stop after an epoch whose steps' L1 lengths sum to less; "auto" stops
        when the cost plateaus. Otherwise, stop within about this fraction of the minimum. None
        makes all passes.
    learning_rate : {"constant", "pegasos", "inv_scaling", "optimal"}, default="optimal"
        With λ = alpha·(1 − l1_ratio)/C, step t is eta0, 1/(λt), eta0/t^power_t or
        eta0/(1 + eta0·λ·t)^power_t.
    power_t : float, default=0.75
        The exponent of those schedules.
    average : bool or int, default=True
        Whether the average of the iterates predicts. An int is the step from which it does.
    warm_start : bool, default=False
        Whether `fit` keeps the fitted feature map and continues from the current coefficients.
    random_state : int, RandomState or None, default=None
        Seeds the sample, the batches, the validation rows, and a feature map that has no seed.
    verbose : bool or None, default=None
        Whether to show a progress bar. With None, long fits in a terminal or notebook do.
    fast_solver : bool, default=True
        Whether to use the fused kernel. If False, features come from the transformer's
        `transform`.
    shuffle : bool, default=True
        Whether the order of the rows is random.
    batch_size : "auto" or 1, default="auto"
        "auto" takes a few large steps with `AveragedSGD`, on all workers at once. 1 steps after
        every row, as pyrfm does, on one core at a time; `partial_fit` is then one epoch.
    class_weight : dict, "balanced" or None, default=None
        A factor on the weights of each class's rows. "balanced" gives all classes equal weight.
    early_stopping : bool, default=False
        Whether to hold out validation rows, stop when their loss stops decreasing, and keep the
        coefficients with the lowest validation loss.
    validation_fraction : float, default=0.1
        The fraction of the rows that early stopping holds out.
    n_iter_no_change : int, default=5
        The number of passes without improvement after which early stopping ends the fit.
    dtype : {"float32", "float64"}, default="float32"
        The precision of the fused kernel. Sums, coefficients and predictions are always float64.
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
    coef_, intercept_ : ndarrays of shapes (D,) and (1,), or (n_classes, D) and (n_classes,)
        The last iterate. The first shapes are for two classes.
    coef_average_, intercept_average_ : ndarrays of the same shapes
        The average, which predicts once it has begun and is zero until then.
    mean_, var_ : ndarray of shape (D,) or None
        The moments of the features, with `normalize`.
    t_ : int
        One more than the number of steps: rows with `batch_size=1`, and otherwise rounds.
    eta0_ : float
        The first step size in use.
    transformer_ : transformer or "passthrough"
        The fitted feature map.
    alpha_ : float
        The alpha in use.
    feature_importances_ : ndarray of shape (n_features,)
        Each column's fraction of the variance of the predictions.
    reservoir_ : Reservoir or None
        After `partial_fit`, a bounded sample of the training rows. Set it to None to discard them.
    history_ : list of dict
        One entry per round, with at least `nit`, `fun` and `n_passes`. With `batch_size=1`, a
        round is an epoch, `fun` is the mean cost of its rows before their steps, and `violation`
        is what `tol` is compared with.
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
    >>> from distlearn import RandomFourier, SGDClassifier
    >>> X = np.linspace(-2, 2, 200)[:, None]
    >>> model = SGDClassifier(RandomFourier(64), random_state=0).fit(X, np.abs(X[:, 0]) < 1)
    >>> model.predict([[0.0], [1.8]])
    array([ True, False])
    """

    LOSSES: ClassVar = {
        name: loss for name, loss in CLASSIFICATION_LOSSES.items() if not loss.is_quadratic
    }

    def __init__(
        self,
        transformer: Any = None,
        eta0: float | str = "auto",
        loss: str = "squared_hinge",
        C: float = 1.0,
        alpha: float | str = "auto",
        l1_ratio: float = 0.0,
        intercept_decay: float | None = None,
        normalize: bool = False,
        fit_intercept: bool = True,
        max_iter: int = 1000,
        tol: float | str | None = "auto",
        learning_rate: str = "optimal",
        power_t: float = 0.75,
        average: bool | int = True,
        warm_start: bool = False,
        random_state: Seed = None,
        verbose: bool | int | None = None,
        fast_solver: bool = True,
        shuffle: bool = True,
        *,
        batch_size: int | str = "auto",
        class_weight: Any = None,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 5,
        dtype: Any = "float32",
        checkpoint: Location | None = None,
        categorical_features: Any = "from_dtype",
    ) -> None:
        store_parameters(self, locals())

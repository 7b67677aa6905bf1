"""The search estimator."""

import functools
import itertools
import math
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from copy import deepcopy
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from sklearn.base import MetaEstimatorMixin, clone
from sklearn.exceptions import ConvergenceWarning, FitFailedWarning
from sklearn.utils import get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted
lazy from dask.tokenize import tokenize
lazy from scipy.stats import rankdata
lazy from sklearn.model_selection import ParameterGrid, ParameterSampler, check_cv

from distlearn.data.dataset import BlockedDataset
from distlearn.engine.checkpoint import Checkpoint
from distlearn.estimators.base import (
    build_offset_argument,
    publish_attributes,
    validate_dataset,
    warn_caller,
)
from distlearn.estimators.linear import LinearEstimator
from distlearn.io.files import Location
from distlearn.model_selection.cross_validation import CrossValidation
from distlearn.model_selection.folds import Fold, build_indexed_folds, build_uniform_folds
from distlearn.model_selection.scoring import resolve_scoring
from distlearn.model_selection.trials import Candidate, Trial
from distlearn.schema.inference import fit_with_schema
from distlearn.utils.grouping import group_by_key
from distlearn.utils.parameters import check_count, check_flag, check_number, store_parameters
from distlearn.utils.pickling import VersionedEstimator
from distlearn.utils.reporting import logger
from distlearn.utils.types import ArrayLike, FloatArray, Seed

DEFAULT_SAMPLE_COUNT = 10
MAX_LISTED_CLASSES = 5


def _delegates_method(name: str) -> Callable[[StreamingSearch], bool]:
    def check_method(search: StreamingSearch) -> bool:
        if not search.refit:
            raise AttributeError(f"{name} needs a search with refit=True.")
        getattr(getattr(search, "best_estimator_", search.estimator), name)
        return True

    return check_method


class StreamingSearch(MetaEstimatorMixin, VersionedEstimator):
    """Cross-validated grid or random search, out of core, in about as many reads as one fit takes.

    With a squared loss, one read gives the normal equations of every feature map in every fold,
    and those give the exact solution for every penalty. Otherwise all candidates' solvers run in
    lockstep, and each read serves a round of each.

    Parameters
    ----------
    estimator : random-feature or SGD estimator
        The estimator whose parameters are searched.
    param_grid : dict, or list of dicts
        A list of values, or a distribution with an `rvs` method such as SciPy's, for any of the
        estimator's parameters, such as `alpha`, `transformer` or `transformer__gamma`.
    n_iter : int or None, default=None
        The number of candidates to sample from `param_grid`. None takes the whole grid, or 10
        candidates if it has a distribution.
    scoring : str or None, default=None
        A metric of `evaluate_model` other than the confusion matrix, with the prefix "neg_" if it
        is an error, as in "neg_log_loss"; or "neg_loss", the estimator's own loss. None is "r2" or
        "accuracy". Scores are weighted by `sample_weight`.
    cv : int, float, scikit-learn splitter or list of (train, test) indices, default=5
        The number of folds, or the fraction of rows in a single validation set. Both are uniform
        samples from across the data, so rows may be sorted. A splitter's indices are in memory.
    refit : bool, default=True
        Whether to fit the best candidate on all rows.
    random_state : int, RandomState or None, default=None
        Seeds the folds and the sampled candidates, and the estimator if it has no seed.
    checkpoint : path, URL or None, default=None
        A directory where `fit` logs its rounds, so that the same call resumes after an
        interruption.

    Attributes
    ----------
    cv_results_ : dict of arrays, with one entry per candidate
        `params`, `param_<name>`, `split<i>_test_score`, `mean_test_score`, `std_test_score` and
        `rank_test_score`.
    best_index_, best_params_, best_score_ : int, dict and float
        Of the candidate with the highest mean score.
    best_estimator_ : estimator
        That candidate, fitted on all rows. Only with `refit`.
    scoring_ : str
        The name of the score.
    n_splits_ : int
        The number of folds.
    n_passes_ : float
        The passes over the rows, apart from driver samples and the refit.

    Examples
    --------
    >>> import numpy as np
    >>> from distlearn import RandomFeatureRegressor, RandomFourier, StreamingSearch
    >>> X = np.linspace(0, 6, 200)[:, None]
    >>> search = StreamingSearch(RandomFeatureRegressor(RandomFourier(64)), {"alpha": [1e-4, 10]})
    >>> search.fit(X, np.sin(X[:, 0])).best_params_
    {'alpha': 0.0001}
    """

    def __init__(
        self,
        estimator: Any,
        param_grid: Any,
        *,
        n_iter: int | None = None,
        scoring: str | None = None,
        cv: Any = 5,
        refit: bool = True,
        random_state: Seed = None,
        checkpoint: Location | None = None,
    ) -> None:
        store_parameters(self, locals())

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike = None,
        *,
        groups: ArrayLike = None,
        offset: ArrayLike = None,
    ) -> Self:
        """Search on the active Dask client if X is lazy and there is one, else on local threads.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows, in memory or lazy.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The class labels, a multilabel indicator matrix, or one or more regression targets.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights of the rows, in the fits and in the scores.
        groups : array-like of shape (n_samples,), default=None
            A label for each row. Uniform folds and the estimator's own splits keep each group
            whole, and a splitter such as `GroupKFold` receives them.
        offset : float or array-like of shape (n_samples,), default=None
            A known term of a regressor's raw predictions, in the fits and in the scores.

        Returns
        -------
        self : object
            The fitted search.
        """
        self._validate_parameters()
        checkpoint = Checkpoint(self, self.checkpoint)
        if not (grid := self._list_parameters(checkpoint.seed)):
            raise ValueError("param_grid has no candidates.")
        candidates = [Candidate(self.estimator, params, checkpoint.seed) for params in grid]
        scoring = resolve_scoring(self.scoring, [candidate.config.loss for candidate in candidates])
        offset_argument = build_offset_argument(self, offset)
        dataset, attributes = validate_dataset(self, X, y, sample_weight, True, groups, offset)
        for candidate in candidates:
            candidate.config.check_memory(dataset, math.prod(dataset.y.shape[1:]))
        folds, balance_folds = self._build_folds(dataset, candidates, checkpoint.seed)
        logger.info("Searching %d candidate(s) in %d fold(s).", len(grid), len(folds))
        names = attributes.get("feature_names_in_")
        validation = CrossValidation(names, folds, balance_folds, scoring, checkpoint.seed)
        trials: dict[Candidate, list[Trial]] = {}
        pass_count = 0.0
        sources = {candidate: candidate.select_schema(attributes) for candidate in candidates}
        batches = group_by_key(
            candidates, lambda each: (each.get_targets_key(dataset), tokenize(sources[each]))
        )
        for index, group in enumerate(batches):
            if index:
                checkpoint = Checkpoint(self, self._get_subdirectory(f"part-{index}"))
            run_trials = functools.partial(validation.run_trials, group, checkpoint)
            group_trials, group_pass_count = fit_with_schema(run_trials, dataset, sources[group[0]])
            trials, pass_count = trials | group_trials, pass_count + group_pass_count
        table = [trials[candidate] for candidate in candidates]
        _report_failures(table)
        _report_missing_classes(table)
        results = _build_results(grid, np.array([[trial.score for trial in row] for row in table]))
        best = int(results["rank_test_score"].argmin())
        attributes |= {
            "cv_results_": results,
            "best_index_": best,
            "best_params_": grid[best],
            "best_score_": float(results["mean_test_score"][best]),
            "scoring_": scoring,
            "n_splits_": len(folds),
            "n_passes_": round(pass_count, 9),
        }
        if self.refit:
            estimator = clone(candidates[best].estimator)
            estimator.set_params(checkpoint=self._get_subdirectory("refit"))
            estimator.fit(X, y, sample_weight, groups, **offset_argument)
            attributes["best_estimator_"] = estimator.set_params(checkpoint=None)
        publish_attributes(self, attributes)
        return self

    def _validate_parameters(self) -> None:
        if not isinstance(self.estimator, LinearEstimator):
            raise TypeError(
                "StreamingSearch needs one of distlearn's random-feature or SGD estimators; got "
                f"{self.estimator!r}. scikit-learn's GridSearchCV takes any estimator."
            )
        check_flag("refit", self.refit)
        if self.n_iter is not None:
            check_count("n_iter", self.n_iter)
        if isinstance(self.cv, Integral):
            check_count("cv", self.cv, minimum=2)
        elif isinstance(self.cv, Real | str | None):
            check_number("cv, if not a number of folds,", self.cv, high=1, strict=True)

    def _list_parameters(self, seed: int) -> list[dict[str, Any]]:
        grids = [self.param_grid] if isinstance(self.param_grid, Mapping) else self.param_grid
        sampler = ParameterSampler(grids, self.n_iter or DEFAULT_SAMPLE_COUNT, random_state=seed)
        has_distribution = any(hasattr(each, "rvs") for grid in grids for each in grid.values())
        return list(sampler if self.n_iter or has_distribution else ParameterGrid(grids))

    def _build_folds(
        self, dataset: BlockedDataset, candidates: list[Candidate], seed: int
    ) -> tuple[list[Fold], Any]:
        """Return the folds, and for uniform ones a function that balances them on a sample."""
        row_count = dataset.row_count
        if not isinstance(self.cv, Real):
            groups = None if dataset.groups is None else np.asarray(dataset.groups).ravel()
            X, y = np.empty((row_count, 0)), np.asarray(dataset.y)
            return build_indexed_folds(check_cv(self.cv).split(X, y, groups), row_count), None
        if row_count < max(float(self.cv), 2):
            raise ValueError(f"cv={self.cv} needs more rows than n_samples={row_count}.")
        sample_size = max(candidate.config.select_sample_size(dataset) for candidate in candidates)
        build = functools.partial(
            build_uniform_folds, float(self.cv), sample_size / row_count, seed
        )
        return build(), build

    def _get_subdirectory(self, name: str) -> str | None:
        """A checkpoint logs one engine, so each further engine has a directory inside it."""
        if self.checkpoint is None:
            return None
        return f"{os.fspath(self.checkpoint).rstrip('/')}/{name}"

    def _get_best_estimator(self) -> Any:
        check_is_fitted(self)
        return self.best_estimator_

    @available_if(_delegates_method("predict"))
    def predict(self, X: ArrayLike, **options: Any) -> ArrayLike:
        """Predict with the best estimator.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows, in memory or lazy.
        **options : dict
            Further arguments of the estimator's `predict`, such as `return_std`.

        Returns
        -------
        predictions : array of shape (n_samples,) or (n_samples, n_targets)
            Lazy if X is.
        """
        return self._get_best_estimator().predict(X, **options)

    @available_if(_delegates_method("predict_proba"))
    def predict_proba(self, X: ArrayLike) -> ArrayLike:
        """Predict class probabilities with the best estimator.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows, in memory or lazy.

        Returns
        -------
        probabilities : array of shape (n_samples, n_classes)
            Lazy if X is.
        """
        return self._get_best_estimator().predict_proba(X)

    @available_if(_delegates_method("predict_log_proba"))
    def predict_log_proba(self, X: ArrayLike) -> ArrayLike:
        """Predict the logarithms of class probabilities with the best estimator.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows, in memory or lazy.

        Returns
        -------
        log_probabilities : array of shape (n_samples, n_classes)
            Lazy if X is.
        """
        return self._get_best_estimator().predict_log_proba(X)

    @available_if(_delegates_method("decision_function"))
    def decision_function(self, X: ArrayLike) -> ArrayLike:
        """Compute the raw predictions of the best estimator.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows, in memory or lazy.

        Returns
        -------
        scores : array of shape (n_samples, n_classes), or (n_samples,) for two classes
            Lazy if X is.
        """
        return self._get_best_estimator().decision_function(X)

    @available_if(_delegates_method("predict_interval"))
    def predict_interval(self, X: ArrayLike, coverage: float = 0.9, **options: Any) -> ArrayLike:
        """Predict intervals with the best estimator.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows, in memory or lazy.
        coverage : float, default=0.9
            The probability that an interval contains its target.
        **options : dict
            Further arguments of the estimator's `predict_interval`.

        Returns
        -------
        intervals : array of shape (n_samples, 2) or (n_samples, n_targets, 2)
            The lower and upper bounds, lazy if X is.
        """
        return self._get_best_estimator().predict_interval(X, coverage, **options)

    @available_if(_delegates_method("predict_contributions"))
    def predict_contributions(self, X: ArrayLike) -> ArrayLike:
        """Attribute the best estimator's raw predictions to the columns of X.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows, in memory or lazy.

        Returns
        -------
        contributions : array of shape (n_samples, n_features + 1)
            With an axis of outputs in the middle, if there are several. Lazy if X is.
        """
        return self._get_best_estimator().predict_contributions(X)

    @available_if(_delegates_method("score"))
    def score(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None, offset: ArrayLike = None
    ) -> float:
        """Compute the best estimator's own score, whatever `scoring` is.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows, in memory or lazy.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The true labels or targets.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights of the rows. None weights all rows equally.
        offset : float or array-like of shape (n_samples,), default=None
            A known term of a regressor's raw predictions. None is 0.

        Returns
        -------
        score : float
            R² for a regressor, and the accuracy for a classifier.
        """
        estimator = self._get_best_estimator()
        return estimator.score(X, y, sample_weight, **build_offset_argument(self, offset))

    @property
    def classes_(self) -> Any:
        return self.best_estimator_.classes_

    @property
    def schema_(self) -> Any:
        return self.best_estimator_.schema_

    def __sklearn_tags__(self) -> Any:
        tags, inner = super().__sklearn_tags__(), deepcopy(get_tags(self.estimator))
        tags.estimator_type = inner.estimator_type
        tags.input_tags, tags.target_tags = inner.input_tags, inner.target_tags
        tags.classifier_tags, tags.regressor_tags = inner.classifier_tags, inner.regressor_tags
        return tags


def _report_failures(table: list[list[Trial]]) -> None:
    """Warn of trials that did not converge or that diverged. Raise if all candidates diverged."""
    divergences = ([trial.divergence for trial in row if trial.divergence] for row in table)
    errors = [each[0] for each in divergences if each]
    if len(errors) == len(table):
        raise errors[0]
    if count := sum(not trial.converged for row in table for trial in row):
        warn_caller(
            f"In {count} of {sum(map(len, table))} fits the solver stopped short of the minimum. "
            "Allow it more passes, or raise the smallest alpha.",
            ConvergenceWarning,
        )
    if errors:
        message = f"{len(errors)} candidate(s) diverged, and score NaN. The first: {errors[0]}"
        warn_caller(message, FitFailedWarning)


def _report_missing_classes(table: list[list[Trial]]) -> None:
    folds: dict[tuple[str, Any], dict[int, None]] = defaultdict(dict)
    for index, trial in (pair for row in table for pair in enumerate(row)):
        for role, labels in trial.missing_classes.items():
            for label in labels:
                folds[role, label][index] = None
    if folds:
        details = [
            f"class {label!r} from the {role} rows of fold(s) {list(indices)}"
            for (role, label), indices in itertools.islice(folds.items(), MAX_LISTED_CLASSES)
        ]
        warn_caller(
            f"Classes are missing or have no weight: {'; '.join(details)}"
            f"{'; and others' * (len(folds) > MAX_LISTED_CLASSES)}. Those folds do not measure "
            "them. Use fewer folds, or cv=StratifiedKFold().",
            UserWarning,
        )


def _build_results(grid: list[dict[str, Any]], scores: FloatArray) -> dict[str, Any]:
    results: dict[str, Any] = {"params": grid}
    for name in sorted(set().union(*grid)):
        column: Any = np.ma.masked_all(len(grid), object)
        results[f"param_{name}"] = column
        for index, params in enumerate(grid):
            if name in params:
                column.data[index], column.mask[index] = params[name], False
    results |= {f"split{index}_test_score": column for index, column in enumerate(scores.T)}
    scored = scores[:, ~np.isnan(scores).all(axis=0)]  # a fold whose score is undefined is skipped
    if not scored.size:
        raise ValueError(
            "No fold has a score: the validation rows have no weight, or lack a class that scoring "
            "needs. Hold out more rows with cv."
        )
    means = results["mean_test_score"] = scored.mean(axis=1)
    with np.errstate(invalid="ignore"):  # a deviance may be infinite
        results["std_test_score"] = scored.std(axis=1)
    ranks = rankdata(-np.where(np.isnan(means), -np.inf, means), "min")
    return results | {"rank_test_score": ranks.astype(np.int32)}

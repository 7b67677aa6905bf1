"""Test losses and fit times of distlearn's defaults, boosting and tuned kernel baselines.

Each .npz in the directory holds X_train, y_train, X_test and y_test, and `class_names` if y holds
classes. The kernel baselines' times include their search for gamma and alpha. They give no
probabilities, so they run only for regression. The median time excludes a first fit that compiles.
"""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import linalg
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.kernel_approximation import Nystroem, RBFSampler
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.model_selection import ShuffleSplit, check_cv
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import distlearn as dl
from benchmarks.raw_tables import Fit, compute_test_loss, format_fits, log_fit
from benchmarks.results import Row, SkipCase
from benchmarks.runner import Runner

FEATURE_COUNT = 1536
MAX_SEARCH_ROW_COUNT = 40_000  # fewer rows select a gamma that is too small for the full data
MIN_HOLDOUT_ROW_COUNT = 1000  # with fewer rows one split is too noisy, so five folds are used
ALPHAS = 10.0 ** np.arange(-6, 3)
EARLY_STOPPING = {"max_iter": 1000, "early_stopping": True, "n_iter_no_change": 30}


def measure_accuracy(runner: Runner) -> Iterator[Row]:
    if not runner.data_directory:
        raise SkipCase("it needs --data DIRECTORY, with data sets as .npz files.")
    paths = sorted(runner.data_directory.glob("*.npz"), key=lambda path: path.stat().st_size)
    paths = [path for path in paths if not runner.only or path.stem in runner.only]
    for path in paths[: 1 if runner.quick else None]:
        data = dict(np.load(path))
        X, is_classifier = data["X_train"], "class_names" in data
        methods = {"distlearn": functools.partial(_fit_distlearn, is_classifier=is_classifier)}
        if runner.baseline_set != "none":
            methods["Boosting"] = fit = functools.partial(
                _fit_boosting, is_classifier=is_classifier
            )
            methods["Up to 1,000 trees"] = functools.partial(fit, **EARLY_STOPPING)
        if runner.baseline_set == "all" and not is_classifier:
            for map_class in (RBFSampler, Nystroem):
                fit = functools.partial(_fit_tuned_ridge, map_class=map_class)
                methods[f"Tuned `{map_class.__name__}`"] = fit
        cells = {"Data": path.stem, "Rows × columns": "{:,} × {}".format(*X.shape)}
        for name, fit in methods.items():
            fits = (_evaluate_method(fit, data, seed) for seed in range(runner.seed_count))
            cells[name] = format_fits([log_fit(path.stem, name, each) for each in fits])
        yield Row("Test loss on numeric arrays", cells)


def _evaluate_method(fit: Callable, data: dict, seed: int) -> Fit:
    start_time = time.perf_counter()
    model = fit(data["X_train"], data["y_train"], seed=seed)
    seconds = time.perf_counter() - start_time
    return Fit(compute_test_loss(model, data["X_test"], data["y_test"]), seconds)


def _fit_distlearn(X: np.ndarray, y: np.ndarray, is_classifier: bool, seed: int) -> Any:
    model_class = dl.RandomFeatureClassifier if is_classifier else dl.RandomFeatureRegressor
    return model_class(random_state=seed).fit(X, y)


def _fit_boosting(
    X: np.ndarray, y: np.ndarray, is_classifier: bool, seed: int, **parameters: Any
) -> Any:
    model_class = HistGradientBoostingClassifier if is_classifier else HistGradientBoostingRegressor
    return model_class(random_state=seed, **parameters).fit(X, y)


def _fit_tuned_ridge(X: np.ndarray, y: np.ndarray, seed: int, map_class: type) -> Any:
    """Fit an exact ridge on `map_class` features, with gamma and alpha selected by validation."""
    gamma_unit = 1 / max(np.count_nonzero(np.ptp(X, axis=0)), 1)

    def make_feature_map(gamma_exponent: int, row_count: int) -> Any:
        # Cosines are much faster in float32, but Nystroem and a small alpha need float64.
        feature_count, dtype = FEATURE_COUNT, "float32"
        if map_class is Nystroem:
            feature_count, dtype = min(FEATURE_COUNT, row_count), "float64"
        gamma = gamma_unit * 2.0**gamma_exponent
        features = map_class(gamma=gamma, n_components=feature_count, random_state=seed)
        return make_pipeline(StandardScaler(), _make_cast(dtype), features, _make_cast("float64"))

    rows = np.random.default_rng(seed).permutation(len(X))[:MAX_SEARCH_ROW_COUNT]
    is_small = len(rows) < MIN_HOLDOUT_ROW_COUNT
    holdout = ShuffleSplit(1, test_size=0.2, random_state=seed)
    splitter = check_cv(5 if is_small else holdout)
    folds = [(rows[train], rows[test]) for train, test in splitter.split(rows, y[rows])]

    @functools.cache
    def validate_gamma(gamma_exponent: int) -> tuple[float, float]:
        """Return the best score at this gamma, and its alpha."""
        scores = np.zeros(len(ALPHAS))
        for train, test in folds:
            feature_map = make_feature_map(gamma_exponent, len(train)).fit(X[train])
            Z_train, Z_test = feature_map.transform(X[train]), feature_map.transform(X[test])
            scores += _score_ridge_path(Z_train, y[train], Z_test, y[test])
        return max(zip(scores, ALPHAS, strict=True))

    # Hill climbing on the exponent.
    best = max(range(-7, 4), key=validate_gamma) if is_small else 0
    while (neighbor := max(best, best - 1, best + 1, key=lambda k: validate_gamma(k)[0])) != best:
        best = neighbor
    ridge = Ridge(alpha=validate_gamma(best)[1], copy_X=False)
    return make_pipeline(make_feature_map(best, len(X)), ridge).fit(X, y)


def _make_cast(dtype: str) -> FunctionTransformer:
    return FunctionTransformer(np.asarray, kw_args={"dtype": dtype})


def _score_ridge_path(
    Z: np.ndarray, y: np.ndarray, Z_test: np.ndarray, y_test: np.ndarray
) -> list[float]:
    """Return the test score for each of `ALPHAS`, from one eigendecomposition."""
    targets = y[:, None]
    Z, Z_test = Z - Z.mean(axis=0), Z_test - Z.mean(axis=0)
    if len(Z) < Z.shape[1]:  # the coefficients lie in the row space
        row_basis, _ = linalg.qr(Z.T, mode="economic")
        Z, Z_test = Z @ row_basis, Z_test @ row_basis
    eigenvalues, eigenvectors = linalg.eigh(Z.T @ Z, driver="evd")
    Zy, Z_test = eigenvectors.T @ (Z.T @ targets), Z_test @ eigenvectors
    path = [Z_test @ (Zy / (eigenvalues[:, None] + a)) + targets.mean(axis=0) for a in ALPHAS]
    return [r2_score(y_test, raw) for raw in path]

"""Draw the figures in docs/images from scikit-learn's bundled and synthetic data.

Usage: python benchmarks/figures.py
"""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from sklearn.datasets import load_digits, load_wine, make_friedman1
from sklearn.preprocessing import scale

import distlearn as dl

IMAGE_DIRECTORY = Path(__file__).parents[1] / "docs" / "images"


def save_figure(ax: Axes, name: str) -> None:
    ax.figure.set_size_inches(5.2, 3.3)
    ax.figure.savefig(IMAGE_DIRECTORY / f"{name}.png", dpi=100)


def main() -> None:
    matplotlib.use("agg")
    IMAGE_DIRECTORY.mkdir(exist_ok=True)

    X, y = make_friedman1(4000, noise=1.0, random_state=0)
    model = dl.RandomFeatureRegressor(random_state=0).fit(X, y)
    names = ["a", "b", "c", "d", "e", *(f"noise {i}" for i in range(1, 6))]
    ax = dl.plots.importances(model, names=names)
    ax.set_title("y = 10 sin(πab) + 20 (c − ½)² + 10 d + 5 e", fontsize="medium")
    save_figure(ax, "importances")
    ax = dl.plots.partial_dependence(model, X, 0)
    ax.set_xlabel(names[0])
    save_figure(ax, "partial_dependence")

    is_high = y > 17
    classifier = dl.RandomFeatureClassifier(dl.RandomFourier(256), random_state=0)
    classifier.fit(X[:2000], is_high[:2000])
    save_figure(dl.plots.calibration(classifier, X[2000:], is_high[2000:]), "calibration")

    search = dl.StreamingSearch(
        dl.RandomFeatureRegressor(dl.RandomFourier(512)),
        {
            "alpha": [10.0**power for power in range(-10, -2)],
            "transformer__gamma": [0.01, 0.03, 0.06],
        },
        random_state=0,
    )
    save_figure(dl.plots.validation_curve(search.fit(X, y)), "validation_curve")

    digits = dl.GMLVQ(solver_params={"max_runs": 40}, random_state=0)
    save_figure(dl.plots.convergence(digits.fit(*load_digits(return_X_y=True))), "convergence")

    wine = load_wine()
    X, y = scale(wine.data), wine.target_names[wine.target]
    model = dl.GMLVQ(random_state=0).fit(X, y)
    save_figure(dl.plots.relevances(model, names=wine.feature_names), "relevances")
    save_figure(dl.plots.projection(model, X, y), "projection")


if __name__ == "__main__":
    main()

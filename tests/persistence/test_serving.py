"""A process that only loads models and predicts in memory."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import distlearn as dl

FIXTURES = Path(__file__).parents[1] / "fixtures"
SCRIPT = """
import sys, warnings
import numpy as np, pandas as pd
import distlearn as dl

table_path, *model_paths = sys.argv[1:]
table = pd.read_pickle(table_path)
model = dl.load(model_paths.pop(0))
print(model.predict(table[:1])[0], model.predict_proba(table).shape[0])
warnings.simplefilter("ignore")  # of arrays without column names
for model in map(dl.load, model_paths):
    assert len(model.predict(np.ones((50_000, model.n_features_in_)))) == 50_000
print(*{"dask", "distributed", "zarr"} & set(sys.modules))
"""


def test_load_and_predict_import_no_dask_or_zarr(tmp_path, monkeypatch):
    rng, row_count = np.random.default_rng(0), 50_000
    table = pd.DataFrame(
        {
            "size": np.where(rng.random(row_count) < 0.1, np.nan, rng.random(row_count)),
            "color": rng.choice(["red", "blue"], row_count),
            "time": pd.date_range("2020", periods=row_count, freq="h"),
        }
    )
    model = dl.RandomFeatureClassifier(dl.RandomFourier(16), alpha=1e-3, random_state=0)
    dl.save(model.fit(table[:200], table["color"][:200]), tmp_path / "model")
    table.to_pickle(tmp_path / "table")
    names = ["format-2/adaptive", "format-2/gmlvq", "format-1/search"]
    paths = [tmp_path / "table", tmp_path / "model", *(FIXTURES / f"{n}.distlearn" for n in names)]
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")  # so that blocks are predicted in threads
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, *paths], text=True)
    assert output.split() == [model.predict(table[:1])[0], str(row_count)]

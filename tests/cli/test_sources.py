from types import SimpleNamespace

import pandas as pd
import pytest

from distlearn.cli.arguments import build_parser
from distlearn.cli.sources import open_source
from distlearn.cli.summary import summarize_model
from distlearn.data.dataset import BlockedDataset
from distlearn.schema.inference import infer_schema

FRAME = pd.DataFrame(
    {"zone": ["10", "A1"], "month": [1, None], "day": pd.date_range("2024", periods=2)}
)


@pytest.fixture
def model():
    schema = infer_schema(BlockedDataset(FRAME))
    return SimpleNamespace(schema_=schema, feature_names_in_=list(FRAME), n_features_in_=3)


def test_csv_columns_are_read_as_their_fitted_kinds(tmp_path, model):
    (tmp_path / "t.csv").write_text("day,month,zone\n,01,10\n,02,20\n")
    options = build_parser().parse_args(["predict", "m", str(tmp_path), "--output", "p.csv"])
    X, *_ = open_source(options).read_dataset(options, model)
    assert X.compute().to_dict("list") == {
        "zone": ["10", "20"],
        "month": [1, 2],
        "day": [pd.NaT, pd.NaT],
    }


def test_summary_lists_schema(model):
    fields = summarize_model(model)
    actual = [fields[name] for name in ("categorical", "datetime", "missing")]
    assert actual == ["1: zone (2)", "1: day", "1: month"]

"""The commands' options and help."""

import argparse
import ast
from collections import Counter
from typing import Any, NoReturn

from distlearn.cli.errors import UsageError

ESTIMATOR_NAMES = {
    "regressor": "RandomFeatureRegressor",
    "classifier": "RandomFeatureClassifier",
    "sgd-regressor": "SGDRegressor",
    "sgd-classifier": "SGDClassifier",
    "glvq": "GLVQ",
    "gmlvq": "GMLVQ",
    "lgmlvq": "LGMLVQ",
}
CONSTANTS = {"true": True, "false": False, "none": None}

EXAMPLES = """\
examples:
  distlearn fit train.zarr --x X --y y --output model.distlearn
  distlearn fit trips.parquet --y fare --categorical zone --output model.distlearn
  distlearn score model.distlearn test.parquet --y fare
  distlearn predict model.distlearn new.csv --keep trip_id --output fares.csv

exit status: 0 done, 1 failed, 2 wrong usage, 3 scheduler unreachable, 130 interrupted"""

SET_EXAMPLES = """\
examples of --set:
  --set loss=quantile quantile=0.9 random_state=0
  --set transformer=RandomFourier transformer__n_components=4096
  --set solver=wgd solver__max_runs=50
  --set "class_weight={0: 1, 1: 5}\""""


class CommandParser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        formatter_class = argparse.RawDescriptionHelpFormatter
        super().__init__(**options, formatter_class=formatter_class, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        self.exit(UsageError.exit_status, f"distlearn: error: {message} (see {self.prog} --help)\n")


class _ExtendUniqueAction(argparse.Action):
    """Like the "extend" action, but rejects duplicate names."""

    def __call__(self, parser: Any, options: Any, values: Any, option: str | None = None) -> None:
        names = [*(getattr(options, self.dest) or []), *values]
        if duplicates := [name for name, count in Counter(names).items() if count > 1]:
            parser.error(f"{option} names {duplicates[0]} twice")
        setattr(options, self.dest, names)


NAME_LIST: dict[str, Any] = {"action": _ExtendUniqueAction, "nargs": "+", "metavar": "NAME"}


def build_parser() -> CommandParser:
    parser = CommandParser(
        prog="distlearn",
        description="Fit models to Zarr, Parquet or CSV, here or on a Dask cluster.",
        epilog=EXAMPLES,
    )
    commands = parser.add_subparsers(dest="command", required=True, title="commands")

    def add_command(name: str, summary: str, epilog: str | None = None) -> CommandParser:
        command = commands.add_parser(name, help=summary, description=summary, epilog=epilog)
        command.register("type", None, _parse_nonempty)  # for arguments without a type
        command.add_argument("--debug", action="store_true", help="show tracebacks and Dask's logs")
        if name in ("predict", "score", "info"):
            command.add_argument("model_file", metavar="MODEL", help="a saved model")
        if name in ("fit", "predict", "score"):
            _add_data_arguments(command, is_training=name == "fit", has_targets=name != "predict")
            _add_execution_arguments(command)
        return command

    _add_fit_arguments(add_command("fit", "train a model and save it", SET_EXAMPLES))
    _add_predict_arguments(add_command("predict", "write a model's predictions"))
    add_command("score", "print a model's metrics").add_argument(
        "--metric",
        **NAME_LIST,
        help="scikit-learn's names, such as mean_absolute_error, roc_auc, log_loss or "
        "confusion_matrix (default: the usual few for the model)",
    )
    add_command("info", "describe a saved model")
    add_command("demo", "fit a synthetic raw table on a local cluster, and predict")
    return parser


def _add_fit_arguments(fit: CommandParser) -> None:
    _add_output_arguments(fit, "MODEL", "the model file to write")
    model = fit.add_argument_group("model")
    model.add_argument(
        "--model",
        choices=ESTIMATOR_NAMES,
        metavar="KIND",
        help=f"one of {', '.join(ESTIMATOR_NAMES)}. By default text or booleans get a "
        "classifier, and non-integer numbers a regressor; integer targets require this option",
    )
    model.add_argument("--categorical", **NAME_LIST, help="columns of codes, to use as categories")
    model.add_argument(
        "--set",
        action="extend",
        nargs="+",
        default=[],
        type=_parse_assignment,
        metavar="NAME=VALUE",
        help="the model's parameters, as in Python; see the examples below",
    )
    model.add_argument(
        "--checkpoint", metavar="PATH", help="a directory from which the same command resumes"
    )


def _add_predict_arguments(predict: CommandParser) -> None:
    output = _add_output_arguments(
        predict, "PATH", "a .parquet directory, a .csv file, or else a Zarr array"
    )
    output.add_argument("--keep", **NAME_LIST, help="table columns to copy beside the predictions")
    output_kind = output.add_mutually_exclusive_group()
    output_kind.add_argument("--proba", action="store_true", help="write each class's probability")
    output_kind.add_argument("--std", action="store_true", help="add each standard deviation")


def _add_data_arguments(command: CommandParser, is_training: bool, has_targets: bool) -> None:
    command.add_argument(
        "store",
        metavar="STORE",
        help="the path or URL of a Zarr store, or of a Parquet or CSV file, directory or glob",
    )
    data = command.add_argument_group("data, as names of Zarr arrays or table columns")
    x_default = "a table's other columns" if is_training else "those that the model was fitted on"
    data.add_argument("--x", **NAME_LIST, help=f"the inputs (default: {x_default})")
    command.set_defaults(y=[], weight=None, groups=None, categorical=[], keep=[])
    if has_targets:
        data.add_argument("--y", **NAME_LIST, required=True, help="the labels, target or targets")
        data.add_argument("--weight", metavar="NAME", help="the sample weights")
    if is_training:
        data.add_argument("--groups", metavar="NAME", help="labels of rows that no split separates")
        data.add_argument(
            "--validation", metavar="STORE", help="validation rows, with the same names as STORE"
        )
    data.add_argument(
        "--offset",
        metavar="NAME",
        help="a regressor's offset, such as the logarithm of an exposure",
    )
    csv = command.add_argument_group("reading CSV, where detection is not enough")
    csv.add_argument("--encoding", metavar="NAME", help="such as cp1252 (default: UTF-8)")
    csv.add_argument("--delimiter", metavar="CHARACTER", help="the character between cells")
    csv.add_argument("--header-row", type=int, metavar="N", help="the row of the names, from 1")
    csv.add_argument("--decimal", choices=[".", ","], metavar="MARK", help="a point or a comma")
    csv.add_argument(
        "--dayfirst", action=argparse.BooleanOptionalAction, help="whether 01/02/2024 is 1 February"
    )
    csv.add_argument("--na-values", nargs="+", type=str, metavar="TEXT", help="further NA markers")
    zarr = command.add_argument_group("reading Zarr")
    zarr.add_argument(
        "--missing-chunks",
        choices=["raise", "fill"],
        help="whether an absent chunk is an error (the default) or holds the fill value",
    )
    zarr.add_argument(
        "--ambiguous-zeros",
        choices=["raise", "keep", "missing"],
        help="whether a zero in format 2 with named dimensions and fill_value=0 is an error (the "
        "default), a value or missing",
    )
    zarr.add_argument("--rows", type=_parse_literal, metavar="AXIS", help="the inputs' row axis")


def _add_output_arguments(command: CommandParser, metavar: str, help_text: str) -> Any:
    output = command.add_argument_group("output")
    output.add_argument("--output", required=True, metavar=metavar, help=help_text)
    output.add_argument("--overwrite", action="store_true", help="replace the output if it exists")
    return output


def _add_execution_arguments(command: CommandParser) -> None:
    execution = command.add_argument_group("execution")
    execution.add_argument(
        "--scheduler",
        metavar="ADDRESS",
        help="a Dask scheduler, such as tcp://127.0.0.1:8786 (default: this machine's threads)",
    )
    execution.add_argument(
        "--progress",
        action=argparse.BooleanOptionalAction,
        help="whether to show progress (default: for long jobs in a terminal)",
    )


def _parse_nonempty(text: str) -> str:
    """An unset shell variable must not select the working directory or local execution."""
    if not text:
        raise argparse.ArgumentTypeError("the value is empty")
    return text


def _parse_assignment(text: str) -> tuple[str, Any]:
    name, separator, value = text.partition("=")
    if not (name and separator):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, but got {text!r}")
    return name, _parse_literal(value)


def _parse_literal(text: str) -> Any:
    """Return `text` as a Python literal, or unchanged if it is not one."""
    try:
        return ast.literal_eval(text)
    except ValueError, TypeError, SyntaxError:
        return CONSTANTS.get(text.lower(), text)

"""The public API's docstrings follow numpydoc, match the signatures, and have working examples."""

import doctest
import inspect
import re

import pytest
from numpydoc.docscrape import NumpyDocString

import distlearn as dl

# The methods that scikit-learn or the manual define. Users call these.
PUBLIC_METHODS = {
    "decision_function",
    "fit",
    "fit_transform",
    "partial_fit",
    "predict",
    "predict_contributions",
    "predict_interval",
    "predict_log_proba",
    "predict_proba",
    "score",
    "solve",
    "transform",
}
# The methods that only the library calls.
INTERNAL_METHODS = {
    "build_operator",
    "count_stored_values",
    "fit_operator",
    "get_supervision",
    "validate_parameters",
    # The Objective interface of ChunkObjective.
    "evaluate_points",
    "normalize_gradient",
    "project_variables",
    "take_newton_step",
    "take_step",
}


def is_defined_by_distlearn(member):
    return inspect.isfunction(member) and inspect.unwrap(member).__module__.startswith("distlearn.")


def get_methods(cls):
    """Return the methods without a leading underscore that distlearn defines on `cls`."""
    members = inspect.getmembers(cls, inspect.isroutine)
    functions = {name: getattr(member, "__func__", member) for name, member in members}
    return {
        name: function
        for name, function in functions.items()
        if not name.startswith("_") and is_defined_by_distlearn(function)
    }


EXPORTS = {name: getattr(module, name) for module in (dl, dl.plots) for name in module.__all__}
CLASSES = {name: export for name, export in EXPORTS.items() if inspect.isclass(export)}
FUNCTIONS = {name: export for name, export in EXPORTS.items() if inspect.isfunction(export)}
METHODS = {
    f"{class_name}.{name}": method
    for class_name, cls in CLASSES.items()
    for name, method in get_methods(cls).items()
    if name in PUBLIC_METHODS
}
CALLABLES = CLASSES | FUNCTIONS | METHODS


def parse_docstring(name):
    """Parse the docstring, which for a class must be its own rather than an inherited one."""
    docstring = CLASSES[name].__doc__ if name in CLASSES else inspect.getdoc(CALLABLES[name])
    assert docstring, f"{name} has no docstring"
    return NumpyDocString(inspect.cleandoc(docstring))


def get_parameters(name):
    """Return the parameters of the signature by their documented names, as in `**options`."""
    prefixes = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return {
        prefixes.get(parameter.kind, "") + parameter.name: parameter
        for parameter in inspect.signature(CALLABLES[name]).parameters.values()
        if parameter.name != "self"
    }


def test_exports_are_classes_or_functions():
    assert EXPORTS.keys() - CLASSES.keys() - FUNCTIONS.keys() == {"plots"}


def test_method_lists_cover_all_methods():
    names = {name for cls in CLASSES.values() for name in get_methods(cls)}
    assert names == PUBLIC_METHODS | INTERNAL_METHODS


@pytest.mark.parametrize("name", CALLABLES)
def test_parameters_section_matches_signature(name):
    entries, parameters = parse_docstring(name)["Parameters"], get_parameters(name)
    assert [entry.name for entry in entries] == list(parameters)
    for entry, parameter in zip(entries, parameters.values(), strict=True):
        type_text, *default_text = re.split(r",\s+default=", entry.type)
        assert type_text, f"{entry.name} has no type"
        assert "".join(entry.desc).strip(), f"{entry.name} has no description"
        documented = [(type(value), value) for value in map(eval, default_text)]  # as in 2/3
        expected = [(type(parameter.default), parameter.default)]
        assert documented == ([] if parameter.default is parameter.empty else expected), entry.name


@pytest.mark.parametrize("name", FUNCTIONS | METHODS)
def test_returns_section_matches_annotation(name):
    entries = parse_docstring(name)["Returns"]
    assert bool(entries) == (inspect.signature(CALLABLES[name]).return_annotation is not None)
    for entry in entries:
        assert entry.type and "".join(entry.desc).strip(), entry


@pytest.mark.parametrize("name", CLASSES)
def test_class_has_examples_section(name):
    assert any(line.startswith(">>>") for line in parse_docstring(name)["Examples"])


@pytest.mark.parametrize(
    "name", [name for name, member in CALLABLES.items() if ">>>" in (member.__doc__ or "")]
)
def test_examples_pass_as_doctests(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    test = doctest.DocTestParser().get_doctest(CALLABLES[name].__doc__, {}, name, None, 0)
    report = []
    result = doctest.DocTestRunner(verbose=False).run(test, out=report.append)
    assert result.attempted and not result.failed, "".join(report)

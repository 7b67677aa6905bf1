"""The manual's examples run, its links resolve, and it lists every public name."""

import logging
import re
import runpy
from pathlib import Path

import matplotlib
import pytest

import distlearn

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)

matplotlib.use("agg")


def select_pages_with_examples(pages):
    return [page for page in pages if EXAMPLE.search(page.read_text())]


@pytest.mark.parametrize("page", select_pages_with_examples(PAGES), ids=lambda page: page.name)
def test_page_examples_run_in_order(page, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.NOTSET, "distlearn")  # restores the level that an example sets
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "examples.py"
    script.write_text("\n".join(EXAMPLE.findall(page.read_text())))
    names = runpy.run_path(str(script), run_name="__main__")
    assert any(not name.startswith("__") for name in names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_api_page_lists_every_public_name():
    api = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in distlearn.__all__ if f"`{name}" not in api] == []

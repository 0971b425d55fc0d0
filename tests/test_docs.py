"""Runs the examples in the README and the manual, and follows their links."""

import os
import pathlib
import re
import runpy
import subprocess
import sys

import pytest

from tests.support.ranks import run_ranks

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_script(rank, path):
    runpy.run_path(str(path))


def record_and_pass(path):
    """As the page says: record the snapshots, and then they pass."""
    before = path.read_text()
    for accept in ({"EXPECTTEST_ACCEPT": "1"}, {"EXPECTTEST_ACCEPT": ""}):
        environment = {**os.environ, "PYTHONPATH": str(ROOT), **accept}
        subprocess.run([sys.executable, "-m", "pytest", "-q", path.name], env=environment, check=True)
    assert path.read_text() != before


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page != PAGES[0])) for page in PAGES if blocks(page)],
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    on_ranks = [block for block in blocks(page) if block.startswith("# on each rank")]
    (tmp_path / "one.py").write_text("\n".join(block for block in blocks(page) if block not in on_ranks))
    if "def test_" in (tmp_path / "one.py").read_text():
        record_and_pass(tmp_path / "one.py")
    else:
        run_script(0, tmp_path / "one.py")
    if on_ranks:
        (tmp_path / "two.py").write_text("\n".join([f"import os; os.chdir({str(tmp_path)!r})", *on_ranks]))
        run_ranks(2, run_script, tmp_path / "two.py")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []

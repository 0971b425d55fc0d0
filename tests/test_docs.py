"""Runs the examples in the README and the manual, and follows their links.

A ``python`` block runs, and a ``py`` block is a fragment that does not. The blocks of a page form one script, and those
that start with ``# on each rank`` form another, which runs on two ranks. In the tutorial, each block is a file instead,
and the ``console`` blocks give the commands that run them.
"""

import collections
import os
import pathlib
import re
import runpy
import subprocess
import sys

import pytest

from tests.support.ranks import run_ranks

ROOT = pathlib.Path(__file__).parents[1]
README, TUTORIAL = ROOT / "README.md", ROOT / "docs/tutorial.md"
MANUAL = sorted(ROOT.glob("docs/*.md"))
DECIMAL = r"\d+\.\d+"


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def without_blocks(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def run_script(rank, path):
    runpy.run_path(str(path))


def run_command(command):
    """In a shell whose ``python``, ``pytest`` and ``torchrun`` are those of this environment."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "PYTHONPATH": str(ROOT), "EXPECTTEST_ACCEPT": ""}
    return subprocess.run(command, shell=True, env=environment, capture_output=True, text=True)


def record_and_pass(path):
    """As the page says: record the snapshots, and then they pass."""
    before = path.read_text()
    for accept in ("EXPECTTEST_ACCEPT=1", ""):
        result = run_command(f"{accept} pytest -q -p no:logging {path.name}")
        assert result.returncode == 0, result.stdout + result.stderr
    assert path.read_text() != before


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[] if page == README else [pytest.mark.slow])
        for page in [README, *MANUAL]
        if blocks(page) and page != TUTORIAL
    ],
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


def assert_prints(result, shown):
    """In ``shown``, three dots stand for any text. A loss may differ a little, as each processor rounds its own way."""
    pieces = [f"({DECIMAL})".join(map(re.escape, re.split(DECIMAL, piece))) for piece in shown.split("...")]
    match = re.fullmatch(".*?".join(pieces), result.stdout, re.DOTALL)
    assert match, f"{result.args} printed:\n{result.stdout}{result.stderr}"
    losses = [float(number) for number in re.findall(DECIMAL, shown)]
    assert [float(number) for number in match.groups()] == pytest.approx(losses, abs=0.03)


@pytest.mark.slow
def test_the_tutorial_prints_what_it_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for block in blocks(TUTORIAL):
        name = block.partition("\n")[0].removeprefix("# ")
        (tmp_path / name).write_text(block)
    commands = re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", "".join(blocks(TUTORIAL, "console")), re.MULTILINE)
    never_run = [file.name for file in tmp_path.iterdir() if not any(f" {file.name}" in line for line, _ in commands)]
    assert never_run == []
    for command, shown in commands:
        result = run_command(command)
        assert_prints(result, shown)
        assert (result.returncode != 0) == ("1 failed" in shown), result.stderr


def anchors(page):
    """Those that GitHub gives the page's headings. It numbers the repeats of a heading."""
    headings = re.findall(r"^#+ (.*)", without_blocks(page), re.MULTILINE)
    counts = collections.Counter(re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {*counts, *(f"{name}-{repeat}" for name, count in counts.items() for repeat in range(1, count))}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *MANUAL], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`]*`", "", without_blocks(page))
    links = re.findall(r"\]\((?!https?:)([^)\s]+)", prose)
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in MANUAL if f"(docs/{page.name})" not in README.read_text()] == []

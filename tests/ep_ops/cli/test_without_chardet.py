"""``train`` in a checkout, on a machine that installs nothing."""

import sys

import pytest

from tests.ep_ops.cli.job import here, losses, refused


@pytest.fixture
def text(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "chardet", None)  # so importing it fails
    path = tmp_path / "text.txt"
    path.write_text("Un café, s'il vous plaît. " * 4, encoding="latin-1")
    return path


def test_a_named_encoding_needs_no_detector(text):
    output = here("--data", text, "--encoding", "latin-1", "--steps", 1)
    assert "(latin-1)" in output and list(losses(output)) == [1]


def test_detection_says_what_it_needs(text):
    assert "needs chardet. Install it, or pass --encoding" in refused("--data", text)

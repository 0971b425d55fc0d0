"""What a user without the optional packages sees."""

import importlib.metadata
import subprocess
import sys

import pytest

from ep_ops.integrations._require import require


def test_nothing_optional_loads_until_it_is_used():
    program = """
import sys
import ep_ops

register = ep_ops.integrations.transformers.register
assert not {"transformers", "torchtitan"} & sys.modules.keys()
sys.modules.update(transformers=None, torchtitan=None)  # as if they were not installed
for use in (register, lambda: ep_ops.integrations.torchtitan):
    try:
        use()
    except ModuleNotFoundError as error:
        print(error)
"""
    lines = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert lines.splitlines() == [
        f"ep_ops.integrations.{name} needs {name}>={first}, which is not installed. Run: pip install '{name}>={first}'"
        for name, first in (("transformers", "5.27"), ("torchtitan", "0.3"))
    ]


@pytest.mark.parametrize(("version", "release"), [("5.27.0.dev0", (5, 27)), ("5.100.1", (5, 100)), ("6.0rc1", (6, 0))])
def test_releases_compare_as_numbers(monkeypatch, version, release):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: version)
    assert require("pytest", (5, 27)) == release


def test_an_old_release_is_named(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "5.9.2")
    with pytest.raises(ImportError, match=r"needs pytest>=5\.27, but 5\.9\.2 is installed"):
        require("pytest", (5, 27))

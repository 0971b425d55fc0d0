"""Writes docs/api.md from the docstrings, and checks those. ``EXPECTTEST_ACCEPT=1`` rewrites the page."""

import dataclasses
import importlib
import inspect
import os
import pathlib
import re
import textwrap

import pytest

import ep_ops
from tests.test_public_api import MODULES, signature

PAGE = pathlib.Path(__file__).parents[1] / "docs/api.md"
TITAN = "ep_ops.integrations.torchtitan"
BOILERPLATE = {"extra_repr", "add_param_group"}  # torch documents these
SECTION = re.compile(r"(Args|Returns|Raises|Attributes):\n(.*)", re.DOTALL)
# ruff formats the code in Markdown too, unless it is told not to.
HEAD = """\
# API

<!-- tests/test_api_page.py generates this. -->
<!-- fmt:off -->

Shapes: T tokens on a rank, K top-k, E experts, e local experts, W ranks, D model width, F expert width, R rows.
A *route* is one of a token's K choices, a *row* its place once sorted by expert, and a *group* one expert's rows.
`group=` takes a process group or a 1-D `DeviceMesh`.

A wrong argument raises a `ValueError` or `TypeError` that names it. On a GPU, bad ids or offsets can be a device
assertion. Limits: 65,536 experts and `align`, top-k 1,024, and 2^31 - 65,536 routes or rows on a rank."""


@dataclasses.dataclass
class Entry:
    name: str  # as it is written after "ep_ops."
    value: object
    call: str | None = None  # the signature, if users call it
    attributes: tuple[str, ...] = ()

    @property
    def doc(self):
        return inspect.cleandoc(self.value.__doc__ or "")


def entries(module_name):
    module = pytest.importorskip(TITAN) if module_name == TITAN else importlib.import_module(module_name)
    for member in sorted(module.__all__):
        name, value = f"{module_name}.{member}".removeprefix("ep_ops."), getattr(module, member)
        if inspect.isfunction(value):
            yield Entry(name, value, member + signature(value))
        elif inspect.isclass(value):
            # Only torchtitan builds and calls these, and their members differ between its releases.
            yield from [Entry(name, value)] if module_name == TITAN else class_entries(name, value)


def class_entries(name, cls):
    members = [member for member in (*inspect.get_annotations(cls), *vars(cls)) if not member.startswith("_")]
    methods = [member for member in members if inspect.isroutine(getattr(cls, member, None))]
    call = None if cls is ep_ops.Plan else cls.__name__ + signature(cls)
    yield Entry(name, cls, call, tuple(member for member in members if member not in methods))
    for method in sorted(set(methods) - BOILERPLATE):
        yield Entry(f"{name}.{method}", getattr(cls, method), method + signature(getattr(cls, method)))


def anchor(name, names):
    """As GitHub derives it: of ``Experts`` and ``experts``, the later one gets a number."""
    earlier = [other.lower() for other in names[: names.index(name)]].count(name.lower())
    return name.lower().replace(".", "") + (f"-{earlier}" if earlier else "")


def inline(text, scope, names):
    """One line of Markdown. A reference becomes a link to the nearest name, looking outwards from ``scope``."""

    def link(match):
        if match[1].startswith("torch."):
            return f"`{match[1]}`"
        target, parts = match[1].removeprefix("ep_ops."), scope.split(".")
        depths = [0] if target != match[1] else range(len(parts), -1, -1)
        found = [name for depth in depths if (name := ".".join([*parts[:depth], target])) in names]
        assert found, f"The docstring of {scope} refers to {match[1]}, which is not public."
        return f"[`{target}`](#{anchor(found[0], names)})"

    return re.sub(r":(?:func|class|meth):`([\w.]+)`", link, " ".join(text.split())).replace("``", "`")


def item(text):
    """``a, b: meaning`` has its names set as code."""
    return "- " + re.sub(r"^[\w*]+(, \w+)*(?=:)", lambda keys: f"`{keys[0].replace(', ', '`, `')}`", text)


def blocks(entry, names):
    yield f"{'####' if entry.name.rpartition('.')[0] in names else '###'} {entry.name}"
    if entry.call:
        lines = textwrap.fill(entry.call, 100, subsequent_indent="    ", break_long_words=False)
        yield f"```py\n{lines}\n```"
    for paragraph in entry.doc.split("\n\n"):
        if section := SECTION.fullmatch(paragraph):
            yield f"**{section[1]}**"
            items = re.split(r"\n(?=\S)", textwrap.dedent(section[2]))
            yield "\n".join(item(inline(text, entry.name, names)) for text in items)
        else:
            yield inline(paragraph.replace(".. warning::", "**Warning:**"), entry.name, names)


def page():
    by_module = {module: list(entries(module)) for module in MODULES}
    names = [entry.name for each in by_module.values() for entry in each]
    parts = [HEAD]
    for module, each in by_module.items():
        parts += [f"## {module}", *(block for entry in each for block in blocks(entry, names))]
    return "\n\n".join(parts) + "\n"


def test_the_page_is_current():
    text = page()
    if os.environ.get("EXPECTTEST_ACCEPT"):
        PAGE.write_text(text)
    assert text == PAGE.read_text(), "docs/api.md is stale. Run this test with EXPECTTEST_ACCEPT=1."


def gaps(entry):
    # A dataclass or a named tuple with no docstring gets its signature as one.
    if not entry.doc or entry.doc.startswith(f"{entry.value.__name__}("):
        return [f"{entry.name} has no docstring"]
    as_code = re.findall(r"``(.+?)``", entry.doc, re.DOTALL) + re.findall(r"^ {4}([\w*, ]+):", entry.doc, re.MULTILINE)
    mentioned = set(re.findall(r"\w+", " ".join(as_code)))
    arguments = inspect.signature(entry.value).parameters if entry.call else ()
    wanted = {name for name in (*arguments, *entry.attributes) if name != "self" and not name.startswith("_")}
    return [f"{entry.name} does not mention {name}" for name in sorted(wanted - mentioned)]


@pytest.mark.parametrize("module", MODULES)
def test_every_name_argument_and_attribute_is_documented(module):
    assert [gap for entry in entries(module) for gap in gaps(entry)] == []


def test_a_gap_is_noticed():
    @dataclasses.dataclass
    class Bare:
        size: int

    def scale(x, by, factor):
        """Multiply ``x`` by a number.

        Args:
            factor: the number.
        """

    assert gaps(Entry("Bare", Bare)) == ["Bare has no docstring"]
    assert gaps(Entry("scale", scale, "scale(x, by, factor)")) == ["scale does not mention by"]

"""Pins what users' programs and files rely on. A line of the snapshot may be added or gain an option, never lost."""

import argparse
import importlib
import inspect
import os
import pathlib
import re

import ep_ops
from ep_ops.cli import check, train_options
from tests.ep_ops.integrations.torchtitan.stand_ins import V04

SNAPSHOT = pathlib.Path(__file__).parent / "snapshots/public_api.txt"
TITAN = "ep_ops.integrations.torchtitan"
MODULES = [
    "ep_ops",
    "ep_ops.fp8",
    "ep_ops.nn",
    "ep_ops.optim",
    "ep_ops.parallel",
    "ep_ops.quant",
    "ep_ops.testing",
    "ep_ops.integrations.transformers",
    TITAN,
]


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self" and not p.name.startswith("_")]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(bare)))


def describe(name, value):
    if inspect.ismodule(value):
        return
    if not inspect.isclass(value):
        yield name + signature(value)
        return
    made_by_users = value is not ep_ops.Plan and ("__init__" in vars(value) or "__new__" in vars(value))
    yield name + (signature(value) if made_by_users else "")
    members = dict.fromkeys(getattr(value, "__annotations__", ())) | vars(value)
    for member in sorted(member for member in members if not member.startswith("_")):
        yield f"{name}.{member}" + (signature(members[member]) if inspect.isfunction(members[member]) else "")


def surface():
    for name in MODULES:
        module = importlib.import_module(name)
        for member in sorted(module.__all__):
            yield from describe(f"{name}.{member}", getattr(module, member))
    for command, module in (("train", train_options), ("check", check)):
        parser = argparse.ArgumentParser(add_help=False)
        module.add_arguments(parser)
        for flag in sorted(re.findall(r"\[(--[\w-]+)", parser.format_usage())):
            yield f"python -m ep_ops {command} {flag}"
    for label, module in (
        ("Experts(4, 8, 3, bias=True)", ep_ops.nn.Experts(4, 8, 3, bias=True)),
        ("Experts(4, 8, 3, activation='relu2')", ep_ops.nn.Experts(4, 8, 3, activation="relu2")),
        ("MoE(8, 3, 4, 2)", ep_ops.nn.MoE(8, 3, 4, 2)),
    ):
        for key, tensor in module.state_dict().items():
            yield f"{label}.state_dict()[{key!r}]: {list(tensor.shape)}"


def compare(lines, snapshot):
    if os.environ.get("EXPECTTEST_ACCEPT"):
        snapshot.write_text("\n".join(lines) + "\n")
    assert lines == snapshot.read_text().splitlines()


def test_the_public_surface_is_as_promised():
    lines = list(surface())
    if not V04:
        compare(lines, SNAPSHOT)
        return
    # The overrides have the methods of the torchtitan that is installed.
    compare([line for line in lines if line.startswith(TITAN)], SNAPSHOT.with_stem("public_api_torchtitan_0_4"))
    promised = SNAPSHOT.read_text().splitlines()
    assert [line for line in lines if TITAN not in line] == [line for line in promised if TITAN not in line]

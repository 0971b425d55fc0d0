"""A private name that torch lacks stops the import, or has a fallback."""

import ast
import pathlib
import re

import pytest
import torch

from ep_ops.lowering.torch_private import compat

pytestmark = pytest.mark.versions


def test_a_missing_name_is_an_import_error_that_names_it(monkeypatch):
    monkeypatch.delattr(torch._C, "_is_torch_function_mode_enabled")
    with pytest.raises(ImportError, match=r"needs torch\._C\._is_torch_function_mode_enabled, which torch .* lacks"):
        compat.check_required()


def test_every_name_of_torchs_core_that_a_call_uses_is_checked_at_import():
    required = {f"{owner}.{name}" for owner, names in compat.REQUIRED.items() for name in names.split()}
    used = set()
    for path in pathlib.Path(compat.__file__).parent.rglob("*.py"):
        for function in ast.walk(ast.parse(path.read_text())):
            if isinstance(function, ast.FunctionDef):
                used |= set(
                    re.findall(r"torch\._C\.(?:_autograd\.|_functorch\.)?(?!_dynamo)\w+", ast.unparse(function))
                )
    assert len(used) > 15 and used - required == set()


def test_without_dynamos_mark_a_plan_only_costs_compiles(monkeypatch):
    monkeypatch.delattr("torch._dynamo.decorators.mark_unbacked")
    with pytest.warns(UserWarning, match="may compile again"):
        compat.mark_rows_unbacked(torch.ones(2))

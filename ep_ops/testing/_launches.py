"""Reads the launches and calls out of Inductor's generated source."""

import ast
import itertools
import re
from collections.abc import Iterator
from typing import Any

_KINDS = {"poi": "pointwise", "red": "reduction", "per": "reduction", "tem": "template", "for": "foreach"}


def kernel_sources(source: str) -> dict[str, str]:
    """The source of each hand-written Triton kernel, by the name that the wrapper launches it under."""
    kernels, body = {}, ast.parse(source).body
    for index, statement in enumerate(body):
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(attr="triton"), [_, ast.Constant(str(text))])):
                if "user_autotune" in text:
                    kernels[name] = text
            case ast.FunctionDef(name, decorator_list=[ast.Call(ast.Attribute(attr="user_autotune")), *_]):
                kernels[name] = _defined_in_place(body, index)
    return kernels


def _defined_in_place(body: list[ast.stmt], index: int) -> str:
    """From torch 2.16 a kernel is no string: it stands in the wrapper, between its imports and its helpers."""

    def is_helper(node: ast.stmt) -> bool:
        return isinstance(node, ast.FunctionDef) and list(map(ast.unparse, node.decorator_list)) == ["triton.jit"]

    imports = itertools.takewhile(lambda node: isinstance(node, (ast.Import, ast.ImportFrom)), body[index - 1 :: -1])
    parts = [*reversed(list(imports)), body[index], *itertools.takewhile(is_helper, body[index + 1 :])]
    return "\n".join(map(ast.unparse, parts)) + "\n"


def launch_lines(source: str) -> list[str]:
    """One line for each launch or call, in order."""
    kernels = kernel_sources(source)
    sizes: dict[str, str] = {}
    lines = []
    for node in _statements(source):
        if isinstance(node, ast.Assign) and re.fullmatch(r"[su]\d+", symbol := ast.unparse(node.targets[0])):
            sizes[ast.unparse(node.value)] = symbol  # the wrapper calls a size by its symbol, or by its input's name
        if not isinstance(node.value, ast.Call):
            continue
        name = ast.unparse(node.value.func).removesuffix(".run")
        if name in kernels:
            grid = [sizes.get(text, text) for text in map(ast.unparse, node.value.args[-3:])]
            while len(grid) > 1 and grid[-1] == "1":
                grid.pop()
            lines.append(_describe_kernel(kernels[name], ", ".join(grid)))
        elif fused := re.fullmatch(r"(?:cpp|triton_(\w{3}))_fused_?(.*?)_?\d+", name):
            lines.append(f"inductor.{_KINDS.get(fused[1], 'loops')}({fused[2]})")
        elif name.startswith(("torch.ops.", "aten.", "extern_kernels.")):
            lines.append(name.removeprefix("torch.ops.").replace("extern_kernels.", "aten.").removesuffix(".default"))
    return lines


def _statements(source: str) -> Iterator[ast.Assign | ast.Expr]:
    """The wrapper's simple statements. A graph partition, a function of its own, is read where it is called."""
    functions = {node.name: node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)}

    def read(function: ast.FunctionDef) -> Iterator[ast.Assign | ast.Expr]:
        simple = [node for node in ast.walk(function) if isinstance(node, (ast.Assign, ast.Expr))]
        for node in sorted(simple, key=lambda node: (node.lineno, node.col_offset)):
            if partition := re.match(r"self\.partitions\[(\d+)\]\(", ast.unparse(node.value)):
                yield from read(functions[f"partition_{partition[1]}"])
            else:
                yield node

    return read(functions["call"])


def _describe_kernel(source: str, grid: str) -> str:
    """``name[grid](options)``, leaving out each constant that has its default value."""
    kernel = next(node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef))
    decorator = kernel.decorator_list[0]
    assert isinstance(decorator, ast.Call)
    settings: dict[Any, Any] = {keyword.arg: keyword.value for keyword in decorator.keywords}
    meta = settings["triton_meta"]
    constants = next(value for key, value in zip(meta.keys, meta.values, strict=True) if key.value == "constants")
    values = {key.value: ast.unparse(value) for key, value in zip(constants.keys, constants.values, strict=True)}
    config = {key: repr(value) for each in ast.literal_eval(settings["configs"])[:1] for key, value in each.items()}
    parameters = kernel.args.args
    defaults = dict(zip(reversed(parameters), map(ast.unparse, reversed(kernel.args.defaults)), strict=False))
    shown = {
        parameter.arg: values[parameter.arg]
        for parameter in parameters
        if parameter.annotation and parameter.arg in values and values[parameter.arg] != defaults.get(parameter)
    }
    options = ", ".join(f"{name}={value}" for name, value in (shown | config).items())
    return f"{re.sub(r'_[0-9]+$', '', kernel.name)}[{grid}]({options})"

"""Inductor's generated source for a call, on any target, without compiling or running it, and the launches in it."""

import ast
import contextlib
import copy
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import GraphModule

from ep_ops.testing._fake_gpu import GPU, fake_gpu, known_target, retarget
from ep_ops.testing._tracing import Call, placeholder, with_dynamo

if TYPE_CHECKING:
    from torch._inductor.graph import GraphLowering

_SETTINGS = {
    "compile_threads": 1,  # a worker process would look for a real GPU
    "cpp.vec_isa_ok": True,  # spares a run of the C++ compiler
    "triton.autotune_at_compile_time": False,
}


@dataclasses.dataclass(frozen=True)
class Lowered:
    source: str
    graph: "GraphLowering"  # after it has generated the source
    traced: GraphModule  # the graph that it was given
    inputs: list[object]  # those of the Dynamo graph


def generated_source(call: Call, target: str, *, dynamic: bool = False) -> list[str]:
    """The source of the forward graph and, if a gradient is needed, of the backward one."""
    return [part.source for part in lower(call, target, dynamic=dynamic)]


def lower(call: Call, target: str, *, dynamic: bool = False) -> list[Lowered]:
    """The forward graph and, if a gradient is needed, the backward one."""
    from torch._inductor import compile_fx, config

    gpu = None if target == "cpu" else known_target(target)
    parts: list[Lowered] = []
    failures: list[Exception] = []
    given: list[object] = []

    def generate(
        graph: GraphModule, _: object, is_backward: bool = False, is_inference: bool = False, **__: object
    ) -> Any:
        try:
            with contextlib.nullcontext() if gpu is None else fake_gpu(gpu):
                traced = copy.deepcopy(graph.graph)  # Inductor's passes change it
                device = torch.device("cpu") if gpu is None else GPU
                source, lowering = _generate(graph, device, is_backward, is_inference)
                parts.append(Lowered(source, lowering, GraphModule(graph, traced), given))
        except Exception as failure:  # AOTAutograd would only log one that comes from the backward graph
            failures.append(failure)
        return placeholder()

    def visit(graph: GraphModule, inputs: Sequence[Any]) -> None:
        given.extend(inputs)
        # This pass replaces every result on the meta device with an empty tensor.
        folding = config.joint_graph_constant_folding and not any(getattr(value, "is_meta", False) for value in inputs)
        with config.patch(joint_graph_constant_folding=folding):
            compile_fx.compile_fx(graph, inputs, inner_compile=generate)
        if failures:
            raise failures[0]

    with config.patch(_SETTINGS):
        with_dynamo(call, visit, dynamic=dynamic)
    return parts


def _generate(
    graph: GraphModule, device: torch.device, is_backward: bool, is_inference: bool
) -> tuple[str, "GraphLowering"]:
    """The steps of Inductor's own ``codegen_and_compile``, up to the source."""
    from torch._guards import detect_fake_mode
    from torch._inductor import compile_fx
    from torch._inductor.debug import DebugContext
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import V

    graph, devices = retarget(graph, device)
    values = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    mode = detect_fake_mode(values)
    assert mode is not None
    with mode:
        inputs = [
            value
            if where is None
            else torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=where)
            for value, where in zip(values, devices, strict=True)
        ]
    with V.set_fake_mode(mode), DebugContext(), torch.no_grad():
        compile_fx.view_to_reshape(graph)
        compile_fx.fake_tensor_prop(graph, inputs, force_allow_non_fake_inputs=True)
        compile_fx._recursive_record_original_output_strides(graph)
        compile_fx._recursive_post_grad_passes(graph, is_inference=is_inference)
        lowering = GraphLowering(
            graph, example_inputs=inputs, shape_env=mode.shape_env, is_backward=is_backward, is_inference=is_inference
        )
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*inputs)
            return str(lowering.codegen()[0].value), lowering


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
                kernels[name] = _defined_in_place(body, index, name)
    return kernels


def _defined_in_place(body: list[ast.stmt], index: int, name: str) -> str:
    """From torch 2.16 a kernel is no string: it stands in the wrapper, between its imports and its helpers."""

    def is_helper(node: ast.stmt) -> bool:  # a function or a constant, whose name Inductor ends with the kernel's
        return bool(re.search(rf"^(def )?\w+_{name}\b[(: ]", ast.unparse(node), re.MULTILINE))

    imports = itertools.takewhile(lambda node: isinstance(node, (ast.Import, ast.ImportFrom)), body[index - 1 :: -1])
    parts = [*reversed(list(imports)), body[index], *filter(is_helper, body[index + 1 :])]
    return "\n".join(map(ast.unparse, parts)) + "\n"


def launch_lines(source: str) -> list[str]:
    """One line for each launch or call, in order."""
    kernels = kernel_sources(source)
    sizes: dict[str, str] = {}
    unwritten: dict[str, str] = {}  # the type of each buffer that no call has taken yet
    types: dict[str, tuple[str, str]] = {}
    lines = []
    for node in _statements(source):
        if isinstance(node, ast.Assign) and (made := _buffer_type(node.value, types)):
            types[ast.unparse(node.targets[0])] = made
            unwritten[ast.unparse(node.targets[0])] = "{}[{}]".format(*made)
            continue
        if isinstance(node, ast.Assign) and re.fullmatch(r"[su]\d+", symbol := ast.unparse(node.targets[0])):
            sizes[ast.unparse(node.value)] = symbol  # the wrapper calls a size by its symbol, or by its input's name
        if not isinstance(node.value, ast.Call):
            continue
        name = ast.unparse(node.value.func).removesuffix(".run")
        results = [unwritten.pop(arg) for arg in map(ast.unparse, node.value.args) if arg in unwritten]
        if name in kernels:
            grid = [sizes.get(text, text) for text in map(ast.unparse, node.value.args[-3:])]
            while len(grid) > 1 and grid[-1] == "1":
                grid.pop()
            lines.append(_describe_kernel(kernels[name], ", ".join(grid)))
        elif fused := re.fullmatch(r"(?:cpp|triton_(\w{3}))_fused_?(.*?)_?\d+", name):
            lines.append(
                f"inductor.{_KINDS.get(fused[1], 'loops')}({fused[2]})" + f" -> {', '.join(results)}" * bool(results)
            )
        elif name.startswith(("torch.ops.", "aten.", "extern_kernels.")):
            lines.append(name.removeprefix("torch.ops.").replace("extern_kernels.", "aten.").removesuffix(".default"))
    return lines


def _buffer_type(value: ast.expr, types: dict[str, tuple[str, str]]) -> tuple[str, str] | None:
    """The dtype and the sizes, if ``value`` allocates a buffer or reuses one."""
    from torch.utils._dtype_abbrs import dtype_abbrs

    match value:
        case ast.Name(name):
            return types.get(name)
        case ast.Call(ast.Name("reinterpret_tensor"), [ast.Name(name), ast.Tuple(sizes), *_]) if name in types:
            return types[name][0], ", ".join(map(ast.unparse, sizes))
        case ast.Call(ast.Name(name), [ast.Tuple(sizes), _, ast.Attribute(attr=dtype)]) if "empty_strided" in name:
            return dtype_abbrs[getattr(torch, dtype)], ", ".join(map(ast.unparse, sizes))
    return None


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


def _entries(node: ast.expr) -> dict[str, ast.expr]:
    """The entries of a dict display whose keys are strings."""
    assert isinstance(node, ast.Dict)
    return {ast.literal_eval(key): value for key, value in zip(node.keys, node.values, strict=True) if key}


def _describe_kernel(source: str, grid: str) -> str:
    """``name[grid](options)``, leaving out each constant that has its default value."""
    kernel = next(node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef))
    decorator = kernel.decorator_list[0]
    assert isinstance(decorator, ast.Call)
    settings = {keyword.arg: keyword.value for keyword in decorator.keywords}
    constants = _entries(settings["triton_meta"])["constants"]
    values = {name: ast.unparse(value) for name, value in _entries(constants).items()}
    config = {key: repr(value) for each in ast.literal_eval(settings["configs"])[:1] for key, value in each.items()}
    parameters = kernel.args.args
    defaults = dict(zip(reversed(parameters), map(ast.unparse, reversed(kernel.args.defaults)), strict=False))
    shown = {
        parameter.arg: values[parameter.arg]
        for parameter in parameters
        if parameter.annotation and parameter.arg in values and values[parameter.arg] != defaults.get(parameter)
    }
    shown.pop("MESSAGE", None)  # an assertion's wording is no part of the graph
    if "ACTIVATION" in shown:  # its title, without its code
        shown["ACTIVATION"] = repr(ast.literal_eval(shown["ACTIVATION"]).partition(" # ")[0])
    options = ", ".join(f"{name}={value}" for name, value in (shown | config).items())
    return f"{re.sub(r'_[0-9]+$', '', kernel.name)}[{grid}]({options})"

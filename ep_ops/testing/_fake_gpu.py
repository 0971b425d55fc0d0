"""A GPU that is not there, for ep_ops, Triton, torch and Inductor, and graphs moved onto it."""

import contextlib
import copy
import ctypes
import pathlib
import types
import warnings
from collections.abc import Iterator
from typing import TypeVar
from unittest import mock

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ep_ops.lowering import select, target
from ep_ops.lowering.target import Target
from ep_ops.testing._tracing import operation, own_arguments

_Value = TypeVar("_Value")

GPU = torch.device("cuda", 0)


def known_target(name: str) -> Target:
    if name not in target.KNOWN:
        raise ValueError(f"target is {name!r}; use 'cpu' or one of {', '.join(map(repr, target.KNOWN))}.")
    return target.KNOWN[name]


@contextlib.contextmanager
def pretend(gpu: Target) -> Iterator[None]:
    """Let kernels be chosen and tiled for ``gpu``, whatever device the tensors are on."""
    # Nothing is timed here, so FP8's speed is not worth a warning. The cache is cleared so that real calls still warn.
    with mock.patch.object(target, "query", lambda device: gpu), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "ep_ops: .* gains no speed from FP8")
        try:
            yield
        finally:
            select._choose.cache_clear()


@contextlib.contextmanager
def fake_gpu(gpu: Target) -> Iterator[None]:
    """Answer every question about ``cuda:0`` as ``gpu`` would."""
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor import scheduler

    from ep_ops.lowering.triton import tuning

    major, minor = (9, 4) if gpu.is_amd else divmod(gpu.capability, 10)
    properties = types.SimpleNamespace(
        name=gpu.name,
        gcnArchName=gpu.name,
        major=major,
        minor=minor,
        multi_processor_count=gpu.processors,
        regs_per_multiprocessor=gpu.registers,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        warp_size=gpu.warp_size,
        total_memory=80 << 30,
        L2_cache_size=40 << 20,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=gpu.shared_memory,
        shared_memory_per_multiprocessor=gpu.shared_memory,
    )
    describe = mock.Mock(return_value=properties)
    with (
        pretend(gpu),
        stub_driver(gpu),
        _device_guard(),
        mock.patch.multiple(torch.cuda, get_device_properties=describe, current_device=lambda: 0),
        mock.patch.multiple(torch.cuda, _exchange_device=lambda index: 0, _maybe_exchange_device=lambda index: 0),
        mock.patch.object(tuning, "can_time", lambda device: False),
        mock.patch.object(torch.version, "hip", "7.0.0" if gpu.is_amd else None),
        mock.patch.object(CudaInterface, "get_device_properties", describe),
        mock.patch.object(CudaInterface.Worker, "get_device_properties", describe),
        mock.patch.object(scheduler, "has_triton", lambda: True),
    ):
        yield


@contextlib.contextmanager
def _device_guard() -> Iterator[None]:
    """Lend CUDA the meta device's guard, which does nothing, if this build of torch has none for it.

    Indexing or copying even a fake tensor first switches to its device. torch stubs that out only in CUDA builds.
    """
    if torch.backends.cuda.is_built():
        yield
        return
    library = ctypes.CDLL(str(pathlib.Path(torch.__file__).parent / "lib" / "libc10.so"))
    cuda, meta = 1, 14  # c10::DeviceType
    guards = (ctypes.c_void_p * (meta + 1)).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    previous, guards[cuda] = guards[cuda], guards[meta]
    try:
        yield
    finally:
        guards[cuda] = previous


def retarget(graph: GraphModule, device: torch.device) -> tuple[GraphModule, list[torch.device | None]]:
    """A copy of ``graph`` that computes on ``device``, and where each of its inputs then lies."""
    moved = GraphModule(graph, copy.deepcopy(graph.graph))
    moved.meta.update(graph.meta)
    inputs = moved.graph.find_nodes(op="placeholder")
    kinds = {node.meta["val"].device.type for node in inputs if isinstance(node.meta.get("val"), Tensor)}
    traced_on = next((kind for kind in ("meta", "cuda") if kind in kinds), "cpu")

    def place(value: _Value) -> _Value | torch.device:
        return device if isinstance(value, torch.device) and value.type == traced_on else value

    for node in list(moved.graph.nodes):
        node.meta.pop("eager_input_vals", None)
        node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), place)
        if node.op == "get_attr":
            _move_attribute(moved, node, device)
    moved.recompile()

    def device_of(node: Node) -> torch.device | None:
        if not isinstance(value := node.meta.get("val"), Tensor):
            return None
        return value.device if _is_host_input(node) else place(value.device)

    return moved, [device_of(node) for node in inputs]


def _move_attribute(graph: GraphModule, node: Node, device: torch.device) -> None:
    value = getattr(graph, str(node.target))
    if isinstance(value, GraphModule):
        setattr(graph, str(node.target), retarget(value, device)[0])
    elif isinstance(value, Tensor) and value.dim() > 0 and value.device.type != device.type:
        with graph.graph.inserting_after(node):
            copied = graph.graph.call_function(torch.ops.prims.device_put.default, (node, device))
        copied.meta.update(node.meta)
        node.replace_all_uses_with(copied, delete_user_cb=lambda user: user is not copied)


def _is_host_input(node: Node) -> bool:
    """A graph traced on the CPU does not say which inputs stay there: Python floats, and an exchange's splits."""
    value = node.meta["val"]
    if value.device.type != "cpu":
        return False
    return (value.dim() == 0 and value.dtype == torch.float64) or any(
        own_arguments(user).get("splits") is node and not operation(user)[0]._opname.startswith("plan_")
        for user in node.users
    )


@contextlib.contextmanager
def stub_driver(target: Target) -> Iterator[None]:
    """Make Triton believe that ``target`` is the current device."""
    import triton
    from triton.backends.compiler import GPUTarget

    vendor, architecture = ("hip", target.name) if target.is_amd else ("cuda", target.capability)
    driver = types.SimpleNamespace(
        get_current_target=lambda: GPUTarget(vendor, architecture, target.warp_size),
        get_current_device=lambda: target.name,  # Triton keys its compiled kernels by this, so targets stay apart
        get_current_stream=lambda device=None: 0,
    )
    _forget_the_device()
    try:
        with mock.patch.object(triton.runtime.driver, "_active", driver):
            yield
    finally:
        _forget_the_device()


def _forget_the_device() -> None:
    """Inductor asks each of these once a process. Left alone, a pretended GPU would key and tune real compiles."""
    from torch._inductor import codecache, utils
    from torch._inductor.runtime.hints import DeviceProperties
    from torch.utils._triton import triton_backend, triton_hash_with_backend

    for question in (
        codecache.CacheBase.get_system,
        DeviceProperties.create,
        triton_backend,
        triton_hash_with_backend,
        utils.get_max_num_sms,
        utils.is_big_gpu,
    ):
        if hasattr(question, "cache_clear"):
            question.cache_clear()

"""``capture``: a call's graphs, as text for snapshot tests, on one rank or in a pretended world of any size."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch.fx import GraphModule, Node

from ep_ops.lowering.torch_private.compat import storages
from ep_ops.meta import checks
from ep_ops.testing._codegen import launch_lines, lower
from ep_ops.testing._fake_gpu import known_target
from ep_ops.testing._text import graph_lines, renumber_symbols
from ep_ops.testing._tracing import Call, aot_graphs, own_arguments

_PARAMETERS = ("weight", "bias", "w_in", "w_out", "b_in", "b_out")  # also with _data, _scale and so on


@dataclasses.dataclass(frozen=True)
class Graphs:
    """The ``forward`` and ``backward`` graphs, as text; the latter is empty without gradients.

    ``saved_bytes`` is what backward keeps, parameters and their ``grad_into`` aside, or None if that depends on
    the routing.
    """

    forward: str
    backward: str = ""
    saved_bytes: int | None = dataclasses.field(default=None, compare=False)

    def __str__(self) -> str:
        saved = "" if self.saved_bytes is None else f"\n# saved_bytes: {self.saved_bytes}\n"
        return f"# forward\n{self.forward}" + (f"\n# backward\n{self.backward}{saved}" if self.backward else "")


def capture(
    fn: Callable[..., object],
    *args: object,
    stage: str = "aot",
    target: str = "cpu",
    dynamic: bool = False,
    kwargs: Mapping[str, object] | None = None,
) -> Graphs:
    """Trace ``fn(*args, **kwargs)`` as one graph, without running it. Meta tensors work. Returns :class:`Graphs`.

    Args:
        stage: ``"aot"`` lists ops; ``"lowered"``, Inductor's launches for ``target``.
        target: ``"cpu"``, ``"sm_80"``, ``"sm_90"``, ``"sm_100"`` or ``"gfx942"``. No GPU is needed.
        dynamic: as in ``torch.compile``.
    """
    if stage not in ("aot", "lowered"):
        raise ValueError(f"stage is {stage!r}; use 'aot' or 'lowered'.")
    if target != "cpu":
        known_target(target)
    call = Call(fn, args, kwargs or {})
    if stage == "lowered":
        lowered = lower(call, target, dynamic=dynamic)
        parts = [launch_lines(part.source) for part in lowered]
        graphs, inputs = [part.traced for part in lowered], lowered[0].inputs
    else:
        _, inputs, graphs = aot_graphs(call, dynamic=dynamic)
        parts = graph_lines(graphs)
    forward, backward, *_ = [*renumber_symbols(["".join(f"{line}\n" for line in lines) for lines in parts]), ""]
    return Graphs(forward, backward, _saved_bytes(graphs, inputs))


@contextlib.contextmanager
def pretend_world(size: int, *, rank: int = 0) -> Iterator["dist.ProcessGroup"]:
    """Context manager that yields a fake default group, as ``rank`` of ``size``. Raises if one exists.

    Shapes and graphs are right; values mean nothing.
    """
    from torch.testing._internal.distributed.fake_pg import FakeStore

    checks.integer("size", size, 1, 2**20)
    checks.integer("rank", rank, 0, size - 1)
    if dist.is_initialized():
        raise RuntimeError("This process already has a default process group. Use that, or destroy it first.")
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        assert dist.group.WORLD is not None
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()


def _saved_bytes(graphs: Sequence[GraphModule], inputs: Sequence[object]) -> int | None:
    """What forward leaves for backward, or None if a size depends on the data. ``inputs`` are the Dynamo graph's."""
    if len(graphs) < 2:
        return 0
    forward, backward = graphs
    buffers = [
        node.args[0] for node in backward.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    ]
    read = {node.name for node in backward.graph.find_nodes(op="placeholder") if node not in buffers}
    saved = [node for node in forward.graph.output_node().all_input_nodes if node.name in read]
    parameters = _parameters(forward, inputs)
    memory = {key: each.untyped_storage().nbytes() for each in _tensors(saved) for key in storages(each) - parameters}
    numbers = [size.node.hint if isinstance(size, torch.SymInt) else size for size in memory.values()]
    return None if None in numbers else sum(numbers)


def _tensors(nodes: Sequence[object]) -> list[torch.Tensor]:
    values = [node.meta.get("val") for node in nodes if isinstance(node, Node)]
    return [value for value in values if isinstance(value, torch.Tensor)]


def _parameters(forward: GraphModule, inputs: Sequence[object]) -> set[int]:
    """The memory of each input that is an ``nn.Parameter``, or an op's weight or bias. A cast copy is not that."""
    placeholders, declared = forward.graph.find_nodes(op="placeholder"), []
    for node in placeholders:
        origin = node.meta.get("desc")
        while hasattr(origin, "base"):  # a part of a tensor subclass
            origin = origin.base
        if type(origin).__name__ == "PlainAOTInput" and isinstance(inputs[origin.idx], torch.nn.Parameter):
            declared.append(node)
    operands = [
        argument
        for node in forward.graph.nodes
        for name, argument in own_arguments(node).items()
        if any(name == kind or name.startswith(f"{kind}_") for kind in _PARAMETERS)
    ]
    return storages(_tensors(declared + operands)) & storages(_tensors(placeholders))

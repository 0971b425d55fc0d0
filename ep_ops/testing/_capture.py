"""``capture``: a call's graphs, as text for snapshot tests, on one rank or in a pretended world of any size."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch.distributed as dist
from torch.fx import GraphModule

from ep_ops.meta import checks
from ep_ops.testing._codegen import launch_lines, lower
from ep_ops.testing._fake_gpu import known_target
from ep_ops.testing._saved import saved_bytes
from ep_ops.testing._text import graph_lines, renumber_symbols
from ep_ops.testing._tracing import Call, aot_graphs, with_dynamo


@dataclasses.dataclass(frozen=True)
class Graphs:
    """The ``forward`` and ``backward`` graphs, as text; the latter is empty without gradients.

    ``saved_bytes`` is what backward keeps, parameters aside, or None if that depends on the routing.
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
    parts: list[list[str]] = []
    saved: list[int | None] = []

    def visit(graph: GraphModule, inputs: Sequence[object]) -> None:
        graphs = aot_graphs(graph, inputs)
        parts.extend(graph_lines(graphs))
        saved.append(saved_bytes(graphs, inputs))

    if stage == "lowered":
        lowered = lower(call, target, dynamic=dynamic)
        parts.extend(launch_lines(part.source) for part in lowered)
        saved.append(saved_bytes([part.traced for part in lowered], lowered[0].inputs))
    else:
        with_dynamo(call, visit, dynamic=dynamic)
    forward, backward, *_ = [*renumber_symbols(["".join(f"{line}\n" for line in lines) for lines in parts]), ""]
    return Graphs(forward, backward, *saved)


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

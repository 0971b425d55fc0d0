"""Assertions about how a call compiles."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch

from ep_ops._explain import isolated
from ep_ops.lowering.target import KNOWN
from ep_ops.testing._tracing import Call, aot_graphs


def assert_no_graph_break(fn: Callable[..., object], *args: object, kwargs: Mapping[str, object] | None = None) -> None:
    """Fail unless ``fn(*args, **kwargs)`` traces as one graph. Nothing runs."""
    from torch._dynamo import exc

    try:
        aot_graphs(Call(fn, args, kwargs or {}))
    except (exc.Unsupported, exc.UserError) as error:
        raise AssertionError(f"fn does not trace as one graph: {error}") from None


def assert_no_recompile(fn: Callable[..., object], calls: Iterable[Sequence[object]], *, dynamic: bool = False) -> None:
    """Run ``fn`` on each argument tuple in ``calls``, and fail if it recompiles, naming the guard.

    ``dynamic`` is as in ``torch.compile``.
    """
    from torch._dynamo import exc

    calls = list(calls)
    if len(calls) < 2 or not all(isinstance(args, (tuple, list)) for args in calls):
        raise ValueError("calls must hold two or more tuples of arguments, as in [(x1, ids1), (x2, ids2)].")
    compiled = torch.compile(isolated(Call(fn).fn), backend="aot_eager", fullgraph=True, dynamic=dynamic)
    first, *later = calls
    compiled(*first)
    for number, args in enumerate(later, 1):
        try:
            with torch._dynamo.config.patch(error_on_recompile=True):
                compiled(*args)
        except exc.RecompileError as error:
            raise AssertionError(f"calls[{number}] recompiles: {str(error).partition('triggered by ')[2]}") from None


def assert_no_host_read(fn: Callable[..., object], *args: object, kwargs: Mapping[str, object] | None = None) -> None:
    """Fail, naming the ops, if ``fn(*args, **kwargs)`` or its backward would wait for a GPU value. Nothing runs."""
    from ep_ops.testing._replay import host_reads

    if reads := host_reads(Call(fn, args, kwargs or {}), KNOWN["sm_90"]):
        is_dropless = any("exchange_reports" in read for read in reads)
        hint = " A dropless plan reads its sizes once; capacity_factor avoids that." if is_dropless else ""
        raise AssertionError(f"On a GPU, the host would wait for a value at: {', '.join(reads)}.{hint}")

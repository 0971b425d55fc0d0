"""The layer across ranks: plan, send the tokens, multiply them, and return the results.

With several chunks, chunk i is multiplied while chunk i + 1 is on its way out and chunk i - 1 on its way back. Backward
runs the steps in reverse, which is the same schedule. Exchanges keep their order under the compiler, and each chunk's
GEMMs lie between the finish that they read and the start that reads them, so no pass can move them out of the overlap.
"""

import functools
import operator

import torch
from torch import Tensor

from ep_ops._arguments import needs_grad
from ep_ops._backend import current_backend
from ep_ops._distributed.chunks import Chunk, PendingPlan, open_chunks
from ep_ops._distributed.collectives import Groups, copy_to_groups, sum_over_groups
from ep_ops._distributed.deferred import AnyPlan
from ep_ops._distributed.overlap import between_exchanges, delay_weight_gradients
from ep_ops._distributed.shared_parameters import summed_over
from ep_ops._experts import Function, LocalExperts
from ep_ops._ops.exchange import InFlight, finish, start
from ep_ops._ops.transforms import one_rank_only
from ep_ops._plan import Plan
from ep_ops.lowering.reference.rows import widen
from ep_ops.lowering.torch_private import compat
from ep_ops.meta.exchange import Payload, pack_header
from ep_ops.meta.formats import Format
from ep_ops.meta.operands import Operand


def run_with_exchange(
    plan: AnyPlan, experts: LocalExperts, x: Operand, topk_weights: Tensor, shared: Function | None
) -> tuple[Tensor, list[Plan]]:
    """The layer's result, and each chunk's plan."""
    one_rank_only(x.tensor, topk_weights)

    # Plan.
    chunks, lengths, header = _plan(plan, x.tensor, _agreed_fields(experts, x, topk_weights))
    payloads, count = _payloads(x, topk_weights, len(chunks), lengths), len(chunks)
    exporting = compat.is_exporting()  # an exported program may yet be trained
    parts = {"x": x.tensor, "weights": topk_weights}
    frozen = [name for name, part in parts.items() if not (exporting or needs_grad(part))]

    # Send the first two chunks, and run the shared expert meanwhile.
    # This is a tuple because after a graph break, a handle in an older list would be a result of the graph that
    # finishes it. Zeros would then be added to its gradient, which is a handle too, and is known by its memory.
    sent = tuple([_send(chunks[i], payloads[i], header, frozen) for i in range(min(count, 2))])
    extra = None if shared is None else between_exchanges(shared, x.tensor)

    # Multiply each chunk as it arrives, start its return exchange, and send the chunk after the next.
    returning: list[InFlight] = []
    plans: list[Plan] = []
    results: list[Tensor] = []
    for i in range(count):
        if i >= 2:
            results.append(finish(returning[i - 2]).x)
        sums, made = _receive_and_multiply(sent[i], chunks[i], experts, x.format, hold=i >= 2)
        plans.append(made)
        returning.append(start(made._exchange(current_backend()), Payload(sums), back=True, hold=i + 2 < count))
        if i + 2 < count:
            sent = (*sent, _send(chunks[i + 2], payloads[i + 2], header, frozen))

    # Return: wait for the last two chunks, and join the results.
    for i in range(max(count - 2, 0), count):
        results.append(finish(returning[i]).x)
    if count > 1 and lengths is None:  # each chunk held some routes of every token
        y = functools.reduce(operator.add, results[1:], widen(results[0])).to(x.tensor.dtype)
    else:
        y = torch.cat(results) if count > 1 else results[0]
    return y if extra is None else y + extra, plans


def _agreed_fields(experts: LocalExperts, x: Operand, topk_weights: Tensor) -> dict[str, object]:
    """What decides the size and the number of the exchanges, forward and backward. The ranks compare it."""
    recipe = experts.recipe
    fields: dict[str, object] = {
        "fp8": None if recipe is None or x.format is None else f"{recipe.name} in {x.format.element}",
        "the dtype of topk_weights": topk_weights.dtype,
        "whether x needs a gradient": needs_grad(x.tensor),
        "whether topk_weights needs a gradient": needs_grad(topk_weights),
        "whether the experts need gradients": needs_grad(*experts.parameters()),
    }
    if recipe is not None:  # the bytes that travel do not show it
        fields["the dtype of x"] = x.tensor.dtype
    return fields


def _plan(plan: AnyPlan, x: Tensor, fields: dict[str, object]) -> tuple[list[Chunk], list[int] | None, list[str]]:
    """The chunks and their lengths, as from :func:`open_chunks`, and the header that is still to be compared."""
    if isinstance(plan, Plan):
        return [Chunk(plan._exchange(current_backend()), plan)], None, pack_header("fused_moe", fields)
    header = plan.header("the experts", {"the width": x.shape[1], "the dtype": x.dtype, **fields})
    chunks, lengths = open_chunks(plan, header)
    first = chunks[0].plan
    return chunks, lengths, header if isinstance(first, PendingPlan) and first.report is not None else []


def _payloads(x: Operand, topk_weights: Tensor, count: int, lengths: list[int] | None) -> list[Payload]:
    scale = _to_e8m0(x.scale) if x.format is not None and x.format.pow2 and x.scale is not None else x.scale
    whole = Payload(x.tensor, topk_weights, x.data, scale)
    if count == 1 or lengths is None:
        return [whole] * count
    pieces = {name: part.split(lengths) for name, part in whole._asdict().items() if part is not None}
    return [Payload(**{name: split[i] for name, split in pieces.items()}) for i in range(count)]


def _send(chunk: Chunk, payload: Payload, header: list[str], frozen: list[str]) -> InFlight:
    if isinstance(chunk.plan, Plan):
        return start(chunk.exchange, payload, header, frozen=frozen)
    with_ids = Payload(payload.x, payload.weights, payload.data, payload.scale, chunk.plan.ids)
    return start(chunk.exchange, with_ids, header, frozen=frozen, report=chunk.plan.report)


def _receive_and_multiply(
    sent: InFlight, chunk: Chunk, experts: LocalExperts, fmt: Format | None, hold: bool
) -> tuple[Tensor, Plan]:
    """Each received token's weighted sum over this rank's experts, and the chunk's plan."""
    # This comes before the finish, so in backward the weights' gradients run while the tokens' gradient travels.
    delay, weights = None, (experts.w_in.tensor, experts.w_out.tensor)
    if needs_grad(sent.handle) and needs_grad(*weights) and not compat.is_exporting():
        delay = delay_weight_gradients(*weights)
    arrived, plan, frozen = finish(sent, hold=hold), chunk.plan, sent.contents.frozen
    if isinstance(plan, PendingPlan):
        plan = plan.complete(chunk.exchange, arrived.ids, arrived.identity)
    x = Operand(arrived.x.detach() if "x" in frozen else arrived.x)
    if fmt is not None:
        x = Operand(x.tensor, fmt, arrived.data, _from_e8m0(arrived.scale) if fmt.pow2 else arrived.scale)
    topk_weights = arrived.weights.detach() if "weights" in frozen else arrived.weights
    return multiply(plan, experts, x, topk_weights, borrowed=False, delay=delay), plan


def multiply(
    plan: Plan, experts: LocalExperts, x: Operand, topk_weights: Tensor, borrowed: bool, delay: Tensor | None = None
) -> Tensor:
    """The one-rank layer, summed over the ranks that hold the same tokens but other experts, or another part of F."""
    groups: Groups = (*plan._sum_groups, *experts.hidden_groups)
    layer = plan._layer
    if groups:
        x = Operand(copy_to_groups(x.tensor, groups, layer), x.format, x.data, x.scale)
        topk_weights = copy_to_groups(topk_weights, groups, layer)
    with summed_over(experts.activation, plan._sum_groups, layer=layer):
        y = experts.run(plan, x, topk_weights, borrowed, delay)
    return sum_over_groups(y, groups, layer)


def _to_e8m0(scale: Tensor) -> Tensor:
    """A power of two travels as its exponent, in one byte."""
    return (scale.view(torch.int32) >> 23).to(torch.uint8)


def _from_e8m0(exponents: Tensor) -> Tensor:
    # The top bit of the mantissa turns the two ends of the range into 2**-127 and NaN.
    bits = exponents.int()
    return (bits << 23 | ((bits == 0) | (bits == 255)).int() << 22).view(torch.float32)

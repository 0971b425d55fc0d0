"""A model, not a measurement: the bytes, memory and time of a training step's expert layers, on up to 1,024 ranks.

``python -m bench.scale --model deepseek-v3 --ranks 256 --fp8 blockwise``

Bytes are counted from every rank's expert ids, as the collective transport sends them, less its small headers.
Time assumes that links and GEMMs reach the given rates, that the busiest rank sets the pace of each stage, and that
chunks are equal, overlap perfectly and add no bytes. Memory is the experts' weights and gradients, what backward
keeps, and the largest exchange's buffers. Attention, routers, shared experts, optimizers, packing rows and summing
the gradients of copied experts are left out.
"""

import argparse
import dataclasses
import math
import zipfile
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bench import record_routing
from ep_ops.meta import formats, fp8_recipe, sizes, wire

MAX_RANKS = 1024
MAX_ROUTES = 2**25  # counted in one run, unless one layer has more: about two seconds


@dataclasses.dataclass(frozen=True)
class Model:
    """``layers`` layers of SwiGLU experts, and the ``tokens`` that each rank gives them in a step."""

    dim: int
    hidden: int
    experts: int
    top_k: int
    layers: int = 1
    tokens: int = 4096
    dtype: torch.dtype = torch.bfloat16
    fp8: str | None = None
    capacity_factor: float | None = None


MODELS = {  # only the layers that have experts
    "deepseek-v3": Model(7168, 2048, 256, 8, 58),
    "qwen3-235b": Model(4096, 1536, 128, 8, 94),
    "mixtral-8x7b": Model(4096, 14336, 8, 2, 32),
    "granite": Model(1024, 512, 32, 8, 24),
}


class Rates(NamedTuple):
    """Of one rank: bytes a second in each direction, FLOP a second, and the seconds that any all-to-all costs."""

    between: float
    inside: float
    gemm: float
    latency: float


class Pitches(NamedTuple):
    """The bytes of a row in each of a layer's messages. Only two levels send the ids ahead."""

    ids: int
    forward_out: int
    forward_back: int
    backward_out: int
    backward_back: int


@dataclasses.dataclass(frozen=True)
class Traffic:
    """One layer's rows. ``hops`` has a ``[source, destination]`` count for each all-to-all on the way out."""

    hops: list[Tensor]
    pitches: Pitches
    ranks_per_node: int
    routes: Tensor  # [W], that each rank's experts multiply
    dropped: int

    def on_link(self, rows: Tensor, between: bool) -> Tensor:
        """The part of a hop that goes between nodes, or to other ranks inside a node."""
        node = torch.arange(len(rows)) // self.ranks_per_node
        return (rows * ((node[:, None] != node) == between)).fill_diagonal_(0)

    def sent(self, between: bool) -> Tensor:
        """``[W]``: the bytes that each rank sends in a forward and a backward pass, between nodes or inside one."""
        rows, pitch = self.on_link(torch.stack(self.hops).sum(0), between), self.pitches
        out, back = pitch.ids + pitch.forward_out + pitch.backward_out, pitch.forward_back + pitch.backward_back
        return rows.sum(1) * out + rows.sum(0) * back


def _token_parts(model: Model) -> list[tuple[int, torch.dtype]]:
    """A token on its way out: its values, and their scales if they have any."""
    if model.fp8 is None:
        return [(model.dim, model.dtype)]
    fmt = fp8_recipe.activations(fp8_recipe.Recipe(model.fp8))
    scales = (formats.count(model.dim, fmt.columns), torch.uint8 if fmt.pow2 else torch.float32)
    return [(model.dim, torch.uint8), scales]


def _pitches(model: Model, two_levels: bool) -> Pitches:
    row, weights = (model.dim, model.dtype), (model.top_k, torch.float32)
    values, *scales = _token_parts(model)
    if two_levels:
        ids, out = wire.pitch([(model.top_k + 1, torch.int32)]), wire.pitch([values, weights, *scales])
    else:
        parts = [values, weights, *scales, (model.top_k, torch.int32)]
        ids, out = 0, wire.pitch(parts)
    return Pitches(ids, out, wire.pitch([row]), wire.pitch([row]), wire.pitch([row, weights]))


def _rows_to(targets: Tensor, size: int) -> Tensor:
    """How many rows of sorted ``targets [T, K]`` name each of ``size`` targets. -1 names none."""
    first = targets.diff(prepend=targets.new_full((len(targets), 1), -1)) != 0
    return torch.bincount(((targets + 1) * first).flatten(), minlength=size + 1)[1:]


def count(ids: Sequence[Tensor], model: Model, ranks_per_node: int) -> dict[str, Traffic]:
    """One layer's traffic, ``"flat"`` and in ``"two levels"``, from each rank's ``topk_ids [T, K]``.

    With more ranks than experts, rank r has a copy of expert ``r % E``, and tokens take the sets of copies in turn.
    In bounded mode ``model.tokens`` is ``max_tokens``.
    """
    world, nodes = len(ids), len(ids) // ranks_per_node
    local, copies = max(model.experts // world, 1), max(world // model.experts, 1)
    routes, to_rank, to_node = (torch.zeros(world, size, dtype=torch.int64) for size in (world, world, nodes))
    for source, chosen in enumerate(ids):
        chosen = torch.from_numpy(np.sort(chosen.int().numpy()))  # many times as fast as torch's, on short rows
        copy = (source + torch.arange(len(chosen), dtype=torch.int32)[:, None]) % copies
        targets = (chosen // local + copy * model.experts).where(chosen >= 0, -1)
        routes[source] = torch.bincount(targets.flatten() + 1, minlength=world + 1)[1:]
        to_rank[source], to_node[source] = _rows_to(targets, world), _rows_to(targets // ranks_per_node, nodes)
    kept = routes
    if model.capacity_factor is not None:
        capacity = sizes.route_capacity(model.capacity_factor, model.tokens, model.top_k, world)
        kept = routes.clamp(max=capacity)
        to_rank.fill_(sizes.token_capacity(capacity, model.tokens))
        to_node.fill_(min(model.tokens, ranks_per_node * capacity))
    # A token enters a node at the rank that has the same index there as its source has in its own node.
    sources = torch.arange(world)[:, None]
    entry = torch.arange(nodes) * ranks_per_node + sources % ranks_per_node
    between = torch.zeros_like(to_rank).scatter_(1, entry, to_node)
    inside = torch.zeros_like(to_rank).scatter_add_(0, entry.repeat_interleave(ranks_per_node, 1), to_rank)
    served = (ranks_per_node, kept.sum(0), int((routes - kept).sum()))
    return {
        "flat": Traffic([to_rank], _pitches(model, False), *served),
        "two levels": Traffic([between, inside], _pitches(model, True), *served),
    }


def seconds(traffic: Traffic, model: Model, rates: Rates, chunks: int) -> tuple[float, float, float]:
    """One layer's forward and backward pass: its exchanges alone, its GEMMs alone, and the two as they overlap."""

    def busiest(rows: Tensor, between: bool) -> float:
        rows = traffic.on_link(rows, between)
        return max(int(rows.sum(0).max()), int(rows.sum(1).max())) / (rates.between if between else rates.inside)

    per_byte = sum(max(busiest(rows, True), busiest(rows, False)) for rows in traffic.hops)
    fixed = len(traffic.hops) * rates.latency
    ids = traffic.pitches.ids * per_byte + fixed if traffic.pitches.ids else 0.0
    out, back, dy, dx = (pitch * per_byte + chunks * fixed for pitch in traffic.pitches[1:])
    gemm = 6 * int(traffic.routes.max()) * model.dim * model.hidden / rates.gemm
    # Rows going out and rows coming back share the link. Nothing hides the first chunk out, nor the last one back,
    # but for the weight gradient, which takes as long as the forward GEMMs.
    forward = max(out + back, gemm + (out + back) / chunks)
    backward = max(dy + dx, dy / chunks + gemm + max(gemm, dx / chunks))
    return ids + out + back + dy + dx, 3 * gemm, ids + forward + backward


def memory(traffic: Traffic, model: Model) -> tuple[int, Tensor, Tensor]:
    """One layer's bytes: a rank's weights and gradients; and for each rank, what backward keeps, and buffers."""
    world, itemsize = len(traffic.routes), model.dtype.itemsize
    weights = 2 * sizes.cdiv(model.experts, world) * 3 * model.dim * model.hidden * itemsize
    rows = traffic.routes
    if model.capacity_factor is not None:
        capacity = sizes.route_capacity(model.capacity_factor, model.tokens, model.top_k, world)
        rows = torch.full_like(rows, world * capacity)
    token = sum(width * dtype.itemsize for width, dtype in _token_parts(model))
    saved = traffic.hops[-1].sum(0) * token + rows * 2 * model.hidden * itemsize
    buffers = torch.stack([hop.sum(0) + hop.sum(1) for hop in traffic.hops]).sum(0) * max(traffic.pitches)
    return weights, saved, buffers


def recorded(path: str, model: Model) -> Tensor:
    """``[layers, tokens, K]`` from a file of expert ids. A fourth dimension, in front, is joined to the tokens."""
    try:
        with open(path, "rb") as file:
            ids = np.load(file)
            if not isinstance(ids, np.ndarray):
                ids = ids[ids.files[0] if len(ids.files) == 1 else "ids"]
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}. Give 'skewed', 'granite' or a file.") from None
    except KeyError:
        raise ValueError(f"{path} has the arrays {ids.files}; name the expert ids 'ids'.") from None
    except (ValueError, EOFError, zipfile.BadZipFile):
        ids = None
    if not isinstance(ids, np.ndarray):
        raise ValueError(f"{path} is not a NumPy array of numbers. Write it with numpy.save or numpy.savez.")
    if ids.dtype.kind not in "iu" or not 2 <= ids.ndim <= 4 or ids.size == 0:
        raise ValueError(
            f"{path} holds {ids.dtype} {list(ids.shape)}; it needs integers [tokens, K], [layers, tokens, K] or "
            "[texts, layers, tokens, K], and at least one token."
        )
    if ids.shape[-1] != model.top_k:
        raise ValueError(f"{path} has {ids.shape[-1]} experts a token, but --top-k is {model.top_k}.")
    if ids.min() < -1 or ids.max() >= model.experts:
        raise ValueError(
            f"{path} has ids from {ids.min()} to {ids.max()}, but --experts {model.experts} allows 0 to "
            f"{model.experts - 1}, and -1 for none."
        )
    texts = ids.reshape((1,) * (4 - ids.ndim) + ids.shape).astype(np.int32)
    return torch.from_numpy(texts).transpose(0, 1).flatten(1, 2)


def skewed(model: Model, skew: float, generator: torch.Generator) -> Tensor:
    """``[1, tokens, K]``: the n-th most popular expert has odds ``n ** -skew``, and lies on any rank."""
    odds = (1.0 + torch.randperm(model.experts, generator=generator)).double() ** -skew
    tokens = min(2**24 // model.experts, 2**16)
    return odds.expand(tokens, -1).multinomial(model.top_k, generator=generator).int()[None]


def project(pool: Tensor, model: Model, ranks: int, ranks_per_node: int, rates: Rates, chunks: int) -> list[str]:
    """The table. Each rank takes consecutive tokens of ``pool [layers, tokens, K]``, from a place of its own."""
    counted = max(min(MAX_ROUTES // (ranks * max(model.tokens * model.top_k, 16 * ranks)), len(pool), model.layers), 1)
    layers = []
    for index in range(counted):
        layer = pool[(2 * index + 1) * len(pool) // (2 * counted)]
        ring = layer.repeat(sizes.cdiv(model.tokens, len(layer)) + 1, 1)
        starts = (rank * len(layer) // ranks for rank in range(ranks))
        layers.append(count([ring[start : start + model.tokens] for start in starts], model, ranks_per_node))
    scale, columns = model.layers / counted, {}
    for name in ("flat", "two levels") if 1 < ranks_per_node < ranks else ("flat",):
        traffics = [layer[name] for layer in layers]
        figures: dict[str, float] = {}
        for between, link in ((True, "between nodes"), (False, "inside a node")):
            sent = scale * torch.stack([traffic.sent(between) for traffic in traffics]).sum(0).double() / 1e9
            figures |= {f"GB sent {link}, mean rank": float(sent.mean()), f"GB sent {link}, busiest": float(sent.max())}
        weights, saved, buffers = zip(*(memory(traffic, model) for traffic in traffics), strict=True)
        figures["GiB of weights and gradients"] = model.layers * weights[0] / 2**30
        figures["GiB kept for backward, busiest"] = scale * int(torch.stack(saved).sum(0).max()) / 2**30
        figures["GiB of exchange buffers, busiest"] = int(torch.stack(buffers).max()) / 2**30
        for each in dict.fromkeys((1, chunks)):
            exchange, gemms, step = 1e3 * scale * np.sum([seconds(t, model, rates, each) for t in traffics], axis=0)
            if each == 1:
                figures |= {"ms of exchange alone": exchange, "ms of GEMMs alone": gemms}
            figures[f"ms a step, chunks={each}"] = step
        columns[name] = figures
    routes = torch.stack([layer["flat"].routes for layer in layers]).double()
    dropped = sum(layer["flat"].dropped for layer in layers)
    return [
        f"Counted {counted} of {model.layers} layers. The busiest rank has "
        f"{routes.amax(1).sum() / routes.mean(1).sum().clamp(min=1e-9):.2f} x the mean's routes, and "
        f"{dropped / max(dropped + int(routes.sum()), 1):.1%} of routes are dropped.",
        "",
        f"{'modelled, for one rank':<36}" + "".join(f"{name:>14}" for name in columns),
        *(f"{row:<36}" + "".join(f"{column[row]:>14,.3f}" for column in columns.values()) for row in columns["flat"]),
    ]


def _within(kind: type, least: float, most: float = math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        value = kind(text)
        if not least <= value <= most or value == math.inf:
            allowed = f"{least} or more" if most == math.inf else f"{least} to {most}"
            raise argparse.ArgumentTypeError(f"it is {text}; use {allowed}")
        return value

    parse.__name__ = kind.__name__  # argparse names the type in its own error
    return parse


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m bench.scale", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )

    def add(flag: str, summary: str, default: object = None, **options: Any) -> None:
        suffix = "" if default is None else " (default: %(default)s)"
        parser.add_argument(flag, help=summary + suffix, default=default, **options)

    size, rate = _within(int, 1, 2**20), _within(float, 1e-6)
    add("--model", "the shapes that the next five flags change", "deepseek-v3", choices=MODELS)
    add("--dim", "model width", type=size)
    add("--hidden", "expert width", type=size)
    add("--experts", "experts a layer", type=_within(int, 1, sizes.MAX_EXPERTS))
    add("--top-k", "experts a token", type=_within(int, 1, sizes.MAX_TOP_K))
    add("--layers", "layers that have experts", type=size)
    add("--tokens", "tokens a rank in a step", Model.tokens, type=size)
    add("--dtype", "of tokens, weights and gradients", "bf16", choices=("bf16", "fp32"))
    add("--fp8", "the experts' FP8 recipe", choices=("rowwise", "blockwise", "mxfp8"))
    add("--capacity-factor", "bounded mode (default: dropless)", type=rate)
    add("--routing", "skewed; granite, as recorded; or a .npy or .npz of ids [layers, tokens, K]", "skewed")
    add("--skew", "the n-th expert's odds are n ** -skew, so 0 is uniform", 0.2, type=_within(float, 0, 8))
    add("--ranks", "W; above the number of experts, experts are copied", 64, type=_within(int, 1, MAX_RANKS))
    add("--ranks-per-node", "consecutive ranks share a node (default: 8, or all if fewer)", type=size)
    add("--chunks", "compared with one chunk", 4, type=size)
    add("--between", "GB/s of one rank to other nodes, each direction", 50.0, type=rate)
    add("--inside", "GB/s of one rank inside its node, each direction", 300.0, type=rate)
    add("--tflops", "TFLOP/s of one rank's GEMMs; --fp8 does not change it", 600.0, type=rate)
    add("--latency", "microseconds that any all-to-all costs", 20.0, type=_within(float, 0))
    return parser


def main(argv: list[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    given: dict[str, Any] = vars(args) | {"dtype": {"bf16": torch.bfloat16, "fp32": torch.float32}[args.dtype]}
    changes = {field.name: given[field.name] for field in dataclasses.fields(Model) if given[field.name] is not None}
    model = dataclasses.replace(MODELS[args.model], **changes)
    ranks, ranks_per_node = args.ranks, args.ranks_per_node or min(args.ranks, 8)
    if model.top_k > model.experts:
        parser.error(f"--top-k {model.top_k} is more than --experts {model.experts}.")
    if ranks % ranks_per_node:
        parser.error(f"--ranks-per-node {ranks_per_node} does not divide --ranks {ranks}.")
    if model.experts % ranks and ranks % model.experts:
        parser.error(f"--ranks {ranks} must divide --experts {model.experts}, or be a multiple of it.")
    if args.routing == "granite" and model.experts != record_routing.NUM_EXPERTS:
        parser.error(f"--routing granite has 32 experts, but the model has {model.experts}. Use --model granite.")
    try:
        if args.routing == "skewed":
            pool = skewed(model, args.skew, torch.Generator().manual_seed(0))
        else:
            pool = recorded(str(record_routing.PATH) if args.routing == "granite" else args.routing, model)
    except ValueError as error:
        parser.error(str(error))
    rates = Rates(args.between * 1e9, args.inside * 1e9, args.tflops * 1e12, args.latency * 1e-6)
    mode = "dropless" if model.capacity_factor is None else f"capacity factor {model.capacity_factor:g}"
    copies = f", {ranks // model.experts} copies of each expert" if ranks > model.experts else ""
    print(
        "A MODEL, NOT A MEASUREMENT: the expert layers of one training step. --help lists what it assumes.",
        f"D={model.dim} F={model.hidden}, top {model.top_k} of {model.experts}, {model.tokens} tokens a rank, "
        f"{args.dtype}{f' with {model.fp8} FP8' if model.fp8 else ''}, {mode}, "
        f"routing: {f'skewed by {args.skew:g}' if args.routing == 'skewed' else args.routing}",
        f"{ranks} ranks, {ranks_per_node} a node{copies}; {args.between:g} GB/s between nodes, {args.inside:g} GB/s "
        f"inside, {args.latency:g} us an all-to-all, {args.tflops:g} TFLOP/s",
        *project(pool, model, ranks, ranks_per_node, rates, args.chunks),
        sep="\n",
    )


if __name__ == "__main__":
    main()

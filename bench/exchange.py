"""Dispatch plus combine across ranks, on both transports, against permute + ``all_to_all_single`` + unpermute.

``python -m bench.exchange [--ranks N] [--quick]``. Every contender works out its indices before the clock starts.
"""

import argparse
import functools
import json
import pathlib
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import ep_ops
from ep_ops.cli.ranks import run_on_ranks

EXPERTS, TOP_K = 32, 8
PEER = "permute + all_to_all_single + unpermute"
UNGROUPED_PEER = "the same, rows not grouped by expert"


class Permuted:
    """The usual exchange, one row a route, in the fastest torch calls that do each step."""

    def __init__(self, ids: Tensor, *, grouped: bool) -> None:
        ranks, order = dist.get_world_size(), ids.flatten().argsort(stable=True)
        self.token_of_row, self.row_of_route = order // TOP_K, order.argsort().view_as(ids)
        sent = torch.bincount(ids.flatten(), minlength=EXPERTS)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent)
        self.sent, self.received = (counts.view(ranks, -1).sum(1).tolist() for counts in (sent, received))
        # Rows arrive by source and then by expert. A grouped GEMM needs them by expert.
        expert_of_row = torch.arange(EXPERTS // ranks, device=ids.device).repeat(ranks).repeat_interleave(received)
        self.grouped, self.by_expert = grouped, expert_of_row.argsort(stable=True)
        self.by_source = self.by_expert.argsort()

    def dispatch(self, x: Tensor) -> Tensor:
        rows = x.new_empty(sum(self.received), x.shape[1])
        dist.all_to_all_single(rows, x.index_select(0, self.token_of_row), self.received, self.sent)
        return rows.index_select(0, self.by_expert) if self.grouped else rows

    def combine(self, rows: Tensor, weights: Tensor) -> Tensor:
        back = rows.new_empty(sum(self.sent), rows.shape[1])
        rows = rows.index_select(0, self.by_source) if self.grouped else rows
        dist.all_to_all_single(back, rows, self.sent, self.received)
        return F.embedding_bag(self.row_of_route, back, mode="sum", per_sample_weights=weights.to(rows.dtype))

    def round_trip(self, x: Tensor, weights: Tensor) -> Tensor:
        return self.combine(self.dispatch(x), weights)


def _round_trip(plan: ep_ops.Plan, x: Tensor, weights: Tensor) -> Tensor:
    return ep_ops.combine(ep_ops.dispatch(x, plan), plan, weights)


def _slowest_rank_ms(step: Callable[[], Tensor], device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    dist.barrier()
    wait()
    start = time.perf_counter()
    step()
    wait()
    elapsed = torch.tensor(time.perf_counter() - start, device=device)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return 1000 * elapsed.item()


def _measure(device: torch.device, tokens: int, dim: int, repeats: int) -> list[dict[str, Any]]:
    torch.manual_seed(dist.get_rank())
    weights, ids = torch.randn(tokens, EXPERTS, device=device).softmax(1).topk(TOP_K)
    x = torch.randn(tokens, dim, device=device).bfloat16()
    peer = Permuted(ids, grouped=True)
    contenders = {PEER: peer.round_trip, UNGROUPED_PEER: Permuted(ids, grouped=False).round_trip}
    for transport in ("collective", "one_sided"):
        plan = ep_ops.make_plan(ids, EXPERTS, group=dist.group.WORLD, transport=transport)
        torch.testing.assert_close(ep_ops.dispatch(x, plan), peer.dispatch(x), rtol=0, atol=0)
        contenders[f"ep_ops {transport}"] = functools.partial(_round_trip, plan)
    want = x.float() * weights.sum(1, keepdim=True)
    for contender in contenders.values():
        torch.testing.assert_close(contender(x, weights).float(), want, rtol=2e-2, atol=1e-6)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):  # in turns, so that a noisy spell costs every contender alike
        for name, contender in contenders.items():
            times[name].append(_slowest_rank_ms(functools.partial(contender, x, weights), device))
    case = f"W={dist.get_world_size()} T={tokens} D={dim} top {TOP_K} of {EXPERTS} bf16 {device.type}"
    return [
        {"case": case, "tokens": tokens, "contender": name, "ms": statistics.median(each)}
        for name, each in times.items()
    ]


def _rank_main(device: torch.device, quick: bool, path: str) -> int:
    shapes = [(64, 64, 2)] if quick else [(2048, 2048, 9), (16, 2048, 101)]
    results = [row for shape in shapes for row in _measure(device, *shape)]
    if dist.get_rank() == 0:
        pathlib.Path(path).write_text(json.dumps(results))
    return 0


def run(ranks: int = 2, quick: bool = False) -> list[dict[str, Any]]:
    """The median time of the slowest rank, for each case and contender. It uses GPUs if there is one for each rank."""
    if ranks < 2 or EXPERTS % ranks:
        raise ValueError(f"ranks is {ranks}; use 2, 4, 8, 16 or 32.")
    kind = "cuda" if torch.cuda.device_count() >= ranks else "cpu"
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "results.json")
        if run_on_ranks(ranks, kind, _rank_main, quick, str(path)):
            raise RuntimeError("A rank of the exchange benchmark failed; its error is above.")
        results: list[dict[str, Any]] = json.loads(path.read_text())
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--quick", action="store_true", help="one tiny case, to see that it runs")
    args = parser.parse_args()
    results = run(args.ranks, args.quick)
    peers = {row["case"]: row["ms"] for row in results if row["contender"] == PEER}
    for row in results:
        print(f"{row['case']:<44}{row['contender']:<42}{row['ms']:>9.2f} ms{peers[row['case']] / row['ms']:>7.2f}x")


if __name__ == "__main__":
    main()

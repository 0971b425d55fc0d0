"""Starts ranks on this machine, or joins the ones that torchrun started."""

import contextlib
import datetime
import logging
import multiprocessing
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from ep_ops.cli import UsageError

_TIMEOUT = datetime.timedelta(minutes=10)  # one rank may compile while the others wait


def given_world() -> int | None:
    """The number of ranks that torchrun started, if it did."""
    return int(os.environ["WORLD_SIZE"]) if "RANK" in os.environ and "WORLD_SIZE" in os.environ else None


def device_type(requested: str) -> str:
    if requested == "cuda" and not torch.cuda.is_available():
        raise UsageError("--device cuda needs a GPU, and torch finds none.")
    return requested if requested != "auto" else "cuda" if torch.cuda.is_available() else "cpu"


def run_on_ranks(world: int, kind: str, function: Callable[..., int], *args: Any) -> int:
    """``function(device, *args)`` on each of ``world`` ranks; the exit status. One rank needs no process group."""
    here = world if given_world() is None else int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if kind == "cuda" and here > torch.cuda.device_count():
        raise UsageError(f"{here} ranks need a GPU each, and this machine has {torch.cuda.device_count()}.")
    if world == 1:
        return function(torch.device(kind), *args)
    if given_world() is not None:
        with _joined(kind, int(os.environ.get("LOCAL_RANK", "0"))) as device:
            return function(device, *args)
    return _spawn(world, kind, function, args)


@contextlib.contextmanager
def _joined(kind: str, local_rank: int, **rendezvous: Any) -> Iterator[torch.device]:
    device = torch.device("cuda", local_rank) if kind == "cuda" else torch.device("cpu")
    if kind == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if kind == "cuda" else "gloo", timeout=_TIMEOUT, **rendezvous)
    yield device
    dist.barrier()
    dist.destroy_process_group()


def _spawn(world: int, kind: str, function: Callable[..., int], args: tuple[Any, ...]) -> int:
    threads = max(torch.get_num_threads() // world, 1)
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)  # it would list each rank that it ends
    with tempfile.TemporaryDirectory() as folder:
        setup = (world, threads, kind, f"file://{folder}/store", function, args)
        ranks = mp.start_processes(_rank_main, setup, world, join=False)
        try:
            while not ranks.join():
                pass
        except mp.ProcessExitedException as error:
            if error.signal_name:
                print(f"ep_ops: rank {error.error_index} was ended by {error.signal_name}.", file=sys.stderr)
            return max(error.exit_code, 1)
        except mp.ProcessRaisedException as error:
            print(error, file=sys.stderr)
            return 1
        finally:
            for process in ranks.processes:  # they are still running after a Ctrl-C
                process.kill()
    return 0


def _rank_main(
    rank: int, world: int, threads: int, kind: str, store: str, function: Callable[..., int], args: tuple[Any, ...]
) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(threads)
    with _joined(kind, rank, init_method=store, rank=rank, world_size=world) as device:
        status = function(device, *args)
    sys.exit(status)


def _exit_with_parent() -> None:
    # Otherwise a killed job's ranks could train on, and write checkpoints under the job that resumes it. torch ends
    # them only on Linux, and only once they have finished importing.
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)

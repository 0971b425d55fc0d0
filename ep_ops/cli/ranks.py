"""Starts ranks on this machine, or joins the ones that torchrun started."""

import atexit
import contextlib
import datetime
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NoReturn, TypeVarTuple

import torch
import torch.distributed as dist

from ep_ops._backend import current_backend
from ep_ops.cli import JobError, UsageError, as_job_error
from ep_ops.lowering.torch_private.patches import use_one_gloo_thread

Args = TypeVarTuple("Args")

_TIMEOUT = datetime.timedelta(minutes=10)  # one rank may compile while the others wait
_GRACE = 0.5  # seconds to wait for a rank's death to show, after another rank has reported an error


def is_given() -> bool:
    """Whether torchrun, or another launcher, started this process as a rank."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def given_world() -> int | None:
    """The number of ranks that such a launcher started, or None."""
    world = _number("WORLD_SIZE", 1)
    if not is_given():
        return None
    _number("RANK", 0, world - 1)
    return world


def local_ranks(world: int) -> int:
    """How many of ``world`` ranks run on this machine."""
    return world if given_world() is None else _number("LOCAL_WORLD_SIZE", 1, world)


def rank() -> int:
    """This process's rank. A job of one rank has no process group."""
    return dist.get_rank() if dist.is_initialized() else 0


def say(line: str) -> None:
    """Print ``line`` on the first rank."""
    if rank() == 0:
        encoding = sys.stdout.encoding or "utf-8"  # it may lack a letter of a file's name
        print(line.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def _number(variable: str, least: int, most: int = 2**31 - 1) -> int:
    """An environment variable's value, or ``least`` if it is not set."""
    text = os.environ.get(variable, str(least))
    with contextlib.suppress(ValueError):
        if least <= int(text) <= most:
            return int(text)
    raise UsageError(f"{variable} is {text!r}; it must be a whole number from {least} to {most}.")


def device_type(requested: str) -> str:
    if requested == "cuda" and not torch.cuda.is_available():
        raise UsageError("--device cuda needs a GPU, and torch finds none.")
    return requested if requested != "auto" else "cuda" if torch.cuda.is_available() else "cpu"


def run_on_ranks(world: int, kind: str, function: Callable[[torch.device, *Args], int], *args: *Args) -> int:
    """``function(device, *args)`` on each of ``world`` ranks; the exit status. One rank needs no process group."""
    here = local_ranks(world)
    try:
        current_backend()
    except ValueError as error:
        raise UsageError(str(error)) from None
    if kind == "cuda" and here > torch.cuda.device_count():
        raise UsageError(f"{here} ranks need a GPU each, and this machine has {torch.cuda.device_count()}.")
    if world == 1:
        return function(torch.device(kind), *args)
    if given_world() is not None:
        devices = torch.cuda.device_count() if kind == "cuda" else world
        with _joined(kind, _number("LOCAL_RANK", 0, devices - 1)) as device:
            return function(device, *args)
    return _spawn(world, kind, function, args)


def leave(status: int) -> NoReturn:
    """End a rank's process after its exit handlers, without shutting Python down.

    DTensor's caches keep a destroyed group's threads alive. If one frees a tensor during that shutdown, Python ends the
    thread as it asks for the GIL, and C++ aborts the process.
    """
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(BrokenPipeError):
            print(end="", file=stream, flush=True)
    os._exit(status)


@contextlib.contextmanager
def _joined(kind: str, local_rank: int, store: str | None = None, world: int = -1) -> Iterator[torch.device]:
    """Join the ranks that meet at ``store``, or else those that the environment describes."""
    device = torch.device("cuda", local_rank) if kind == "cuda" else torch.device("cpu")
    if kind == "cuda":
        torch.cuda.set_device(device)
    use_one_gloo_thread()
    backend, own_rank = "nccl" if kind == "cuda" else "gloo", local_rank if store else -1  # -1: from the environment
    try:
        dist.init_process_group(backend, init_method=store, timeout=_TIMEOUT, world_size=world, rank=own_rank)
    except (RuntimeError, ValueError) as error:
        names = ("GLOO_SOCKET_IFNAME",) if store else ("MASTER_ADDR", "MASTER_PORT", "GLOO_SOCKET_IFNAME")
        settings = ", ".join(f"{name}={os.environ.get(name, '')!r}" for name in names)
        raise JobError(f"the ranks cannot connect with {settings}: {error}") from None
    yield device
    dist.barrier()
    dist.destroy_process_group()


def _spawn(world: int, kind: str, function: Callable[[torch.device, *Args], int], args: tuple[*Args]) -> int:
    context, threads = multiprocessing.get_context("spawn"), max(torch.get_num_threads() // world, 1)
    processes: list[BaseProcess] = []
    pipes: list[Connection] = []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(world):
                ours, theirs = context.Pipe()
                setup = (rank, world, threads, kind, f"file://{folder}/store", theirs)
                process = context.Process(target=_rank_main, args=setup)
                process.start()
                theirs.close()
                processes.append(process)
                pipes.append(ours)
            # Not as the process's arguments: start() would wait for ever to hand a long text to a rank that has died.
            for pipe in pipes:
                with contextlib.suppress(ConnectionError):
                    pipe.send((function, args))
            return _wait(processes, pipes)
        finally:
            for started in processes:
                started.kill()
            for started in processes:
                started.join()


def _wait(processes: list[BaseProcess], pipes: list[Connection]) -> int:
    """Each rank answers once: with its exit status, a ``JobError`` or a traceback. Silence means that it died."""
    statuses, waiting = [], list(pipes)
    while waiting:
        ready = wait(waiting)
        rank = next(rank for rank, pipe in enumerate(pipes) if pipe in ready)
        waiting.remove(pipes[rank])
        try:
            answer = pipes[rank].recv()
        except (EOFError, OSError):
            raise _death(rank, processes[rank]) from None
        if isinstance(answer, int):
            statuses.append(answer)
            continue
        # A rank's death breaks the others' exchanges, and one of them may report that first.
        sentinels = {processes[peer].sentinel: peer for peer, pipe in enumerate(pipes) if pipe in waiting}
        dead = wait(sentinels, _GRACE)
        for sentinel, peer in sentinels.items():
            if sentinel in dead:
                raise _death(peer, processes[peer])
        if isinstance(answer, JobError):
            raise answer
        print(f"rank {rank}: {answer}", end="", file=sys.stderr)
        return 1
    for rank, process in enumerate(processes):
        process.join()
        if process.exitcode != 0:
            raise _death(rank, process)
    return max(statuses)


def _death(rank: int, process: BaseProcess) -> JobError:
    process.join()
    code = process.exitcode or 0
    if code >= 0:
        return JobError(f"rank {rank} exited with status {code} before the job was done.")
    name = {each.value: each.name for each in signal.Signals}.get(-code, f"signal {-code}")
    hint = ", which is also how the system answers a lack of memory" if name == "SIGKILL" else ""
    return JobError(f"rank {rank} was ended by {name}{hint}.")


def _rank_main(rank: int, world: int, threads: int, kind: str, store: str, pipe: Connection) -> None:
    watcher = threading.Thread(target=_exit_with_parent, daemon=True)
    watcher.start()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C reaches every rank, and only the parent answers it
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(threads)
    try:
        function, args = pipe.recv()
        with _joined(kind, rank, store, world) as device:
            status = function(device, *args)
    except Exception as error:
        with contextlib.suppress(ConnectionError):
            pipe.send(as_job_error(error) or traceback.format_exc())
        watcher.join()  # until the parent ends this rank: leaving would fail the others too, and hide the cause
    else:
        pipe.send(status)
        leave(0)


def _exit_with_parent() -> None:
    # Otherwise a killed job's ranks would train on, and write checkpoints under the job that resumes it.
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)

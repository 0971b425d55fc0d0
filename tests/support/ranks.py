"""Runs a function on several real processes, on loopback. A failure or a hang on any rank ends them all."""

import contextlib
import datetime
import faulthandler
import functools
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import pathlib
import pickle
import sys
import tempfile
import time
import traceback
import warnings
from unittest import mock

import torch
import torch._inductor.config
import torch.distributed as dist

from ep_ops.lowering.torch_private.patches import use_one_gloo_thread

# Ranks fork from a server that has already imported all this, so they start in milliseconds.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["ep_ops", "pytest", "torch.distributed.fsdp", "transformers.modeling_utils", __name__, "tests.support.warm"]
)
_ENVIRONMENT = dict(os.environ)

TRANSPORTS = ("collective", "one_sided")


class RankFailure(AssertionError):
    pass


def run_ranks(world, function, *args, timeout=300, group_timeout=120, may_die=(), forked=True):
    """``[function(rank, *args) for each rank]``. Ranks in ``may_die`` may exit without a result, which gives None.

    Ranks that use a GPU cannot be ``forked``.
    """
    context = _context if forked else multiprocessing.get_context("spawn")
    if forked:
        _start_server()
    with tempfile.TemporaryDirectory() as folder:
        pipes = [context.Pipe(duplex=False) for _ in range(world)]
        setup = (world, f"file://{folder}/store", group_timeout, dict(os.environ))
        processes = [
            context.Process(target=_rank_main, args=(rank, *setup, pipes[rank][1], function, args), daemon=False)
            for rank in range(world)
        ]
        try:
            for process, (_, writer) in zip(processes, pipes, strict=True):
                process.start()
                writer.close()
            return _collect([reader for reader, _ in pipes], processes, time.monotonic() + timeout, may_die)
        finally:
            for process in processes:
                if process.pid is not None:
                    process.kill()
                    process.join()


@functools.cache
def _start_server():
    """It outlives the test that starts it, so it must not take that test's folder or environment."""
    with contextlib.chdir(pathlib.Path(__file__).parents[2]), mock.patch.dict(os.environ, _ENVIRONMENT, clear=True):
        multiprocessing.forkserver.ensure_running()


def _collect(readers, processes, deadline, may_die):
    results, waiting = [None] * len(readers), list(readers)
    while waiting:
        ready = multiprocessing.connection.wait(waiting, max(deadline - time.monotonic(), 0))
        if not ready:
            raise RankFailure(f"ranks {[readers.index(reader) for reader in waiting]} hang")
        for reader in ready:
            rank = readers.index(reader)
            waiting.remove(reader)
            try:
                failure, results[rank] = pickle.loads(reader.recv_bytes())
            except EOFError:
                processes[rank].join()
                failure = None if rank in may_die else f"the process died with status {processes[rank].exitcode}"
            if failure:
                raise RankFailure(f"rank {rank}: {failure}")
    return results


def _rank_main(rank, world, store, group_timeout, environment, writer, function, args):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    faulthandler.enable(sys.__stderr__)
    use_one_gloo_thread()
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    warnings.filterwarnings("error", module="ep_ops")
    try:
        timeout = datetime.timedelta(seconds=group_timeout)
        dist.init_process_group("gloo", init_method=store, rank=rank, world_size=world, timeout=timeout)
        outcome = None, function(rank, *args)
    except BaseException:
        outcome = traceback.format_exc(), None
    writer.send_bytes(pickle.dumps(outcome))
    time.sleep(group_timeout)  # stay connected until every rank is done; the parent ends this process

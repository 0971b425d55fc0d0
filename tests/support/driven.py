"""Ranks that stay up and do as the test's process tells them, so that it alone draws and shrinks."""

import concurrent.futures
import faulthandler
import multiprocessing
import sys
import tempfile

from tests.support.ranks import run_ranks

PATIENCE = 120  # seconds for one call, after which a rank prints its stack and exits


class DrivenRanks:
    """Each rank holds one object. A failure or a hang on any ends them all, and the next ``make`` starts new ones.

    ``prepare`` runs on each rank as it starts.
    """

    def __init__(self, world, prepare=None):
        self.world, self.prepare, self._job = world, prepare, None

    def make(self, factory, *args):
        """Replace each rank's object with ``factory(folder, *args)``. The ranks share that temporary folder."""
        if self._job is None:
            self._start()
        self._send(factory, (self._folder.name, *args))

    def call(self, method, *args):
        self._send(method, args)

    def close(self):
        """End the ranks, and raise the failure of one if there was any."""
        job, self._job = self._job, None
        if job is None:
            return
        try:
            for pipe in self._pipes:
                pipe.close()
            job.result()
        finally:
            self._folder.cleanup()

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, theirs = zip(*(multiprocessing.Pipe() for _ in range(self.world)), strict=True)
        threads = concurrent.futures.ThreadPoolExecutor(1)
        self._job = threads.submit(run_ranks, self.world, _serve, theirs, self.prepare, timeout=24 * 3600)
        self._job.add_done_callback(lambda _: [pipe.close() for pipe in theirs])  # which wakes _send
        threads.shutdown(wait=False)

    def _send(self, *command):
        try:
            for pipe in self._pipes:
                pipe.send(command)
            for pipe in self._pipes:
                pipe.recv()
            return
        except (EOFError, OSError):
            pass
        self.close()
        raise AssertionError("the ranks ended without an answer")


def _serve(rank, pipes, prepare):
    if prepare is not None:
        prepare()
    held = None
    while True:
        try:
            what, args = pipes[rank].recv()
        except EOFError:
            return
        faulthandler.dump_traceback_later(PATIENCE, exit=True, file=sys.__stderr__)
        if isinstance(what, str):
            getattr(held, what)(*args)
        else:
            held = what(*args)
        faulthandler.cancel_dump_traceback_later()
        pipes[rank].send(None)

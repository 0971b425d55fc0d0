"""Two hosts on one Linux machine: two network namespaces, joined by a veth pair, each with its own ``torchrun``.

It needs root, iproute2 and util-linux, and leaves the machine's own network as it is::

    with two_hosts() as hosts:
        hosts.link.limit(50e6)
        results = hosts.call(2, function)  # function(rank) on 2 hosts of 2 ranks
"""

import contextlib
import dataclasses
import datetime
import importlib
import itertools
import json
import os
import pathlib
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from ep_ops.cli.ranks import leave
from ep_ops.parallel import use_one_gloo_thread

ROOT = pathlib.Path(__file__).parents[1]
_DEVICE = "veth0"
_ADDRESSES = ("192.0.2.1", "192.0.2.2")  # reserved for documentation, and known only inside the namespaces


class HostsError(RuntimeError):
    """The hosts cannot be made, or a job on them failed."""


def _run(command: str) -> str:
    done = subprocess.run(command.split(), capture_output=True, text=True)
    if done.returncode:
        raise HostsError(
            f"`{command}` failed: {done.stderr.strip()}\nTwo hosts need CAP_SYS_ADMIN and CAP_NET_ADMIN, which a "
            "container may withhold, and a kernel with veth and tbf."
        )
    return done.stdout


@dataclasses.dataclass(frozen=True)
class Link:
    """The link between the hosts. Ranks can use it too."""

    namespaces: tuple[str, str]

    def limit(self, bytes_per_second: float | None) -> None:
        """Set the rate of each direction. None lifts the limit."""
        queue = "pfifo"
        if bytes_per_second is not None:
            if not 1e3 <= bytes_per_second <= 1e11:
                raise ValueError(f"bytes_per_second is {bytes_per_second}; use 1e3 to 1e11, or None for no limit.")
            # A bucket that holds TCP's 64 KiB packets saves cutting them up. A larger one would save up idle time.
            burst = max(2**17, int(bytes_per_second / 1000))
            queue = f"tbf rate {int(8 * bytes_per_second)}bit burst {burst} latency 20ms"
        for name in self.namespaces:
            _run(f"tc -n {name} qdisc replace dev {_DEVICE} root {queue}")

    def sent(self) -> list[int]:
        """The bytes that each host has sent so far, with TCP's headers and acknowledgements."""
        shown = (json.loads(_run(f"ip -n {name} -json -stats link show dev {_DEVICE}")) for name in self.namespaces)
        return [device["stats64"]["tx"]["bytes"] for (device,) in shown]


class Hosts:
    """Runs jobs on both hosts. Host 0 has the first half of the ranks."""

    def __init__(self, link: Link, folder: pathlib.Path) -> None:
        self.link, self._folder, self._ports = link, folder, itertools.count(29500)

    def torchrun(self, ranks_per_host: int, *arguments: str, timeout: float = 300, check: bool = True) -> list[str]:
        """Run ``torchrun *arguments`` on both hosts, and return what each printed. With ``check``, failure raises."""
        port, agents = next(self._ports), []
        logs = [self._folder / f"{port}-{host}.log" for host in range(2)]
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"GLOO_SOCKET_IFNAME": _DEVICE, "OMP_NUM_THREADS": "1", "PYTHONPATH": path}
        try:
            for host, name in enumerate(self.link.namespaces):
                # ep_ops tells hosts apart by name. With one name they would share memory, and bypass the link.
                command = ["ip", "netns", "exec", name, "unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"']
                command += [name, sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={host}"]
                command += [f"--nproc-per-node={ranks_per_host}", f"--master-addr={_ADDRESSES[0]}"]
                command += [f"--master-port={port}", f"--log-dir={self._folder}", *arguments]
                with logs[host].open("w") as log:
                    agents.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
            deadline, ended = time.monotonic() + timeout, False
            while not ended and time.monotonic() < deadline:
                time.sleep(0.1)
                statuses = [agent.poll() for agent in agents]
                ended = None not in statuses
                if any(statuses):
                    # A torchrun whose ranks are done would wait five minutes for the one that failed.
                    ranks = {pid for name in self.link.namespaces for pid in _pids(name)} - {a.pid for a in agents}
                    ended = ended or check or not ranks
        finally:
            for agent in agents:
                agent.kill()
                agent.wait()
            for name in self.link.namespaces:
                _end_processes(name)
        outputs = [log.read_text(errors="replace") for log in logs]
        if not ended or (check and any(statuses)):
            tails = "".join(f"\n--- host {host} ---\n{output[-6000:]}" for host, output in enumerate(outputs))
            raise HostsError(f"The job {'failed' if ended else f'did not end within {timeout:g} s'}.{tails}")
        return outputs

    def call(
        self, ranks_per_host: int, function: Callable[..., Any], *args: Any, group_timeout: float = 120, **options: Any
    ) -> list[Any]:
        """``[function(rank, *args) for each rank]``, in a gloo group. ``options`` are those of :meth:`torchrun`.

        The function must be at the top level of a module. With ``check=False``, a rank that fails gives None.
        """
        folder = pathlib.Path(tempfile.mkdtemp(dir=self._folder))
        spec = sys.modules[function.__module__].__spec__  # under `python -m`, it has the name that imports
        module = function.__module__ if spec is None else spec.name
        (folder / "job").write_bytes(pickle.dumps((module, function.__name__, args, group_timeout)))
        self.torchrun(ranks_per_host, "-m", "bench.hosts", str(folder), **options)
        results = [folder / str(rank) for rank in range(2 * ranks_per_host)]
        return [pickle.loads(result.read_bytes()) if result.exists() else None for result in results]


def _pids(namespace: str) -> list[int]:
    return [int(pid) for pid in _run(f"ip netns pids {namespace}").split()]


def _end_processes(namespace: str) -> None:
    """Only this module starts processes there. torchrun gives each rank a session, so no process group holds them."""
    while pids := _pids(namespace):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.05)


@contextlib.contextmanager
def two_hosts() -> Iterator[Hosts]:
    """Two new hosts on an unlimited link. They and their processes go at the end, after Ctrl-C and SIGTERM too."""
    if missing := [tool for tool in ("ip", "tc", "unshare", "hostname") if shutil.which(tool) is None]:
        raise HostsError(f"Two hosts need Linux with iproute2 and util-linux, but PATH has no {', '.join(missing)}.")
    if os.geteuid() != 0:
        raise HostsError("Two hosts need root, to make network namespaces. Run this with sudo, or in a container.")
    prefix = f"ep-ops-{uuid.uuid4().hex[:8]}"
    first, second = names = (f"{prefix}-0", f"{prefix}-1")
    with contextlib.ExitStack() as cleanup:
        with contextlib.suppress(ValueError):  # only the main thread can set a handler
            cleanup.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        for name in names:
            _run(f"ip netns add {name}")
            cleanup.callback(_run, f"ip netns delete {name}")
        _run(f"ip -n {first} link add name {_DEVICE} type veth peer name {_DEVICE} netns {second}")
        for name, address in zip(names, _ADDRESSES, strict=True):
            _run(f"ip -n {name} address add {address}/24 dev {_DEVICE}")
            _run(f"ip -n {name} link set dev {_DEVICE} up")
            _run(f"ip -n {name} link set dev lo up")  # what a host sends to its own address goes over loopback
        yield Hosts(Link(names), pathlib.Path(cleanup.enter_context(tempfile.TemporaryDirectory())))


def _rank_main(folder: pathlib.Path) -> None:
    module, name, args, group_timeout = pickle.loads((folder / "job").read_bytes())
    function = getattr(importlib.import_module(module), name)
    use_one_gloo_thread()
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=group_timeout))
    rank = dist.get_rank()
    (folder / str(rank)).write_bytes(pickle.dumps(function(rank, *args)))
    with contextlib.suppress(RuntimeError):  # a peer's death is that peer's failure
        dist.barrier()
    dist.destroy_process_group()
    leave(0)


if __name__ == "__main__":
    _rank_main(pathlib.Path(sys.argv[1]))

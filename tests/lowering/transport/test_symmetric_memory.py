"""The GPU provider, on a stand-in for torch's symmetric memory: mapped files, and gloo for the barrier."""

import contextlib
import inspect
import itertools
import sys
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem

import ep_ops
from ep_ops._distributed.exchange import send
from ep_ops.lowering import values
from ep_ops.lowering.transport.one_sided import pool, symmetric_memory
from tests.lowering.transport.traffic import Traffic, usage
from tests.support.oracle import composed, fused, make_case
from tests.support.ranks import run_ranks


class StandIn:
    def __init__(self, folder):
        self.folder, self.blocks, self.timeouts = folder, itertools.count(), set()
        self._SymmetricMemory = self
        self.get_backend = mock.Mock(return_value="CUDA")
        self.capturing = mock.Mock(return_value=False)
        self.stream = mock.Mock()

    def _map(self, rank, size):
        return torch.from_file(f"{self.folder}/{self.block}-{rank}", shared=True, size=size, dtype=torch.uint8)

    def empty_strided_p2p(self, size, stride, dtype, device):
        self.block = next(self.blocks)
        self.own = self._map(dist.get_rank(), *size).fill_(0xFF)
        return self.own

    def rendezvous(self, tensor, group):
        dist.barrier(group)
        peers = [tensor if rank == group.rank() else self._map(rank, len(tensor)) for rank in range(group.size())]
        return types.SimpleNamespace(
            peers=peers, buffer_ptrs=[peer.data_ptr() for peer in peers], barrier=self._barrier
        )

    def _barrier(self, channel, timeout_ms):
        self.timeouts.add(timeout_ms)
        dist.barrier()


class WithHastyPeers(symmetric_memory.SymmetricMemory):
    """As soon as the barrier that ends an exchange lets them, the peers overwrite their offsets."""

    offsets = None

    def swap(self, offsets):
        self.offsets = None
        self.offsets = super().swap(offsets)
        return self.offsets

    def barrier(self):
        super().barrier()
        if self.offsets is not None:
            self.offsets.zero_()
            dist.barrier()


@contextlib.contextmanager
def as_on_gpus(folder):
    stand_in = StandIn(folder)
    ep_ops.limit_buffers(dist.group.WORLD, 2**17)
    with (
        ep_ops.testing.interpret(),
        mock.patch.object(symmetric_memory, "symm_mem", stand_in),
        mock.patch.object(pool, "connect", WithHastyPeers),
        mock.patch.object(torch.cuda, "is_current_stream_capturing", stand_in.capturing),
        mock.patch.object(torch.cuda, "current_stream", lambda device: stand_in.stream),
    ):
        yield stand_in


@contextlib.contextmanager
def no_host_traffic():
    """Fails if the transport reads a tensor's value, or makes a tensor from the host's values."""

    def guarded(owner, name):
        plain = getattr(owner, name)

        def call(*args, **kwargs):
            caller = sys._getframe(1).f_globals["__name__"]
            assert not caller.startswith(("ep_ops.lowering.transport", "ep_ops.lowering.triton")), f"{name} in {caller}"
            return plain(*args, **kwargs)

        return mock.patch.object(owner, name, call)

    with contextlib.ExitStack() as stack:
        for name in ("tolist", "item", "cpu", "nonzero", "new_tensor", "__bool__", "__int__", "__index__"):
            stack.enter_context(guarded(torch.Tensor, name))
        stack.enter_context(guarded(torch, "tensor"))
        stack.enter_context(mock.patch.object(values, "host_can_read", return_value=False))
        yield


def _exchanges(rank, folder):
    with as_on_gpus(folder) as stand_in:
        traffic = Traffic(0, (5, 0, 9), dtype=torch.bfloat16)
        kept = traffic.check()
        assert usage() == (512, 2**17, 2**17)
        stand_in.capturing.return_value = True
        with no_host_traffic():
            bounded = Traffic(1, (5, 0, 9), width=5, bounded=True)
            copied = bounded.check()
        assert usage().leased == 512  # a captured exchange leases nothing
        Traffic(2, (9, 9, 9)).check()
        assert kept.equal(traffic.received()) and copied.equal(bounded.received())
        assert stand_in.timeouts == {120_000}

        first, stand_in.stream = stand_in.stream, mock.Mock()
        stand_in.capturing.return_value = False
        send(traffic.exchange, traffic.x)
        stand_in.stream.wait_stream.assert_called_once_with(first)


@pytest.mark.versions
def test_exchanges_are_right_and_bounded_mode_never_involves_the_host(tmp_path):
    run_ranks(3, _exchanges, tmp_path)


def _layers(rank, folder, compiled):
    case = make_case(T=4 + rank, D=8, F=8, E=1, dtype=torch.bfloat16, seed=rank)
    case.ids = torch.where(case.ids < 0, -1, torch.arange(2))
    with as_on_gpus(folder):
        for form, bound in ((fused, {"capacity_factor": 1.0, "max_tokens": 5}), (composed, {})):
            layer = torch.compile(form, fullgraph=True) if compiled else form
            got, want = (
                case.run(layer, experts=2, plan={"group": dist.group.WORLD, "transport": transport, **bound})
                for transport in ("one_sided", "collective")
            )
            torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["eager", "compiled"])
def test_a_layer_has_the_bits_of_the_collective(tmp_path, compiled):
    run_ranks(2, _layers, tmp_path, compiled)


def _refusals(rank, folder):
    with as_on_gpus(folder) as stand_in:
        stand_in.capturing.return_value = True
        with pytest.raises(RuntimeError, match="eager step first"):
            Traffic(0, (3, 3))
        stand_in.capturing.return_value = False
        stand_in.get_backend.return_value = "NVSHMEM"
        with pytest.raises(RuntimeError, match=r"'CUDA' backend .* 'NVSHMEM'"):
            Traffic(0, (3, 3))
        stand_in.get_backend.return_value = "CUDA"
        ep_ops.free_buffers(dist.group.WORLD)
        with pytest.raises(RuntimeError, match=f"rank {rank} needs .*limit_buffers"):
            Traffic(0, (3, 3), width=2**13, bounded=True).check()
        Traffic(0, (3, 3)).check()

        # In dropless mode only the crowded rank can know on the host. Its peer's stream stops before it writes.
        plan = ep_ops.make_plan(torch.zeros(3, 1, dtype=torch.int64), 2, group=dist.group.WORLD, transport="one_sided")
        with pytest.raises(RuntimeError, match="A peer's pool is too small" if rank else "rank 0 needs"):
            ep_ops.dispatch(torch.ones(3, 2**12), plan)


def test_what_cannot_run_is_an_error(tmp_path):
    run_ranks(2, _refusals, tmp_path)


@pytest.mark.versions
def test_torch_has_what_the_stand_in_imitates():
    handle = symm_mem._SymmetricMemory
    for name, real in (("empty_strided_p2p", handle.empty_strided_p2p), ("_barrier", handle.barrier)):
        signature = real.__doc__.partition("\n")[0]
        places = [
            signature.index(f"{each}:") for each in list(inspect.signature(getattr(StandIn, name)).parameters)[1:]
        ]
        assert places == sorted(places)
    assert isinstance(handle.buffer_ptrs, property)
    assert list(inspect.signature(symm_mem.rendezvous).parameters) == ["tensor", "group"]
    assert list(inspect.signature(symm_mem.get_backend).parameters) == ["device"]

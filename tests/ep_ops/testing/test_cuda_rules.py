"""The stand-in GPU refuses what CUDA refuses, and ep_ops' own steps break none of its rules."""

import types
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

import ep_ops
from ep_ops.lowering import transport, values
from ep_ops.lowering.target import KNOWN
from ep_ops.lowering.transport import groups, ids, one_sided, protocol, stamps
from ep_ops.lowering.transport.one_sided import pool, symmetric_memory
from ep_ops.lowering.transport.protocol import Sends
from ep_ops.meta.exchange import Exchange
from ep_ops.testing import _cuda_rules, _replay, assert_no_host_read, pretend_world
from ep_ops.testing._cuda_rules import Refused
from ep_ops.testing._fake_gpu import GPU
from ep_ops.testing._tracing import Call
from tests.lowering.gpu_steps import STEPS
from tests.support.ranks import run_ranks


@pytest.fixture
def device(request):
    with _replay.without_launches(), _replay.on_fake_tensors(KNOWN[getattr(request, "param", "sm_90")]) as mode:
        yield mode


def gpu(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=GPU)


def replay_strictly(call, targets=("sm_90",)):
    graphs, _ = _replay.trace(call)
    with _replay.without_launches():
        return [_replay.replay(graphs, KNOWN[target], strict=True) for target in targets]


def expected_reads(step):
    if step == "shuffle":
        return ["ep_ops.plan_shuffle in forward", "ep_ops.plan_unshuffle in forward"]
    if step == "dropless, two levels":
        return ["ep_ops.exchange_reports in forward"] * 3
    return ["ep_ops.start_ids in forward"] * (step.startswith("dropless") and "given plan" not in step)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:ep_ops")
@pytest.mark.parametrize("step", STEPS)
def test_a_step_uses_only_listed_ops_and_breaks_no_rule(step):
    with pretend_world(4 if "two levels" in step else 2) as group:
        for use in replay_strictly(STEPS[step](group), ("sm_90", "gfx942")):
            assert use.reads == expected_reads(step)


@pytest.mark.parametrize("step", ["bounded", "bounded, module"])
def test_headers_that_travel_with_the_rows_break_no_rule(step):
    """A pretended group moves no data, so by itself it would take the other way."""
    with (
        pretend_world(2) as group,
        mock.patch.object(transport, "groups", mock.Mock(wraps=groups, moves_data=lambda group: True)),
        mock.patch.object(stamps, "read", wraps=stamps.read) as read,
    ):
        assert not replay_strictly(STEPS[step](group))[0].reads and read.called


class FakePeers(symmetric_memory.SymmetricMemory):
    def __init__(self, group, size, device):
        self.origin, self.storage, self._rank = 512, None, 0
        self.addresses = self._inboxes = gpu(2, dtype=torch.int64)
        self._one_each = gpu(3, dtype=torch.int64)

    def begin(self, timeout):
        pass

    def barrier(self):
        pass


@pytest.mark.parametrize("bounded", [True, False], ids=["bounded", "dropless"])
def test_the_one_sided_transport_breaks_no_rule(bounded, monkeypatch):
    for module in (pool, symmetric_memory):  # a fake tensor's storage cannot be sliced
        monkeypatch.setattr(module, "rows_at", lambda storage, place, rows, like: like.new_empty(rows, like.shape[1]))
    splits = None if bounded else [[3, 5], [4, 4], [8, 8]]
    with (
        pretend_world(2) as group,
        mock.patch.object(pool, "connect", FakePeers),
        _replay.without_launches(),
        _replay.on_fake_tensors(KNOWN["sm_90"], strict=True) as device,
    ):
        sends = Sends(group, gpu(5, 2, dtype=torch.int32), gpu(8, dtype=torch.int32), splits, 8, "auto")
        arrived = one_sided.send(protocol.Load([gpu(5, 64, dtype=torch.bfloat16)]), sends)()
        assert one_sided.send_back(protocol.Partials(protocol.Load([arrived]), "auto"), sends)()[0].shape == (5, 64)
    assert not device.read and device.uploaded != bounded


def test_ids_that_travel_with_the_reports_break_no_rule():
    with _replay.without_launches(), _replay.on_fake_tensors(KNOWN["sm_90"], strict=True) as device:
        routing = gpu(5, 3, dtype=torch.int32)
        exchange = Exchange(routing, gpu(10, dtype=torch.int32), None, 0, "", "collective", "auto")
        message = ids._packed(routing, gpu(2, dtype=torch.int64), 16, exchange)
        assert ids._unpacked(message, gpu(2, dtype=torch.int64), 6, 3, "auto").shape == (6, 3)
    assert message.shape == (2, 8) and not device.read


def test_a_long_message(device):
    torch._assert_async(gpu(1), "x" * 254)
    for message in ("x" * 255, "é" * 128):
        with pytest.raises(Refused, match=r"25[56] bytes"):
            torch._assert_async(gpu(1), message)
        values.assert_on_device(gpu(1), message)
    with pytest.raises(Refused, match="needs one value"):
        torch._assert_async(gpu(2), "")


def test_the_ranks_header_would_be_too_long_for_an_assertion(monkeypatch):
    monkeypatch.setattr(values, "MAX_MESSAGE_BYTES", 1000)
    with pretend_world(2) as group, pytest.raises(Refused, match=r"message has \d{3} bytes"):
        call = STEPS["bounded"](group)
        assert_no_host_read(call.fn, *call.args, kwargs=call.kwargs)


@pytest.mark.parametrize(
    ("fn", "good", "bad"),
    [
        (lambda x: x @ x, torch.bfloat16, torch.int32),
        (lambda x: x * x, torch.float16, torch.float8_e4m3fn),
        (lambda x: x < 1, torch.uint8, torch.uint32),
        (lambda x: x.masked_fill_(gpu(2, 2, dtype=torch.bool), 0), torch.uint8, torch.float8_e5m2),
        (lambda x: torch.arange(3, dtype=x.dtype, device=GPU), torch.int32, torch.uint16),
    ],
)
def test_a_dtype_with_no_kernel(device, fn, good, bad):
    fn(gpu(2, 2, dtype=good))
    with pytest.raises(Refused, match=f"no CUDA kernel for {bad}"):
        fn(gpu(2, 2, dtype=bad))


def test_mixed_devices(device):
    x, scalar, index = gpu(3), torch.ones(()), torch.zeros(3, dtype=torch.int64)
    assert (x * scalar).is_cuda and x[index].is_cuda and x.copy_(index).is_cuda
    for fn in (
        lambda: x * index,
        lambda: x.gather(0, index),
        lambda: torch.searchsorted(x, scalar),
        lambda: torch.stack([x[0], scalar]),
        lambda: scalar.add_(x[0]),
        lambda: x.masked_fill(scalar.bool(), 0),
    ):
        with pytest.raises(Refused, match="mixes devices"):
            fn()


@triton.jit
def clear_kernel(out):
    tl.store(out, 0)


def test_a_host_tensor_in_a_launch(device):
    for launch in (lambda out: clear_kernel[(1,)](out), lambda out: clear_kernel[(1,)](out=out)):
        launch(gpu(1))
        for out in (torch.ones(()), types.SimpleNamespace(base=torch.ones(1))):
            with pytest.raises(Refused, match="clear_kernel cannot reach its argument out, which is on cpu"):
                launch(out)


@pytest.mark.parametrize(
    ("device", "good", "bad"),
    [
        ("sm_90", (2**31 - 1,), (2**31,)),
        ("sm_90", (1, 65535), (1, 65536)),
        ("sm_90", (1, 1, 65535), (1, 1, 65536)),
        ("sm_90", (2**16, 2**15 - 1), (2**16, 2**15)),
        ("gfx942", (2**24 - 1,), (2**24,)),
    ],
    indirect=["device"],
)
def test_a_large_grid(device, good, bad):
    clear_kernel[good](gpu(1))
    with pytest.raises(Refused, match="clear_kernel has the grid"):
        clear_kernel[bad](gpu(1))


def test_only_a_strict_replay_judges_the_callers_ops():
    def step(x, ids):
        return ep_ops.dispatch(x.cos(), ep_ops.make_plan(ids, 2))

    arguments = torch.ones(3, 4), torch.zeros(3, 1, dtype=torch.int64)
    assert_no_host_read(step, *arguments)
    with pytest.raises(Refused, match=r"aten\.cos\.default has no entry"):
        replay_strictly(Call(step, arguments))


def dtypes_that_torch_does_not_test_on_cuda(rank):
    from torch.testing._internal.common_methods_invocations import op_db

    tested = {}
    for op in op_db:
        tested.setdefault(op.aten_name or op.name, set()).update(op.supported_dtypes("cuda"))
    shared = {name: dtypes for name, dtypes in _cuda_rules.DTYPES.items() if dtypes and name in tested}
    assert len(shared) > 30
    # Without a GPU, torch's list leaves out the bfloat16 that depends on one.
    extra = {name: dtypes - tested[name] - {torch.bfloat16} for name, dtypes in shared.items()}
    return {name: str(dtypes) for name, dtypes in extra.items() if dtypes}


@pytest.mark.slow
def test_the_table_allows_no_more_than_torchs_own_list():
    assert run_ranks(1, dtypes_that_torch_does_not_test_on_cuda) == [{}]  # apart: the import sets torch's global flags

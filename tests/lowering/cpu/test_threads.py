"""How the kernels share their work, and what that may not change."""

import concurrent.futures
import ctypes
import subprocess
import sys

import pytest
import torch

import ep_ops
from bench.measure import Suite
from ep_ops.lowering.cpu import library
from tests.lowering.cpu.conftest import on_each_form
from tests.support.oracle import assert_near, composed, fused, make_case


def routed(kind, tokens, experts):
    odds = {"skewed": 1 / torch.arange(1.0, experts + 1) ** 2, "one expert": torch.eye(experts)[1]}[kind]
    return odds.expand(tokens, -1).multinomial(2, replacement=True)


@on_each_form(torch.float32, torch.bfloat16)
@pytest.mark.parametrize(("kind", "tokens"), [("skewed", 300), ("one expert", 150), ("skewed", 2)])
def test_the_bits_do_not_depend_on_the_threads(variant, threads, poisoned_results, kind, tokens, dtype):
    case = make_case(tokens, D=300, F=150, E=5, dtype=dtype, bias=True, holes=False)
    case.ids = routed(kind, tokens, 5)
    for layer in (fused, composed):
        threads(1)
        alone = case.run(layer)
        for count in (2, 7, 64):
            threads(count)
            got = case.run(layer)
            # torch's own GEMM and activation round differently in other pieces.
            if layer is composed or (variant == "torch's GEMM" and dtype == torch.bfloat16):
                assert_near(got, alone, dtype)
                torch.testing.assert_close(case.run(layer), got, rtol=0, atol=0)
            else:
                torch.testing.assert_close(got, alone, rtol=0, atol=0)


@pytest.fixture
def team_sizes():
    """How many threads each parallel step asks torch for. The steps then run on this thread."""
    body = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
    sizes = []

    @ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, body, ctypes.c_void_p)
    def parallel_for(begin, end, grain, work, context):
        sizes.append(end - begin)
        work(begin, end, context)
        return 0

    functions = library.torch_functions()
    library.kernels().bind_torch(type(functions)(ctypes.cast(parallel_for, ctypes.c_void_p), *functions[1:]))
    yield sizes
    library.kernels().bind_torch(functions)


@pytest.mark.versions
@pytest.mark.parametrize(("kind", "tokens"), [("one expert", 256), ("skewed", 256)])
def test_every_product_has_work_for_64_threads(threads, team_sizes, kind, tokens):
    case = make_case(tokens, D=1024, F=512, E=2, holes=False)
    case.ids = routed(kind, tokens, 2)
    threads(64)
    case.run(fused)
    assert team_sizes.count(64) == 6  # two GEMMs forward, and four backward


@pytest.mark.versions
def test_one_token_has_work_for_64_threads(threads, team_sizes):
    case = make_case(1, D=2048, F=768, E=8, K=8, dtype=torch.bfloat16, holes=False)
    threads(64)
    fused(torch.arange(8)[None], **case.tensors)
    assert team_sizes == [64, 64]


@pytest.mark.versions
def test_temporary_memory_grows_with_neither_the_threads_nor_the_rows(threads):
    def extra_mib(tokens, count):
        case = make_case(tokens, D=32, F=256, E=32, K=8, holes=False)
        plan, (x, *rest) = ep_ops.make_plan(case.ids, 32), case.tensors.values()
        threads(count)
        return Suite(torch.device("cpu"), True).peak_mib(lambda: ep_ops.fused_moe(x, plan, *rest)) - x.nbytes / 2**20

    # The activations of one wave, and less than two numbers for each row. All rows would take 64 MiB.
    for tokens, count in ((4096, 1), (4096, 64), (8192, 64)):
        assert 8 < extra_mib(tokens, count) <= 16 + tokens * 8 * 8 / 2**20


@pytest.mark.versions
def test_calls_from_several_threads_at_once(threads):
    threads(2)
    cases = [make_case(T=80, D=96, F=48, seed=seed) for seed in range(4)] * 3
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda case: case.run(fused), cases))
    torch.testing.assert_close(together, [case.run(fused) for case in cases], rtol=0, atol=0)


INTERRUPTED = """
import signal, torch, ep_ops
torch.set_num_threads(2)
signal.signal(signal.SIGALRM, signal.default_int_handler)  # what Ctrl-C runs
experts, x, ids = ep_ops.nn.Experts(4, 256, 256), torch.randn(2048, 256), torch.randint(4, (2048, 2))
def step():
    return torch.autograd.grad(experts(x, ids, torch.ones(2048, 2)).sum(), experts.w_in)[0]
want = step()
for delay in range(1, 60, 6):
    try:
        signal.setitimer(signal.ITIMER_REAL, delay / 1000)
        while True:
            step()
    except KeyboardInterrupt:
        print(torch.equal(step(), want))
"""


@pytest.mark.slow
def test_an_interrupt_during_a_large_call_is_an_exception_and_the_next_call_is_right():
    done = subprocess.run([sys.executable, "-c", INTERRUPTED], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (0, "True\n" * 10), done.stderr


@pytest.mark.versions
def test_every_thread_flushes_subnormal_numbers_if_the_caller_does(threads):
    threads(2)
    operands = torch.full((4096, 64), 1e-21), torch.full((1, 64, 256), 1e-21), torch.tensor([4096])
    assert ep_ops.grouped_mm(*operands).view(torch.int32).all()
    try:
        assert torch.set_flush_denormal(True)
        flushed = ep_ops.grouped_mm(*operands)
    finally:
        torch.set_flush_denormal(False)
    assert not flushed.view(torch.int32).any() and ep_ops.grouped_mm(*operands).view(torch.int32).all()

"""KTransformers' kt-kernel as a peer. Its threads spin and pin themselves, so it runs in a process of its own."""

import concurrent.futures
import functools
import importlib
import importlib.util
import multiprocessing
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bench.measure import Suite, verify
from bench.workloads import LIMITS, Shape, Workload, ours


def milliseconds(suite: Suite, shape: Shape, tokens: int, layers: int) -> float:
    """The time of a forward pass on the first ``tokens`` of ``shape``, as that many ``layers`` take turns."""
    if importlib.util.find_spec("kt_kernel") is None:
        raise ModuleNotFoundError(name="kt-kernel")
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure, suite, shape, tokens, layers, torch.get_num_threads()).result()


@torch.no_grad()
def _measure(suite: Suite, shape: Shape, tokens: int, layers: int, threads: int) -> float:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # it prints several lines for each layer
    work = Workload(shape, suite.device)
    inputs = work.ids[:tokens], work.x[:tokens], work.weights[:tokens], work.w_in, work.w_out
    want, extension = ours(*inputs), importlib.import_module("kt_kernel").kt_kernel_ext
    config = extension.WorkerPoolConfig()
    config.subpool_count, config.subpool_numa_map, config.subpool_thread_count = 1, [0], [threads]
    pool = extension.CPUInfer(config)
    calls = [_layer(extension.moe, pool, *inputs) for _ in range(layers)]
    verify("kt-kernel", [calls[0]()], [want], LIMITS[shape.dtype])
    return suite.race({"": lambda: [call() for call in calls]}, 3)[""] / layers


def _layer(
    module: Any, pool: Any, ids: Tensor, x: Tensor, weights: Tensor, w_in: Tensor, w_out: Tensor
) -> Callable[[], Tensor]:
    """Its bf16 kernels, on their own copy of the weights. They take tensors by address."""
    experts, dim, hidden = w_out.shape
    on_gpu, order = torch.zeros(experts, dtype=torch.bool), torch.arange(experts)
    config = module.MOEConfig(experts, ids.shape[1], dim, hidden, on_gpu.data_ptr())
    config.pool, config.max_len = pool.backend_, max(len(x), 32)
    for name, part in zip(("gate", "up", "down"), (*w_in.chunk(2, 1), w_out), strict=True):
        setattr(config, f"{name}_projs", [[expert.data_ptr() for expert in part]])
        setattr(config, f"{name}_scales", [[0] * experts])
    kernels = (getattr(module, "AMXBF16_MOE", None) or module.AVX2BF16_MOE)(config)
    pool.submit(kernels.load_weights_task(order.data_ptr()))
    pool.sync()

    def run(count: Tensor, _: Tensor, *tensors: Tensor) -> Tensor:
        kernels.forward(count.data_ptr(), ids.shape[1], *(tensor.data_ptr() for tensor in tensors), False)
        return tensors[-1]

    count = torch.tensor([len(x)], dtype=torch.int32)
    return functools.partial(run, count, on_gpu, ids, weights.float(), x, torch.empty_like(x))

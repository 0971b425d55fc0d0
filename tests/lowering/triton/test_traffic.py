"""The byte counts of ``python -m bench.kernels`` are what the kernels really load and store."""

import collections
import types

import torch
from triton.runtime.interpreter import InterpreterBuilder
from triton.runtime.jit import JITFunction

import ep_ops
from bench import kernels


def test_the_formulas_match_the_interpreter(monkeypatch):
    ids, x, weights, w_in, w_out = kernels.layer_inputs((64, 160, 96, 2, 2), torch.float32, "cpu")
    ids = torch.tensor([[0, 1]]).repeat(64, 1)
    counted, ratios = collections.Counter(), collections.defaultdict(list)

    def counting(access, mask_at):
        def count(builder, pointers, *rest, **options):
            scalar = pointers.get_element_ty()
            if scalar.is_floating():
                counted["bytes"] += int(rest[mask_at].data.sum()) * scalar.primitive_bitwidth // 8
            return access(builder, pointers, *rest, **options)

        return count

    def run(kernel, *args, **options):
        counted.clear()
        launch(kernel, *args, **options)
        operands = {name: arg for name, arg in zip(kernel.arg_names, args, strict=False) if torch.is_tensor(arg)}
        if moved := kernels.traffic(types.SimpleNamespace(name=kernel.__name__, constants=options, operands=operands)):
            ratios[kernel.__name__].append(counted["bytes"] / moved[1])
            assert moved[0] <= moved[1]

    with ep_ops.testing.interpret(), monkeypatch.context() as patch:
        launch = JITFunction.run
        patch.setattr(JITFunction, "run", run)
        for name, mask_at in (("create_masked_load", 0), ("create_masked_store", 1)):
            patch.setattr(InterpreterBuilder, name, counting(getattr(InterpreterBuilder, name), mask_at))
        torch.stack(kernels.every_kernel(ids, x, weights, w_in, w_out)).sum().backward()
    assert len(ratios) == 5
    # The routing weights are read once for each column tile, which the formulas leave out.
    assert all(1 <= ratio < 1.01 for each in ratios.values() for ratio in each), ratios


def test_the_command_prints_a_row_for_each_kernel(capsys):
    assert kernels.main([]) == 0
    table = capsys.readouterr().out
    assert "| gather_sum (4096) weighted | 1 x 1024 |  |  | 2304 | 2304 |" in table
    assert table.count("grouped_gemm") == 4 and table.count("grouped_wgrad") == 2

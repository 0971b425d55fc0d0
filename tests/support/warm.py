"""Imported by the server that ranks fork from. A process's first compile takes seconds more, so it happens here."""

import sympy.physics.units  # noqa: F401  sympy.simplify imports it
import torch

from tests.support import speed

torch.set_num_threads(1)  # a pool of threads would not survive the fork
torch._inductor.config.compile_threads = 1
speed.apply()
with torch._inductor.config.patch(fx_graph_cache=False):  # a hit would leave the passes' patterns untraced
    torch.compile(torch.sin)(torch.ones(2))  # with no gradient, since autograd's threads would not survive either
    torch.compile(torch.neg)(torch.tensor(1))  # a kernel without vectors has a precompiled header of its own
torch._inductor.codecache.torch_key()  # these two hash all of torch, and of Triton
torch._inductor.codecache.CacheBase.get_system()
torch.compiler.reset()
speed.collect_less()

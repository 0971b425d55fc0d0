"""Expert parallelism for modules, what it needs from the training loop, and load balancing."""

from ep_ops.lowering.torch_private.patches import use_one_gloo_thread
from ep_ops.parallel._balance import place_experts, rebalance
from ep_ops.parallel._clip import clip_grad_norm_
from ep_ops.parallel._load import ExpertLoad, measure_load
from ep_ops.parallel._placement import ExpertPlacement
from ep_ops.parallel._style import ExpertParallel, local_state_names

__all__ = [
    "ExpertLoad",
    "ExpertParallel",
    "ExpertPlacement",
    "clip_grad_norm_",
    "local_state_names",
    "measure_load",
    "place_experts",
    "rebalance",
    "use_one_gloo_thread",
]

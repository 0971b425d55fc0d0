"""Expert parallelism for modules, and what it needs from the training loop."""

from ep_ops.parallel._clip import clip_grad_norm_
from ep_ops.parallel._style import ExpertParallel, local_state_names

__all__ = ["ExpertParallel", "clip_grad_norm_", "local_state_names"]

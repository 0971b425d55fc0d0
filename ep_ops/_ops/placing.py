"""The op that keeps replicas of an expert equal."""

from ep_ops._ops.library import define_ordered
from ep_ops.lowering.transport import experts

# As with an exchange, splits is a host tensor that is read at run time: here the placement, [W, slots]. So a new one
# changes who talks to whom but not the graph. A static all-reduce would carry every replica through every rank.
sum_replicas = define_ordered(
    "sum_replicas(Tensor grad, Tensor splits, float factor, str group) -> Tensor",
    lambda grad, *rest: grad.new_empty(grad.shape),
    experts.sum_replicas,
)

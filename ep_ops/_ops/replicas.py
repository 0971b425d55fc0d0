"""The sum of every rank's part of one result.

It is an ordered op, unlike torch's functional all-reduce. On a rank with no tokens a gradient is a constant, and the
compiler would move that rank's all-reduce into the forward pass.
"""

from ep_ops._ops.library import define_ordered, differentiate
from ep_ops.lowering.transport import replicas

all_reduce = define_ordered(
    "all_reduce(Tensor part, str group) -> Tensor",
    lambda part, group: part.new_empty(part.shape),
    replicas.all_reduce,
    lambda _: False,
)

# Every rank holds the same sum and the same gradient of it, which is the gradient of each part.
differentiate(all_reduce, lambda ctx, grad: (grad,), lambda *_: None)

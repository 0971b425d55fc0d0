"""What a backend implements so that ``layer.py`` can run on it: the class :class:`Steps`, and what its methods take."""

import abc
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ep_ops.meta.formats import Format
from ep_ops.meta.operands import Layer, Needs, Operand, Routes, SavedRows, term_dtype

# A backend's own types for a matrix [R, C]. FP8 needs two, because its blocks run along the dimension that is summed.
Rowwise = TypeVar("Rowwise")  # the left side of a GEMM, which sums along each row
Columnwise = TypeVar("Columnwise")  # a side of a weight gradient, which sums down each group's columns


class GemmOperands(NamedTuple, Generic[Rowwise, Columnwise]):
    """A matrix that the layer computes, as the operands that its next GEMMs take. Unneeded ones may be None."""

    rowwise: Rowwise | None
    columnwise: Columnwise | None
    aux: Tensor | None  # see ``Steps.activate_backward``


class Update(NamedTuple):
    """LoRA's term of a GEMM, which is added to its sums: ``narrow [R, r] @ factor [e, r, N]``."""

    narrow: Tensor
    factor: Tensor


class Product(NamedTuple, Generic[Rowwise]):
    """``a [R, K] @ b [e, K, N] + bias + update``, by groups. With ``routes``, each row reads its token from ``a``.

    A plain fp32 ``b`` acts as its rounding to the dtype of ``a``, or to ``dtype`` if the backend holds ``a`` wider.
    """

    a: Operand | Rowwise
    b: Operand
    routes: Routes | None = None
    bias: Tensor | None = None
    update: Update | None = None
    dtype: torch.dtype | None = None


class Derivative(NamedTuple):
    """``d_hidden = dy[token] @ w_out + update``, and the activation's derivative at ``pre``."""

    layer: Layer
    dy: Operand
    pre: Tensor
    needs: Needs
    d_captured: Tensor | None = None  # gets the gradient of the layer's captured values
    update: Update | None = None


# The activation times the routing weights, and a function that gives the gradient of ``pre``.
Derived = tuple[GemmOperands[Rowwise, Columnwise], Callable[[], GemmOperands[Rowwise, Columnwise]]]


@dataclass(slots=True)
class Wave(Generic[Rowwise, Columnwise]):
    """Consecutive experts that are computed together, as a layer of their own on all the tokens.

    ``experts`` and ``rows`` say where they lie in the whole layer. They are None if the wave is the whole layer.
    """

    steps: "Steps[Rowwise, Columnwise]"
    layer: Layer
    experts: slice | None = None
    rows: slice | None = None

    def own_experts(self, tensor: Tensor) -> Tensor:
        return tensor if self.experts is None else tensor[self.experts]

    def own_rows(self, tensor: Tensor | None) -> Tensor | None:
        return tensor if self.rows is None or tensor is None else tensor[self.rows]


class Steps(abc.ABC, Generic[Rowwise, Columnwise]):
    """A backend's kernels, over one set of groups.

    Offsets that come without a ``plan`` are the user's, so they must be checked. ``forward_only`` says that this may be
    decoding. Where a method takes ``routes``, its matrix holds tokens, and each row reads its own. Only steps for plain
    activations take packed weights and LoRA's ``update``.
    """

    # The backend's own ops of these names.
    gather_sum_into: Callable[[Tensor, Tensor | None, Tensor, Tensor], Tensor]
    group_sum: Callable[[Tensor, Tensor, torch.dtype], Tensor]

    def __init__(self, offsets: Tensor, rows: int, plan: Routes | None = None, forward_only: bool = False) -> None:
        self.offsets, self.rows, self.plan, self.forward_only = offsets, rows, plan, forward_only

    @classmethod
    def of_plan(cls, routes: Routes, forward_only: bool = False) -> Self:
        return cls(routes.offsets, routes.route_of_row.shape[0], routes, forward_only)

    def waves(self, layer: Layer, width: int, results: Iterable[Tensor]) -> Iterable[Wave[Rowwise, Columnwise]]:
        """The layer in parts, for a pass that holds ``width`` values a row, and fills ``results`` part by part.

        By default there is one part. Several must be run in order, and their steps hand on whatever is summed over all
        the experts: only in the last do ``combine``, ``routing_gradient`` and ``d_captured`` give the result.
        """
        return (Wave(self, layer),)

    @abc.abstractmethod
    def gemm(self, product: Product[Rowwise], out: Tensor, zero_tail: bool = False) -> Tensor:
        """Fill and return ``out``. With ``zero_tail``, the rows past the last group are set to zero."""

    def linear(self, product: Product[Rowwise], dtype: torch.dtype) -> Tensor:
        """As :meth:`gemm`, into a new tensor of which only the rows that have a route are read."""
        return self.gemm(product, self.offsets.new_empty((self.rows, product.b.tensor.shape[2]), dtype=dtype))

    def narrow(self, a: Tensor, factor: Tensor, scale: Tensor | float, routes: Routes | None) -> Tensor:
        """``scale * a @ factor [e, K, r]``, as :meth:`linear`. This is the first of LoRA's two GEMMs."""
        raise NotImplementedError

    def combine(
        self,
        product: Product[Rowwise],
        dtype: torch.dtype,
        routes: Routes,
        weights: Tensor | None,
        transposed: bool = False,
    ) -> Callable[[], Tensor]:
        """``[T, N]``: the sum over each token's rows of ``product``, times their routing ``weights``.

        The result comes as a function, so that ``a`` can be freed first. With ``transposed``, ``b`` is ``[e, N, K]``.
        """
        # On a GPU, contiguous rows and a sum afterwards beat a scatter from the epilogue, and they need no atomics.
        terms = self.linear(product._replace(b=product.b.transposed()) if transposed else product, term_dtype(dtype))
        shape = routes.row_of_route.shape[0], terms.shape[1]
        return lambda: self.gather_sum_into(terms, weights, routes.row_of_route, terms.new_empty(shape, dtype=dtype))

    @abc.abstractmethod
    def columnwise(self, a: Operand, routes: Routes | None) -> Columnwise:
        """``a`` as a side of a weight gradient."""

    @abc.abstractmethod
    def save_columnwise(self, columns: Columnwise, width: int, fmt: Format | None) -> SavedRows:
        """A columnwise operand as tensors that an op can return."""

    @abc.abstractmethod
    def load_columnwise(self, rows: SavedRows) -> Columnwise:
        """The inverse of :meth:`save_columnwise`."""

    @abc.abstractmethod
    def weight_gradient(self, a: Columnwise, b: Columnwise, out: Tensor, add: float | None = None) -> None:
        """Each group's ``a.T @ b``, into a contiguous ``out``. With ``add``, that many times it is added to ``out``."""

    @abc.abstractmethod
    def activate(self, layer: Layer, pre: Tensor | None, update: Update | None = None) -> Rowwise:
        """The first GEMM and its activation, which gives ``hidden``. If ``pre`` is given, all of it is written too."""

    @abc.abstractmethod
    def activate_backward(self, step: Derivative) -> Derived[Rowwise, Columnwise]:
        """Two matrices. The second comes as a function, so the first can be freed.

        1. The activation times the routing weights. Its ``aux [R, n]`` sums along n to ``<d_hidden, hidden>``.
        2. The gradient of ``pre``. Its ``aux`` is its plain values. By then ``d_captured`` is written too.
        """

    @abc.abstractmethod
    def routing_gradient(self, layer: Layer, dy: Tensor, dots: Tensor) -> Tensor:
        """``[T, K]``: each route's entry of ``dots [R, 1]``, plus ``<dy, b_out>``. A route without a row gets zero."""

    @abc.abstractmethod
    def weighted_group_sum(self, layer: Layer, dy: Tensor, dtype: torch.dtype) -> Tensor:
        """``[e, D]``: the sum of ``dy`` times the routing weight, over each group's routes."""


def row_major(rows: Tensor) -> Tensor:
    """``rows``, copied if its columns are strided. The gradient of a sum has stride 0, which no load can vectorize."""
    return rows if statically_known_true(rows.stride(1) == 1) else rows.contiguous()


_Part = TypeVar("_Part")


def required(part: _Part | None) -> _Part:
    """An optional value that must be there at this point, as an operand is if a needed gradient takes it."""
    assert part is not None
    return part

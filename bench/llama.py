"""llama.cpp's expert layer as a peer: a graph of ggml, its tensor library, which llama-cpp-python ships."""

import ctypes
import importlib.util
import pathlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_TYPES = {torch.float32: 0, torch.int32: 26, torch.bfloat16: 30}
_QUANTIZED = {"q8_0": 8, "mxfp4": 39}
Node = ctypes.c_void_p
_QUIET = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, Node)(lambda *_: None)  # or it logs each repacking


class _Memory(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


class _Plan(ctypes.Structure):
    # Only the first two fields are ours to set. The rest is room for those that each release adds.
    _fields_ = (("work_size", ctypes.c_size_t), ("work", ctypes.c_void_p), ("rest", ctypes.c_byte * 240))


class Ggml:
    """Builds the graph that llama.cpp builds for a layer of SwiGLU experts. Its activations are fp32."""

    def __init__(self, size: int) -> None:
        """``size`` bytes hold every tensor, the weights' copies included unless they are quantized."""
        package = importlib.util.find_spec("llama_cpp")
        if package is None or not package.submodule_search_locations:
            raise ModuleNotFoundError(name="llama-cpp-python")
        folder = pathlib.Path(next(iter(package.submodule_search_locations)), "lib")
        self._base, self._cpu = (ctypes.CDLL(str(min(folder.glob(f"libggml-{part}.*")))) for part in ("base", "cpu"))
        if not (self._cpu.ggml_cpu_has_avx2() or self._cpu.ggml_cpu_has_neon()):
            raise RuntimeError("this llama-cpp-python has no vector code; build it for this processor")
        self._cpu.ggml_cpu_init()
        self._base.ggml_log_set(_QUIET, None)
        self._cpu.ggml_graph_plan.restype = _Plan
        self._memory = torch.empty(size, dtype=torch.uint8)
        self._context = self._call("init", _Memory(size, self._memory.data_ptr(), False))

    def _call(self, name: str, *arguments: Any) -> Node:
        function = getattr(self._base, f"ggml_{name}")
        function.restype = ctypes.c_void_p
        return ctypes.c_void_p(function(*(ctypes.c_int64(a) if isinstance(a, int) else a for a in arguments)))

    def _node(self, name: str, *arguments: Any) -> Node:
        return self._call(name, self._context, *arguments)

    def _values(self, node: Node, like: Tensor) -> Tensor:
        start = (self._call("get_data", node).value or 0) - self._memory.data_ptr()
        return self._memory[start : start + like.nbytes].view(like.dtype).view(like.shape)

    def tensor(self, values: Tensor) -> Node:
        sizes = (ctypes.c_int64 * values.dim())(*reversed(values.shape))
        node = self._node("new_tensor", _TYPES[values.dtype], values.dim(), sizes)
        self._values(node, values).copy_(values)
        return node

    def quantized(self, values: Tensor, format: str, copies: int, repack: bool) -> list[Node]:
        """``copies`` of a weight. llama.cpp will ``repack`` it for this processor's kernels, if it has any such."""
        sizes, kind = (ctypes.c_int64 * 3)(*reversed(values.shape)), _QUANTIZED[format]
        context = self._call("init", _Memory(2**20, None, True))
        nodes = [self._call("new_tensor", context, kind, 3, sizes) for _ in range(copies)]
        self._cpu.ggml_backend_cpu_reg.restype = Node
        registry = Node(self._cpu.ggml_backend_cpu_reg())
        device = self._call("backend_reg_dev_get", registry, 0)
        memory = self._call("backend_dev_buffer_type", device)
        if repack:
            address = self._call("backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts")
            memory = Node(ctypes.CFUNCTYPE(ctypes.POINTER(Node), Node)(address.value or 0)(device)[0])
        if memory:
            buffer = self._call("backend_alloc_ctx_tensors_from_buft", context, memory)
            weakref.finalize(self, self._base.ggml_backend_buffer_free, buffer)
        inputs = (self.tensor(torch.zeros(1, 1, values.shape[2])), self.tensor(torch.zeros(1, 1, dtype=torch.int32)))
        self._base.ggml_backend_dev_supports_op.restype = ctypes.c_bool
        if not memory or not self._base.ggml_backend_dev_supports_op(
            device, self._node("mul_mat_id", nodes[0], *inputs)
        ):
            raise RuntimeError(f"llama.cpp does not repack {format} on this processor")
        wide, data = (
            values.float().contiguous(),
            torch.empty(self._call("nbytes", nodes[0]).value or 0, dtype=torch.uint8),
        )
        rows = values.shape[0] * values.shape[1]
        self._call("quantize_chunk", kind, wide.data_ptr(), data.data_ptr(), 0, rows, values.shape[2], None)
        for node in nodes:
            self._call("backend_tensor_set", node, data.data_ptr(), 0, data.nbytes)
        return nodes

    def layer(self, ids: Tensor, x: Tensor, weights: Tensor, w_in: Node, w_out: Node) -> Callable[[], Tensor]:
        (tokens, dim), top_k, experts = x.shape, ids.shape[1], self.tensor(ids.int())
        pre = self._node("mul_mat_id", w_in, self.tensor(x.float()[:, None]), experts)
        rows = self._node("mul_mat_id", w_out, self._node("swiglu", pre), experts)
        rows = self._node("mul", rows, self.tensor(weights.float()[..., None]))
        total, *others = (self._node("view_2d", rows, dim, tokens, 4 * top_k * dim, 4 * k * dim) for k in range(top_k))
        for other in others:
            total = self._node("add", total, other)
        graph = self._node("new_graph")
        self._call("build_forward_expand", graph, total)
        plan = self._cpu.ggml_graph_plan(graph, torch.get_num_threads(), None)
        plan.work = self._call("get_data", self.tensor(torch.zeros(plan.work_size // 4 + 1)))
        result = self._values(total, x.float())

        def run() -> Tensor:
            self._cpu.ggml_graph_compute(graph, ctypes.byref(plan))
            return result

        return run

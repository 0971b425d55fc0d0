"""Runs Triton kernels on CPU tensors, in eager calls and inside Inductor's generated code.

Triton switches its interpreter on at import, for the whole process. This module switches it on for a block instead.
"""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING
from unittest import mock

from ep_ops._backend import backend
from ep_ops.lowering import target

if TYPE_CHECKING:
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction


@contextlib.contextmanager
def interpret() -> Iterator[None]:
    """Context manager that runs the Triton kernels on CPU tensors, slowly. Keep backward inside it.

    Fresh buffers hold NaN, and out-of-bounds accesses raise.
    """
    import numpy as np
    from torch._inductor import config
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from triton import knobs
    from triton.runtime.jit import JITFunction

    from ep_ops.testing._fake_gpu import pretend, stub_driver
    from ep_ops.testing._memory import guarded_memory
    from ep_ops.testing._numerics import exact_numerics

    # Few processors, so that a persistent program walks several tiles even at small shapes.
    gpu = dataclasses.replace(target.KNOWN["sm_90"], processors=3)
    with (
        backend("triton"),
        pretend(gpu),
        stub_driver(gpu),
        _gpu_options_on_cpu(),
        exact_numerics(),
        guarded_memory(),
        np.errstate(all="ignore"),  # a GPU does not warn of an overflow either
        config.patch(compile_threads=1),  # a worker process would compile for a GPU that is not there
        mock.patch.dict(os.environ, TRITON_INTERPRET="1"),  # tells Inductor not to compile its kernels,
        mock.patch.object(type(knobs.runtime), "interpret", False),  # but @triton.jit must stay as it is
        mock.patch.object(JITFunction, "run", _launch),
        mock.patch.object(JITFunction, "__call__", _call),
        mock.patch.object(JITFunction, "__get__", _bind, create=True),
        mock.patch.object(CachingAutotuner, "run", _launch_from_inductor),
    ):
        yield


@contextlib.contextmanager
def _gpu_options_on_cpu() -> Iterator[None]:
    """From torch 2.15, Inductor checks a launch's options with the Triton backend of the tensors' device."""
    from torch._dynamo.device_interface import CpuInterface
    from torch._inductor.runtime import triton_helpers
    from triton.runtime import driver

    options_for = getattr(triton_helpers, "get_backend_options_for_target", None)
    if options_for is None:
        yield
        return
    on_gpu = functools.partial(options_for, driver.active.get_current_target())
    with (
        mock.patch.object(CpuInterface, "raise_if_triton_unavailable", lambda device=None: None),
        mock.patch.object(triton_helpers, "get_backend_options_for_target", lambda _, *rest: on_gpu(*rest)),
    ):
        yield


@functools.cache
def _interpreted(function: Callable[..., object]) -> "InterpretedFunction":
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(function)


def _launch(kernel: "JITFunction", *args: object, **options: object) -> None:
    import triton.language as tl
    from triton.runtime.interpreter import _patch_lang, interpreter_builder, interpreter_semantic

    failures = []
    wrapping = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)  # as integers do on a GPU

    def device_assert(holds: tl.tensor, message: str, mask: "tl.tensor | None" = None) -> None:
        if options.get("debug") and not (holds if mask is None else holds | ~mask).handle.data.all():
            failures.append(message)

    # The launch patches the modules that the kernel sees. Triton's own jit functions, such as tl.sum, see others.
    patches = _patch_lang(tl.sum.fn)
    try:
        with (
            mock.patch.object(interpreter_semantic, "device_assert", device_assert),
            mock.patch.object(interpreter_builder, "options", wrapping),
        ):
            _interpreted(kernel.fn).run(*args, **options)
    finally:
        patches.restore()
    if failures:
        raise RuntimeError(failures[0])


def _call(function: "JITFunction", *args: object, **kwargs: object) -> object:
    """One jit function calls another."""
    return _interpreted(function.fn).rewrite()(*args, **kwargs)


def _bind(function: "JITFunction", instance: object, owner: object = None) -> object:
    """Lets jit functions serve as tensor methods, as in ``x.sum()``."""
    return function if instance is None else functools.partial(function, instance)


def _launch_from_inductor(autotuner: "CachingAutotuner", *args: object, stream: object = None, **_: object) -> None:
    """Generated code passes the arguments that are not declared constexpr, and then the grid."""
    function = autotuner.fn.fn
    constants = {**autotuner.triton_meta["constants"], **autotuner.configs[0].kwargs}
    names = [name for name in autotuner.fn.arg_names if "constexpr" not in str(function.__annotations__.get(name))]
    *values, x, y, z = args
    absent = {name for name in names if constants.get(name, ...) is None}
    if len(values) != len(names):  # an argument that is None is either left out, or passed as a placeholder
        names = [name for name in names if name not in absent]
    passed = {name: value for name, value in zip(names, values, strict=True) if name not in absent}
    _launch(autotuner.fn, grid=(x, y, z), warmup=False, debug=True, **{**constants, **passed})

"""Takes out of a test process the costs that test nothing of ep_ops. Commands that a test starts keep the defaults."""

import functools
import gc
import os
import pathlib
import shutil
import subprocess

import filelock
import torch._inductor.config

from ep_ops.lowering.cpu import build

QUICK = str(pathlib.Path(__file__).with_name("quick-clang++"))


@functools.cache
def has_quick_compiler():
    if not shutil.which("clang++"):
        return False
    command = [QUICK, "-xc++", "-fopenmp", "-shared", "-include", "omp.h", "/dev/null", "-o", "/dev/null"]
    return subprocess.run(command, capture_output=True).returncode == 0


def apply():
    compile_quickly()
    precompile_the_activations_header()
    cache_tritons_types()
    collect_less()


def compile_quickly():
    """The suite makes over a thousand of Inductor's C++ kernels. g++ takes 1.6 s for each, and this clang 0.3 s.

    Nearly all of that is templates in torch's headers, which only clang can precompile, and the link. The kernels of
    ep_ops itself are built as they are for users.
    """
    if has_quick_compiler():
        torch._inductor.config.cpp.cxx = (QUICK,)


@functools.cache
def precompile_the_activations_header():
    """The suite builds hundreds of activations, and g++ spends most of each build in parsing ``immintrin.h``.

    g++ takes ``functions.h.gch`` from the first folder of its search path. The code that it generates is the same.
    """
    plain = build._compile

    def compile_with_header(source, flags):
        if isinstance(source, build.Generated) and "CXX" not in os.environ:
            flags = (*flags, f"-I{_precompiled(build.SOURCES / 'functions.h', flags)}")
        return plain(source, flags)

    build._compile = compile_with_header


def _precompiled(header, flags):
    folder = build.cache_folder() / build.cache_key(header, flags)
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / "lock"):
        if not (folder / f"{header.name}.gch").exists():
            command = [*build.compiler(), *flags, "-xc++-header", header, "-o", folder / "unfinished"]
            subprocess.run(command, check=True, capture_output=True)
            (folder / "unfinished").replace(folder / f"{header.name}.gch")
    return folder


@functools.cache
def cache_tritons_types():
    """Triton's interpreter spends half its time in deriving the same shapes and dtypes, again for each value."""
    import triton.language as tl
    from triton.runtime import interpreter

    init_block, init_tensor, numpy_dtype = tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype
    blocks, tensors, dtypes = {}, {}, {}

    def cached_block(self, element_ty, shape):
        key = element_ty.name, repr(list(shape))
        if key not in blocks:
            init_block(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key], element_ty=element_ty)

    def cached_tensor(self, handle, type):
        if type.name not in tensors:
            init_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    def cached_dtype(type):
        if type.name not in dtypes:
            dtypes[type.name] = numpy_dtype(type)
        return dtypes[type.name]

    tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype = cached_block, cached_tensor, cached_dtype


def collect_less():
    """Python would spend a fifth of each compile in searching the imported modules for garbage."""
    gc.freeze()
    gc.set_threshold(50_000)

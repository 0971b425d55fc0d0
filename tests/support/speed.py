"""Takes out of a test process the costs that test nothing of ep_ops. Commands that a test starts keep the defaults."""

import functools
import gc
import pathlib
import shutil
import subprocess

import torch._inductor.config

QUICK = str(pathlib.Path(__file__).with_name("quick-clang++"))


@functools.cache
def has_quick_compiler():
    if not shutil.which("clang++"):
        return False
    command = [QUICK, "-xc++", "-fopenmp", "-shared", "-include", "omp.h", "/dev/null", "-o", "/dev/null"]
    return subprocess.run(command, capture_output=True).returncode == 0


def compile_quickly():
    """The suite makes over a thousand of Inductor's C++ kernels. g++ takes 1.6 s for each, and this clang 0.3 s.

    Nearly all of that is templates in torch's headers, which only clang can precompile, and the link. The kernels of
    ep_ops itself are built as they are for users.
    """
    if has_quick_compiler():
        torch._inductor.config.cpp.cxx = (QUICK,)


def collect_less():
    """Python would spend a fifth of each compile in searching the imported modules for garbage."""
    gc.freeze()
    gc.set_threshold(50_000)

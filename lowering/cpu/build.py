"""Compiles C++ for this processor, once, into a cache on disk.

Inductor's builder is not used, because importing it and compiling against ``at::vec`` would add many seconds to the
first eager call.
"""

import contextlib
import ctypes
import hashlib
import os
import pathlib
import platform
import shlex
import stat
import subprocess
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import filelock
import torch

SOURCES = pathlib.Path(__file__).with_name("csrc")

# The compiler may not fuse a multiply with an add by itself, so the bits do not depend on what it inlines or unrolls.
FLAGS = ("-std=c++17", "-O2", "-ffp-contract=off", "-fPIC", "-fvisibility=hidden")
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl")
ISA_FLAGS = {"AVX2": _AVX2, "AVX-512": _AVX512, "AVX-512 with bf16": (*_AVX512, "-mavx512bf16"), "NEON": ()}
_LONGEST_WAIT = 300  # seconds, for another process's compile


class BuildError(Exception):
    """The library cannot be had. The message says why, as a clause."""


class Generated(NamedTuple):
    """Source that is in no file."""

    stem: str
    text: str

    def read_bytes(self) -> bytes:
        return self.text.encode()


Source = pathlib.Path | Generated


def host_isa() -> str:
    """A key of ``ISA_FLAGS``. It follows torch's own choice, which ``ATEN_CPU_CAPABILITY`` can lower."""
    if platform.machine().lower() in ("aarch64", "arm64"):
        return "NEON"
    capability = torch.backends.cpu.get_cpu_capability()
    if capability == "AVX512":
        return "AVX-512 with bf16" if torch.cpu.get_capabilities().get("avx512_bf16") else "AVX-512"
    if capability == "AVX2":
        return "AVX2"
    raise BuildError(f"they need AVX2, AVX-512 or NEON, and torch runs this processor as {capability}")


def cache_folder() -> pathlib.Path:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ep_ops")
    return pathlib.Path(os.path.expanduser(os.environ.get("EP_OPS_CACHE_DIR") or default)).absolute()


def compiler() -> list[str]:
    command = os.environ.get("CXX", "")
    try:
        return shlex.split(command) or ["c++"]
    except ValueError as error:
        raise BuildError(f"CXX is {command!r}, which no shell could read ({error}); correct its quotes") from None


def cache_key(source: Source, flags: Sequence[str]) -> str:
    """Hosts may share a home folder, so the key also covers the system that a library is linked for."""
    system = (platform.system(), platform.machine(), platform.libc_ver())
    digest = hashlib.sha256(repr((compiler(), tuple(flags), system)).encode())
    for path in (source, *sorted(SOURCES.glob("*.h"))):
        digest.update(path.read_bytes())
    return f"{source.stem}-{digest.hexdigest()[:24]}"


def load(source: Source, isa_flags: Sequence[str]) -> ctypes.CDLL:
    """The library of ``source``, which may include the headers in ``csrc``."""
    flags, folder = (*FLAGS, *isa_flags), cache_folder()
    path = folder / f"{cache_key(source, flags)}.so"
    try:
        with contextlib.suppress(PermissionError):
            return _load_cached(source, flags, path)
        return _load_cached(source, flags, folder / f"user-{os.geteuid()}" / path.name)  # others share the folder
    except (OSError, NotImplementedError) as error:  # a file system without locks raises the latter
        obstacle = f"{folder} ({getattr(error, 'strerror', None) or error})"
    try:
        with tempfile.TemporaryDirectory() as spare:
            library = _load_cached(source, flags, pathlib.Path(spare, path.name))
    except OSError as error:
        raise BuildError(f"they can be kept neither in {obstacle} nor in a temporary folder ({error})") from None
    warnings.warn(
        f"ep_ops cannot keep its CPU kernels in {obstacle}, so each process compiles them again. "
        "Set EP_OPS_CACHE_DIR to a folder that only you can write.",
        stacklevel=2,
    )
    return library


def _load_cached(source: Source, flags: Sequence[str], path: pathlib.Path) -> ctypes.CDLL:
    with _trusted_folder(path.parent) as folder:
        path = folder / path.name
        if not _is_usable(path):
            # Ranks that start together wait for the first. The system frees the lock if its holder is killed.
            with filelock.FileLock(path.with_suffix(".lock"), timeout=_LONGEST_WAIT):
                if not _is_usable(path):
                    unfinished = path.with_suffix(".unfinished")
                    unfinished.unlink(missing_ok=True)
                    unfinished.touch(0o644)
                    unfinished.write_bytes(_compile(source, flags))
                    path.with_suffix(".sha256").write_bytes(_checksum(unfinished))
                    unfinished.replace(path)
        return ctypes.CDLL(str(path))


@contextlib.contextmanager
def _trusted_folder(folder: pathlib.Path) -> Iterator[pathlib.Path]:
    """A path to ``folder`` that leads to the one that was checked, even if someone renames a folder above it."""
    folder.mkdir(0o755, parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if doubt := _doubt(os.fstat(descriptor)):
            raise PermissionError(f"{doubt}, and a library in it would run as you")
        opened = pathlib.Path(f"/proc/self/fd/{descriptor}")
        yield opened if opened.is_dir() else folder
    finally:
        os.close(descriptor)


def _doubt(status: os.stat_result) -> str | None:
    """Why someone other than this user and root may have written a file or a folder."""
    if status.st_uid not in (0, os.geteuid()):
        return f"it belongs to the user {status.st_uid}"
    return "its group or others can write to it" if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) else None


def _checksum(path: pathlib.Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def _is_usable(path: pathlib.Path) -> bool:
    """Loading a library that was cut short, as by a full disk or a crash, would end the process."""
    try:
        return _doubt(path.stat()) is None and path.with_suffix(".sha256").read_bytes() == _checksum(path)
    except FileNotFoundError:
        return False


def _compile(source: Source, flags: Sequence[str]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        out = pathlib.Path(folder, "library.so")
        if isinstance(source, Generated):
            text, source = source.read_bytes(), out.with_name(f"{source.stem}.cpp")
            source.write_bytes(text)
        command = [*compiler(), *flags, "-shared", f"-I{SOURCES}", str(source), "-o", str(out)]
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        except OSError as error:
            raise BuildError(
                f"the C++ compiler {command[0]!r} cannot be run ({error.strerror}); install g++ or clang++, or set CXX"
            ) from None
        if done.returncode != 0:
            lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
            raise BuildError(f"{command[0]} failed: {next((line for line in lines if 'error' in line), lines[-1])}")
        return out.read_bytes()

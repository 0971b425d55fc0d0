"""The first use: one compile, a cache that is safe to share, and what happens without either."""

import concurrent.futures
import os
import pathlib
import re
import shutil
import signal
import subprocess
import sys
import time
import warnings
from unittest import mock

import filelock
import pytest
import torch

import ep_ops
from ep_ops.lowering import select
from ep_ops.lowering.cpu import build, library
from tests.support.oracle import assert_near, composed, fused, make_case
from tests.support.ranks import run_ranks


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A small library, an empty cache, and a compiler that logs its runs and waits while a file `hold` exists."""
    compiler = tmp_path / "compiler"
    compiler.write_text(
        f'#!/bin/sh\necho $$ >> {tmp_path}/runs\nc++ "$@" || exit\nwhile [ -e {tmp_path}/hold ]; do sleep 0.1; done\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("EP_OPS_CACHE_DIR", str(tmp_path / "cache"))
    path = tmp_path / "answer.cpp"
    path.write_text('extern "C" __attribute__((visibility("default"))) int answer() { return ANSWER; }\n')
    return path


def runs(source):
    log = source.with_name("runs")
    return log.read_text().split() if log.exists() else []


def answer(rank, source):
    return build.load(source, ["-DANSWER=1"]).answer()


def test_ranks_that_start_together_compile_once(source):
    assert run_ranks(4, answer, source) == [1] * 4
    assert answer(0, source) == 1 and len(runs(source)) == 1


def test_a_rank_that_is_killed_midway_blocks_and_spoils_nothing(source):
    hold = source.with_name("hold")
    hold.touch()
    program = "import sys, pathlib, ep_ops; ep_ops.lowering.cpu.build.load(pathlib.Path(sys.argv[1]), sys.argv[2:])"
    first = subprocess.Popen([sys.executable, "-c", program, source, "-DANSWER=1"], start_new_session=True)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        try:
            deadline = time.monotonic() + 120
            while not runs(source):
                assert time.monotonic() < deadline and first.poll() is None
                time.sleep(0.05)
            second = pool.submit(answer, 0, source)
            assert not concurrent.futures.wait([second], 0.5).done and len(runs(source)) == 1
        finally:
            os.killpg(first.pid, signal.SIGKILL)
            first.wait()
            hold.unlink()
        assert second.result(120) == 1
    assert answer(0, source) == 1 and len(runs(source)) == 2


def test_the_key_covers_the_source_the_headers_the_flags_and_the_compiler(source, monkeypatch, tmp_path):
    assert [build.load(source, [f"-DANSWER={number}"]).answer() for number in (1, 2, 1)] == [1, 2, 1]
    source.write_text(source.read_text().replace("ANSWER", "-ANSWER"))
    assert answer(0, source) == -1 and len(runs(source)) == 3
    keys = [build.cache_key(source, flags) for flags in build.ISA_FLAGS.values()]
    monkeypatch.setattr(build, "SOURCES", shutil.copytree(build.SOURCES, tmp_path / "csrc"))
    assert build.cache_key(source, ()) in keys
    (build.SOURCES / "gemm.h").write_text("")
    keys.append(build.cache_key(source, ()))
    monkeypatch.setenv("CXX", "another")
    assert len({*keys, build.cache_key(source, ())}) == len(build.ISA_FLAGS) + 2


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_damaged_library_is_compiled_again(source, kept):
    assert run_ranks(1, answer, source) == [1]
    (path,) = build.cache_folder().glob("*.so")
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    assert run_ranks(1, answer, source) == [1] and len(runs(source)) == 2


def test_a_cache_that_cannot_be_written_costs_a_warning_and_no_speed(source, monkeypatch):
    monkeypatch.setenv("EP_OPS_CACHE_DIR", str(source / "below a file"))
    with pytest.warns(UserWarning, match=r"below a file \(Not a directory\).*EP_OPS_CACHE_DIR") as caught:
        assert answer(0, source) == 1
    assert len(caught) == 1


def test_a_full_disk_or_a_lock_that_is_never_freed_does_the_same(source, monkeypatch):
    path, write = build.cache_folder() / build.cache_key(source, (*build.FLAGS, "-DANSWER=1")), pathlib.Path.write_bytes

    def full(file, data):
        return write(pathlib.Path("/dev/full") if file.resolve().parent == path.parent else file, data)

    with mock.patch.object(pathlib.Path, "write_bytes", full), pytest.warns(UserWarning, match="No space left"):
        assert answer(0, source) == 1
    monkeypatch.setattr(build, "_LONGEST_WAIT", 0.1)
    with filelock.FileLock(path.with_suffix(".lock")), pytest.warns(UserWarning, match="could not be acquired"):
        assert answer(0, source) == 1


@pytest.fixture
def planted(source):
    """A library that answers 2, with its checksum, under the name of one that answers 1."""
    flags = (*build.FLAGS, f"-D{source.parent.name}", "-DANSWER=1")  # a name that this process has not loaded
    build.cache_folder().mkdir(0o755)
    path = build.cache_folder() / f"{build.cache_key(source, flags)}.so"
    path.write_bytes(build._compile(source, (*build.FLAGS, "-DANSWER=2")))
    path.with_suffix(".sha256").write_bytes(build._checksum(path))
    path.chmod(0o644)
    return path, lambda: build.load(source, flags[-2:]).answer()


def owned_by(monkeypatch, owners, user):
    """Pretend that this process runs as ``user``, and owns all but the paths in ``owners``. Only root may chown."""
    by_inode, doubt = {path.stat().st_ino: owner for path, owner in owners.items()}, build._doubt
    monkeypatch.setattr(os, "geteuid", lambda: user)
    monkeypatch.setattr(
        build, "_doubt", lambda real: doubt(mock.Mock(st_mode=real.st_mode, st_uid=by_inode.get(real.st_ino, user)))
    )


@pytest.mark.parametrize(("mode", "owner"), [(0o1777, 1000), (0o775, 0), (0o755, 1001)])
@pytest.mark.filterwarnings("error")
def test_in_a_cache_that_others_can_write_to_a_user_has_a_folder_of_their_own(planted, monkeypatch, mode, owner):
    path, load = planted
    path.parent.chmod(mode)
    owned_by(monkeypatch, {path.parent: owner}, 1000)
    assert load() == 1 and (path.parent / "user-1000" / path.name).exists()


def test_a_users_folder_that_another_user_made_is_not_used(planted, monkeypatch):
    path, load = planted
    own = shutil.copytree(path.parent, path.parent.with_name("copy")).rename(path.parent / "user-1000")
    owned_by(monkeypatch, {path.parent: 1001, own: 1001}, 1000)
    with pytest.warns(UserWarning, match="belongs to the user 1001.*only you can write"):
        assert load() == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("mode", "owner"), [(0o666, 1000), (0o644, 1001)])
def test_a_library_that_another_user_may_have_written_is_replaced(planted, monkeypatch, mode, owner):
    path, load = planted
    path.chmod(mode)
    owned_by(monkeypatch, {path: owner}, 1000)
    umask = os.umask(0)
    try:
        assert load() == 1 and path.stat().st_mode & 0o777 == 0o644
    finally:
        os.umask(umask)


@pytest.mark.filterwarnings("error")
def test_a_cache_that_root_built_serves_any_user_and_is_not_written(planted, monkeypatch):
    path, load = planted
    owned_by(monkeypatch, {path: 0, path.parent: 0}, 1000)
    assert load() == 2 and len(list(path.parent.iterdir())) == 2


def test_a_folder_that_is_swapped_after_its_check_is_not_read(planted, monkeypatch):
    path, load = planted
    other, doubt = path.parent.rename(path.parent.with_name("other")), build._doubt

    def swap(status):
        if other.exists():
            path.parent.rename(path.parent.with_name("checked"))
            other.rename(path.parent)
        return doubt(status)

    monkeypatch.setattr(build, "_doubt", swap)
    assert load() == 1


@pytest.mark.filterwarnings("error")
def test_a_cache_in_the_current_folder(source, monkeypatch):
    monkeypatch.chdir(source.parent)
    monkeypatch.setenv("EP_OPS_CACHE_DIR", ".")
    assert [answer(0, source), answer(0, source), len(runs(source))] == [1, 1, 1]


@pytest.fixture
def first_use(tmp_path, monkeypatch):
    monkeypatch.setenv("EP_OPS_CACHE_DIR", str(tmp_path))
    caches = (library.kernels, library.obstacle, select._choose)
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [
        ("no-such-compiler", "'no-such-compiler' cannot be run"),
        ('"g++', "CXX is '\"g\\+\\+', which no shell could read"),
        ("c++ -fno-such-flag", "c\\+\\+ failed: .*no-such-flag"),
    ],
)
def test_without_a_compiler_the_reference_runs_after_one_warning(first_use, monkeypatch, compiler, cause):
    monkeypatch.setenv("CXX", compiler)
    case = make_case(bias=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for layer in (fused, composed):
            assert_near(case.run(layer), case.expected())
        with ep_ops.backend("cpu"):
            assert "the CPU kernels are missing" in ep_ops.explain(fused, case.ids, **case.tensors)
    (warning,) = caught
    assert re.search(f"slow reference kernels.*{cause}", str(warning.message))


def test_a_processor_without_vectors_gets_the_reference(first_use, monkeypatch):
    monkeypatch.setattr(build.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    case = make_case()
    with pytest.warns(UserWarning, match="need AVX2, AVX-512 or NEON"):
        assert_near(case.run(fused), case.expected())

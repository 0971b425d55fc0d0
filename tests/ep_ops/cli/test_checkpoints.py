"""A checkpoint of ``train`` is whole, finite and as it was written, or the job says what is wrong with it."""

import contextlib
import errno
import functools
import json
import os
import pathlib
import resource
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from ep_ops.cli import checkpoints, model, train
from tests.ep_ops.cli.job import ROOT, assert_follows, here, losses, on_rank, on_ranks, refused, run
from tests.support.ranks import run_ranks

# The first release wrote this on two ranks. output.txt is what it printed, for four steps beyond the checkpoint.
RELEASED = ROOT / "tests/fixtures/train_format_1_two_ranks"
RELEASED_FLAGS = ("--hidden-dim", 2, "--data", RELEASED / "text.txt", "--steps", 14)


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def zero(path, start=None):
    data = bytearray(path.read_bytes())
    start = len(data) // 2 if start is None else start
    data[start : start + 4096] = bytes(len(data[start : start + 4096]))
    path.write_bytes(data)


@pytest.fixture
def saved(tmp_path):
    here("--steps", 1, "--checkpoint-dir", tmp_path)
    return tmp_path / "step-1"


@pytest.fixture
def released(tmp_path):
    return pathlib.Path(shutil.copytree(RELEASED / "step-10", tmp_path / "step-10"))


@pytest.mark.versions
@pytest.mark.parametrize(("world", "fsdp"), [(1, 1), (2, 1), (4, 2)])
def test_a_checkpoint_of_the_first_release_resumes_with_its_losses(released, world, fsdp):
    flags = (*RELEASED_FLAGS, "--checkpoint-dir", released.parent, "--fsdp", fsdp)
    status, output, errors = run(*flags) if world == 1 else on_ranks(world, *flags)[0]
    assert status == 0, errors
    assert_follows(losses(output), losses((RELEASED / "output.txt").read_text()), range(11, 15))
    assert f"{released} has no checksums" in output
    assert "no checksums" not in here(*RELEASED_FLAGS, "--checkpoint-dir", released.parent)


def test_a_one_rank_checkpoint_of_format_1_resumes(tmp_path, monkeypatch):
    # It was trained on Python's language reference, which differs between versions of Python.
    batches = torch.load(ROOT / "tests/fixtures/train_format_1_batches.pt")
    monkeypatch.setattr(train, "_batch", lambda data, args, step: batches[step].long())
    shutil.copytree(ROOT / "tests/fixtures/train_format_1", tmp_path, dirs_exist_ok=True)
    tiny = ("--hidden-dim", 2, "--experts", 2, "--steps", 12)
    assert_follows(losses(here(*tiny, "--checkpoint-dir", tmp_path)), losses(here(*tiny)), (11, 12))


def test_a_model_of_one_route_resumes_with_the_routers_that_it_had(tmp_path):
    runs = []
    for version, options in ((1, {"renormalize": True}), (2, {})):
        flags = ("--top-k", 1, "--lr", 0.1, "--checkpoint-dir", folder := tmp_path / str(version))
        with mock.patch.object(model, "MoE", functools.partial(model.MoE, **options)):
            runs.append(losses(here(*flags[:4], "--steps", 4)))
            here(*flags, "--steps", 2)
        for step in (3, 4):  # the second resumes from what the first has saved
            output = here(*flags, "--steps", step)
            assert_follows(losses(output), runs[-1], [step])
            assert ("only the balance loss trains the routers" in output) == (version == 1)
            assert json.loads((folder / f"step-{step}/run.json").read_text())["format"] == version
    assert abs(runs[0][3] - runs[1][3]) > 0.005


def test_what_the_first_release_reads_of_run_json_is_still_there(saved):
    old, new = (json.loads((path / "run.json").read_text()) for path in (RELEASED / "step-10", saved))
    assert new["format"] == old["format"] and new["model"] == {**old["model"], "hidden_dim": 24}
    assert new["files"] == {name: (saved / name).stat().st_size for name in (".metadata", "__0_0.distcp")}


def test_a_checkpoint_that_does_not_fit_is_refused(saved):
    assert "Pass --experts 4" in refused("--experts", 8, "--checkpoint-dir", saved.parent)
    (saved / "run.json").write_text('{"format": 3}')
    assert "needs a newer ep_ops" in refused("--checkpoint-dir", saved.parent)


@pytest.mark.parametrize(
    "damage", [zero, pathlib.Path.unlink, lambda path: os.truncate(path, 99)], ids=["zeroed", "missing", "cut"]
)
@pytest.mark.parametrize("name", ["__0_0.distcp", "__1_0.distcp", ".metadata", "run.json"])
@pytest.mark.parametrize("checksums", [True, False])
def test_a_damaged_file_is_named_and_kept(tmp_path, two_rank_checkpoint, checksums, name, damage):
    checkpoint = tmp_path / "step-10"
    shutil.copytree(two_rank_checkpoint if checksums else RELEASED / "step-10", checkpoint)
    damage(checkpoint / name)
    before = contents(tmp_path)
    for ep in (1, 2):
        assert f"{checkpoint / name} is damaged" in refused(*RELEASED_FLAGS, "--ep", ep, "--checkpoint-dir", tmp_path)
    assert contents(tmp_path) == before


@pytest.fixture(scope="module")
def two_rank_checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    on_ranks(2, *RELEASED_FLAGS, "--steps", 10, "--checkpoint-dir", folder)
    return folder / "step-10"


def test_a_changed_bit_anywhere_in_run_json_is_noticed(saved):
    path = saved / "run.json"
    original = path.read_bytes()
    for position, byte in enumerate(original):
        path.write_bytes(original[:position] + bytes([byte ^ 1]) + original[position + 1 :])
        assert str(path) in refused(
            "--data", RELEASED / "text.txt", "--encoding", "utf-8", "--checkpoint-dir", saved.parent
        )
    path.write_bytes(original.replace(b"\n", b"\r\n"))
    assert "resumed from" in here("--steps", 1, "--checkpoint-dir", saved.parent)


def test_metadata_that_is_damaged_but_still_parses_is_one_line_on_each_rank(released):
    path = released / ".metadata"
    path.write_bytes(path.read_bytes().replace(b"model.head.weight", b"model.head.weigh_"))
    flags = (*RELEASED_FLAGS, "--checkpoint-dir", released.parent)
    for status, _, errors in [run(*flags), *on_ranks(2, *flags)]:
        assert status == 2 and str(path) in errors and errors.count("\n") == 1


def test_a_run_that_diverges_stops_without_saving(tmp_path):
    assert "no longer finite" in here("--lr", 1e30, "--checkpoint-dir", tmp_path, status=1)
    assert not list(tmp_path.iterdir())


# From a rate of 1e3 the weight decay alone makes the weights grow. Whether a lower one overflows depends on rounding.
@pytest.mark.parametrize(("world", "lr", "sound_steps"), [(1, 1e4, 0), (1, 1e4, 3), (2, 1e4, 3), (1, 1e3, 0)])
def test_a_diverged_run_leaves_only_checkpoints_that_a_lower_rate_can_use(tmp_path, world, lr, sound_steps):
    folder = tmp_path / "checkpoints"
    saving = ("--checkpoint-dir", folder, "--checkpoint-every", 1)
    if sound_steps:
        here("--steps", sound_steps, *saving)
    results = [run("--lr", lr, *saving)] if world == 1 else on_ranks(world, "--lr", lr, *saving)
    assert [status for status, _, _ in results] == [1] * world and "no longer finite. Lower --lr" in results[0][1]
    last = len(list(folder.iterdir()))
    assert last >= sound_steps and (f"resumes from {folder}/step-{last}," in results[0][1]) == (last > 0)
    for checkpoint in folder.iterdir():
        dcp_to_torch_save(checkpoint, tmp_path / "whole.pt")
        state = torch.load(tmp_path / "whole.pt")
        moments = [value for each in state["optimizer"].values() for value in each.values()]
        assert all(tensor.isfinite().all() for tensor in [*state["model"].values(), *moments])
    assert list(losses(here("--steps", last + 1, *saving))) == [last + 1]


def _infinite_moment(rank):
    step = torch.optim.AdamW.step

    def spoiled(optimizer):
        step(optimizer)
        if rank == 1:
            optimizer.state[optimizer.param_groups[-1]["params"][0]]["exp_avg_sq"].to_local().view(-1)[0] = torch.inf

    return mock.patch.object(torch.optim.AdamW, "step", spoiled)


def test_one_infinite_moment_on_one_rank_stops_the_save(tmp_path):
    results = on_ranks(2, "--steps", 1, "--checkpoint-dir", tmp_path, fault=_infinite_moment)
    assert [status for status, _, _ in results] == [1, 1] and "Step 1 is not saved" in results[0][1]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("part", ["weight", "exp_avg"])
def test_a_checkpoint_that_holds_nan_is_refused(tmp_path, part):
    save = checkpoints.save

    def spoiled(folder, step, shape, model, optimizer):
        weight = optimizer.param_groups[-1]["params"][0]
        {"weight": weight.detach(), **optimizer.state[weight]}[part].view(-1)[0] = torch.nan
        return save(folder, step, shape, model, optimizer)

    with mock.patch.object(checkpoints, "save", spoiled):
        here("--steps", 2, "--checkpoint-dir", tmp_path)
    assert "step-2 holds weights or moments that are not finite" in refused("--checkpoint-dir", tmp_path)


@pytest.mark.parametrize(("world", "fsdp"), [(1, 1), (2, 2)])
def test_saving_does_not_change_the_losses_or_the_loads(tmp_path, world, fsdp):
    def progress(*flags):
        flags = ("--steps", 5, "--fsdp", fsdp, *flags)
        output = here(*flags) if world == 1 else on_ranks(world, *flags)[0][1]
        return losses(output), [line.partition("expert load")[2] for line in output.splitlines()[-5:]]

    want = progress()
    assert len(want[0]) == 5 and progress("--checkpoint-dir", tmp_path, "--checkpoint-every", 2) == want


@contextlib.contextmanager
def _no_room(rank):
    """The system refuses a write in mid-file, as on a full disk, on the last rank alone."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    save = dcp.save

    def limited(*args, **kwargs):
        if not dist.is_initialized() or rank == dist.get_world_size() - 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
        try:
            save(*args, **kwargs)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with mock.patch.object(dcp, "save", limited):
        yield


def _failing(name, code):
    original = getattr(pathlib.Path, name)

    def fail(path, *args, **kwargs):
        if path.name in ("unfinished-step", "run.json") and (name != "open" or args == ("w",)):
            raise OSError(code, os.strerror(code))
        return original(path, *args, **kwargs)

    return mock.patch.object(pathlib.Path, name, fail)


def _read_only(rank):
    return _failing("mkdir", errno.EROFS)


def _no_room_for_run_json(rank):
    return _failing("open", errno.ENOSPC)


def _no_rename(rank):
    return _failing("rename", errno.EACCES)


@pytest.mark.versions
@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize(
    ("fault", "code"),
    [
        (_no_room, errno.EFBIG),
        (_read_only, errno.EROFS),
        (_no_room_for_run_json, errno.ENOSPC),
        (_no_rename, errno.EACCES),
    ],
)
def test_a_failed_save_is_one_line_and_leaves_the_folder_as_it_was(saved, world, fault, code):
    before, flags = contents(saved.parent), ("--steps", 2, "--checkpoint-dir", saved.parent)
    if world == 1:
        with fault(0):
            results = [run(*flags)]
    else:
        results = on_ranks(world, *flags, fault=fault)
    for status, _, errors in results:
        assert status == 1 and errors.count("\n") == 1
        assert f"cannot write {saved.parent}/step-2" in errors and os.strerror(code) in errors
    assert contents(saved.parent) == before


def _in_own_folder(rank, parent):
    return on_rank(rank, ("--steps", 1, "--checkpoint-dir", parent / str(rank)))


def test_ranks_that_see_different_folders_save_nothing(tmp_path):
    for status, _, errors in run_ranks(2, _in_own_folder, tmp_path):
        assert status == 1 and "__1_0.distcp" in errors and "Every rank must see the same" in errors
    assert not list(tmp_path.rglob("*step*"))

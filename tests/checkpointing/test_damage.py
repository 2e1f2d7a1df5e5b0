"""Checkpoints that storage has spoiled, and saves that were cut short."""

import itertools
import json
import shutil
import threading
import warnings
from pathlib import Path

import jax.numpy as jnp
import pytest
from etils import epath

import jaxhooks as jh
from jaxhooks.checkpointing.manifest import Manifest
from jaxhooks.checkpointing.store import CheckpointStore
from jaxhooks.errors import CheckpointError
from jaxhooks.workdir import files
from tests.checkpointing.stored import (
    files_of,
    flip,
    folders,
    largest_file,
    resume,
    save,
    state_of,
    truncate,
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    for step in (8, 12):
        save(folder, step)
    return folder


@pytest.fixture
def workdir(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "run")


def big_state(step):
    return {"w": jnp.arange(2**19, dtype=jnp.float32) + step}


@pytest.mark.parametrize("damage", [flip, truncate, Path.unlink])
def test_damage_to_any_file_falls_back_to_the_checkpoint_before(saved, tmp_path, damage):
    for number in range(len(files_of(saved, 12))):
        workdir = shutil.copytree(saved, tmp_path / str(number))
        damage(files_of(workdir, 12)[number])
        left = [path.read_bytes() for path in files_of(workdir, 12)]
        assert jh.latest_checkpoint(workdir) == 8
        with pytest.warns(UserWarning, match=r"step 12 is damaged: .* Resuming from step 8\."):
            assert resume(workdir).record == {"step": 8}
        assert folders(workdir) == {"8", "12.damaged"}
        assert [path.read_bytes() for path in files_of(workdir, "12.damaged")] == left


def test_a_bit_flipped_anywhere_in_a_large_file_never_gives_wrong_values(tmp_path):
    save(tmp_path, 1, big_state(1) | {"small": jnp.ones(3)})
    path, reports = largest_file(tmp_path, 1), set()
    size = path.stat().st_size
    for offset in [0, size // 3, *range(size - 1, size - 400, -57)]:
        flip(path, (offset + 0.5) / size)
        try:
            assert (jh.restore(tmp_path)["w"] == big_state(1)["w"]).all()
        except CheckpointError as error:
            reports.add(str(error).partition("is damaged: ")[2])
        flip(path, (offset + 0.5) / size)
    assert "w fails its checksum." in reports


def test_a_bad_index_that_no_digest_covers_counts_as_damage(workdir, monkeypatch):
    monkeypatch.setattr("jaxhooks.checkpointing.manifest._SMALL_FILE_BYTES", 0)  # as on gs://
    many = {str(i): jnp.ones(4) for i in range(12)}  # one fails while the others are being read
    for step in (8, 12):
        save(workdir, step, many)
    (index,) = (workdir / "checkpoints/12/state/d").iterdir()
    for where in range(20):
        flip(index, where / 20)
        with pytest.raises(CheckpointError, match="is damaged: its arrays cannot be read"):
            jh.restore(workdir, step=12)
        flip(index, where / 20)
    flip(index)
    with pytest.warns(UserWarning, match="step 12 is damaged: its arrays cannot be read"):
        assert resume(workdir, many).step == 8


def test_a_step_can_be_damaged_twice_and_both_copies_stay(workdir):
    for _ in range(2):
        truncate(largest_file(workdir, 12))
        with pytest.warns(UserWarning, match="step 12 is damaged"):
            resume(workdir)
        save(workdir, 12, keep=lambda checkpoints: [8])
    assert folders(workdir) == {"8", "12", "12.damaged", "12.damaged-2"}


def test_a_checkpoint_under_another_step_is_not_believed(workdir):
    shutil.copytree(workdir / "checkpoints/8", workdir / "checkpoints/20")
    with pytest.warns(UserWarning, match="step 20 is damaged: it holds step 8"):
        assert resume(workdir).step == 12


def test_with_none_readable_every_start_raises(workdir):
    flip(largest_file(workdir, 12))
    with pytest.warns(UserWarning, match="step 12 is damaged"):
        resume(workdir)
    (workdir / "checkpoints/8/record.json").unlink()
    for _ in range(2):
        with pytest.raises(CheckpointError, match=r"no readable.*\n  8 is damaged: record.json is"):
            resume(workdir)
    shutil.rmtree(workdir / "checkpoints/8")
    with pytest.raises(CheckpointError, match=r"12\.damaged was set aside before"):
        resume(workdir)


def test_a_newer_format_is_refused_by_name_and_left_alone(workdir):
    manifest = workdir / "checkpoints/12/manifest.json"
    manifest.write_text(json.dumps({"format": 2, "laid out": "otherwise"}))
    for read in (resume, jh.restore, jh.latest_checkpoint):
        with pytest.raises(CheckpointError, match="12 has format 2, but this jaxhooks reads up to"):
            read(workdir)
    assert folders(workdir) == {"8", "12"}


def test_a_flipped_bit_in_the_format_number_is_damage(workdir):
    manifest = workdir / "checkpoints/12/manifest.json"
    good = manifest.read_bytes()
    for bit in range(8):
        flip(manifest, (good.index(b"1") + 0.5) / len(good), bit)
        assert jh.latest_checkpoint(workdir) == 8
        manifest.write_bytes(good)
    for newer in (good.replace(b"1", b"2", 1), b'{"format": 3, "sha256": "its own"}'):
        manifest.write_bytes(newer)
        with pytest.raises(CheckpointError, match="Upgrade jaxhooks"):
            jh.latest_checkpoint(workdir)


def test_a_newest_checkpoint_that_has_lost_all_its_files_is_reported(workdir):
    shutil.rmtree(workdir / "checkpoints/12")
    (workdir / "checkpoints/12").mkdir()
    with pytest.warns(UserWarning, match=r"12 is damaged: manifest\.json is missing"):
        assert jh.restore(workdir)["count"] == 8


def test_links_that_lead_nowhere_hide_no_file(workdir):
    for step, number in itertools.product((8, 12), range(20)):
        (workdir / f"checkpoints/{step}/link {number}").symlink_to("nowhere")
    assert resume(workdir).step == 12
    save(workdir, 16, keep=lambda checkpoints: [])
    assert len(list(workdir.glob("checkpoints/*/link *"))) == 40


@pytest.mark.parametrize("step", [12, 16], ids=["replaced", "outdated"])
def test_a_link_to_another_jobs_checkpoint_is_read_and_never_changed(workdir, tmp_path, step):
    branch = tmp_path / "branch"
    (branch / "checkpoints").mkdir(parents=True)
    (branch / "checkpoints/12").symlink_to(workdir / "checkpoints/12")
    assert resume(branch).step == 12
    save(branch, step, state_of(99), keep=lambda checkpoints: [])
    assert (jh.restore(branch)["count"], jh.restore(workdir)["count"]) == (99, 12)


def test_a_file_in_the_place_of_a_checkpoint_is_moved_out_of_the_way(workdir):
    (workdir / "checkpoints/16").write_text("mine")
    save(workdir, 16)
    assert resume(workdir).step == 16
    assert (workdir / "checkpoints/16.abandoned").read_text() == "mine"


def test_retention_deletes_nothing_that_was_set_aside(workdir):
    names = ["1.damaged", "2.torn", "2.torn-2", *(f"{n}.torn" for n in range(9, 15))]
    for name in names:
        shutil.copytree(workdir / "checkpoints/8", workdir / "checkpoints" / name)
    save(workdir, 16, keep=lambda checkpoints: [])
    assert folders(workdir) == {*names, "16"}


@pytest.mark.parametrize(
    ("where", "error"),
    [
        ("jaxhooks.workdir.files.read", PermissionError(13, "Permission denied")),
        ("jaxhooks.workdir.files.sizes", OSError(116, "Stale file handle")),
        ("tensorstore.open", ValueError("UNAVAILABLE: try later")),
        ("tensorstore.open", MemoryError("RESOURCE_EXHAUSTED")),
    ],
)
def test_a_passing_fault_is_raised_and_sets_nothing_aside(workdir, monkeypatch, where, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(where, fail)
    with pytest.raises(type(error)):
        resume(workdir)
    assert folders(workdir) == {"8", "12"}


def test_a_torn_first_save_is_reported_and_the_job_starts_afresh(tmp_path):
    (tmp_path / "checkpoints/0.saving").mkdir(parents=True)
    (tmp_path / "checkpoints/0.saving/record.json").write_text("{")
    with pytest.warns(UserWarning, match="The save of step 0 was cut short"):
        assert resume(tmp_path) is None
    assert resume(tmp_path) is None
    assert folders(tmp_path) == {"0.torn"}


@pytest.mark.parametrize("step", [16, 12, 10], ids=["next", "replaced", "after a rollback"])
def test_a_kill_between_any_two_file_operations_leaves_a_good_checkpoint(
    workdir, tmp_path, monkeypatch, step
):
    moments = []

    def copying_first(operation):
        def run(*arguments):
            moments.append(shutil.copytree(workdir, tmp_path / str(len(moments))))
            return operation(*arguments)

        return run

    with monkeypatch.context() as patch:
        for name in ("write", "move_file", "move_folder", "remove"):
            patch.setattr(files, name, copying_first(getattr(files, name)))
        save(workdir, step, state_of(99), keep=lambda checkpoints: [])
    outcomes = []
    for moment in [*moments, workdir]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", f"The save of step {step} was cut short")
            restored = resume(moment)
        outcomes.append((restored.step, int(restored.leaves[0])))
        assert all(Manifest.read_complete(epath.Path(path)) for path in _whole(moment))
    assert [outcome for outcome, _ in itertools.groupby(outcomes)] == [(12, 12), (step, 99)]


def _whole(workdir):
    found = (workdir / "checkpoints").iterdir()
    return [path for path in found if path.name.isdigit() and any(path.iterdir())]


def test_nothing_is_deleted_before_the_new_checkpoint_is_durable(workdir, monkeypatch):
    events = []

    def noting(operation):
        def run(disk, path, *rest, **options):
            events.append((operation.__name__, Path(path).relative_to(workdir).as_posix()))
            return operation(disk, path, *rest, **options)

        return run

    for name in ("sync", "move_folder", "move_file"):
        monkeypatch.setattr(files.LocalDisk, name, noting(getattr(files.LocalDisk, name)))
    save(workdir, 16, keep=lambda checkpoints: [])
    renamed = events.index(("move_folder", "checkpoints/16.saving"))
    synced = {path.removesuffix(".draft") for _, path in events[:renamed]}
    for path in files_of(workdir, 16):
        assert path.relative_to(workdir).as_posix().replace("/16/", "/16.saving/") in synced
    first_deletion = events.index(("move_file", "checkpoints/8/manifest.json"))
    assert ("sync", "checkpoints") in events[renamed:first_deletion]


def test_a_save_that_is_given_up_leaves_the_others_valid(workdir, monkeypatch):
    from jaxhooks.checkpointing.arrays import ArrayWrite

    go_on, finish = threading.Event(), ArrayWrite.finish
    monkeypatch.setattr(ArrayWrite, "finish", lambda self: go_on.wait() and finish(self))
    checkpoints = CheckpointStore(epath.Path(workdir))
    checkpoints.save(16, state_of(16), {}, metrics={}, keep=lambda checkpoints: [])
    checkpoints.cancel()
    go_on.set()
    assert resume(workdir).step == 12
    assert folders(workdir) == {"8", "12"}


def test_a_save_that_orbax_leaves_without_an_index_fails(workdir, monkeypatch):
    monkeypatch.setattr("jaxhooks.checkpointing.orbax_paths._LiteralPath.glob", lambda *_: iter([]))
    with pytest.raises(CheckpointError, match="Could not save the checkpoint of step 16"):
        save(workdir, 16, keep=lambda checkpoints: [])
    assert folders(workdir) == {"8", "12"}

"""Storage that fails for a while, a workdir that is taken, and checkpoints that are gone."""

import errno
import os
import shutil
import signal
import threading
from types import SimpleNamespace

import jax
import psutil
import pytest

import jaxhooks as jh
from jaxhooks.workdir import files
from tests import probe
from tests.checkpointing import stored
from tests.debug.nan import jobs
from tests.summaries import readers

pytestmark = pytest.mark.slow


@pytest.fixture
def storage(monkeypatch):
    """Its `is_down(step)` says which saves fail, and `tries` lists their steps."""

    class Storage:
        def __init__(self):
            self.tries = []

    storage, replace = Storage(), os.replace

    def flaky(source, target):
        if target.name == "record.json":
            storage.tries.append(step := int(target.parent.name.partition(".")[0]))
            if storage.is_down(step):
                raise OSError(errno.EIO, "Input/output error")
        replace(source, target)

    monkeypatch.setattr(os, "replace", flaky)
    return storage


def saver(**options):
    return jh.CheckpointSaverHook(**{"every_steps": 10, "keep": None} | options)


def at(step, act):
    return jh.CallbackHook(lambda ctx: ctx.step == step and act(ctx), every_steps=step)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("failing", [0, 20, 30])
def test_a_save_that_fails_once_is_made_after_all(tmp_path, storage, caplog, failing, mesh):
    storage.is_down = lambda step: step == failing and storage.tries.count(step) == 1
    assert probe.train(steps=30, workdir=tmp_path, hooks=[saver()], mesh=mesh).step == 30
    assert probe.saved_steps(tmp_path) == [0, 10, 20, 30]
    assert jh.restore(tmp_path, step=failing)["hash"] == probe.hash_after(failing)
    assert f"Could not save the checkpoint of step {failing} " in caplog.text
    assert "Storage works again" in caplog.text


def test_where_the_host_has_no_copy_the_next_try_is_of_a_later_step(tmp_path, storage, monkeypatch):
    monkeypatch.setattr("jaxhooks.checkpointing.saving.is_on_cpu", lambda sharding: False)
    storage.is_down = lambda step: step == 10
    stop = jh.CallbackHook(
        lambda ctx: jh.latest_checkpoint(tmp_path) and ctx.request_stop(), every_steps=7
    )
    probe.train(workdir=tmp_path, hooks=[saver(first_step=10, every_steps=10**9), stop])
    later = probe.saved_steps(tmp_path)[1]
    assert jh.restore(tmp_path, step=later)["hash"] == probe.hash_after(later)


def test_training_goes_on_through_bad_minutes(tmp_path, storage):
    clock = probe.Ticker(secs_per_step=1)
    storage.is_down = lambda step: 100 <= clock() < 700
    probe.train(steps=1000, workdir=tmp_path, hooks=[clock, saver(every_steps=100)], clock=clock)
    assert probe.saved_steps(tmp_path)[-4:] == [700, 800, 900, 1000]


@pytest.mark.parametrize("comes_back", [False, True])
def test_after_half_an_hour_there_is_one_last_try_of_the_newest_step(tmp_path, storage, comes_back):
    def train():
        hooks = [clock, saver(first_step=10, every_steps=10**9), stop]
        probe.train(workdir=tmp_path, hooks=hooks, clock=clock, steps_per_run=1)

    clock = probe.Ticker(secs_per_step=10)
    stop = jh.CallbackHook(
        lambda ctx: jh.latest_checkpoint(tmp_path) and ctx.request_stop(), every_steps=7
    )
    storage.is_down = lambda step: step == 10 or (step > 10 and not comes_back)
    if comes_back:
        train()
        assert probe.saved_steps(tmp_path)[1] >= 190
    else:
        with pytest.raises(jh.CheckpointError, match=r"checkpoint of step 10 .*Input/output error"):
            train()
        assert set(storage.tries[:-1]) == {0, 10}
        assert storage.tries[-1] >= 190
        assert probe.saved_steps(tmp_path) == [0]


def test_a_rollback_reaches_a_checkpoint_that_storage_has_not_taken_yet(tmp_path, storage):
    guard = jh.NanTensorHook(action="rollback")
    storage.is_down = lambda step: step == 10 and not guard.rollbacks
    result = jobs.train(jobs.batches(20, loss=[14]), guard, saver(), workdir=tmp_path)
    assert result.state["hash"] == jobs.hash_after(20, but=range(11, 15))


def test_the_save_at_a_signal_and_that_of_a_loop_are_tried_again(tmp_path, storage):
    storage.is_down = lambda step: step > 0 and storage.tries.count(step) <= 2
    with pytest.raises(SystemExit):
        probe.train(workdir=tmp_path, hooks=[at(5, lambda _: signal.raise_signal(signal.SIGTERM))])
    with jh.Loop(probe.step, probe.state(), workdir=tmp_path) as loop:
        loop.advance(probe.batch(6))
        loop.save()
        assert probe.saved_steps(tmp_path) == [0, 5, 6]


def test_an_error_of_a_retention_is_not_waited_out(tmp_path):
    class Keeper(jh.Hook):
        def begin(self, ctx):
            ctx.keep_checkpoints(lambda checkpoints: calls.append(1) or 1 / 0)

    calls = []
    with pytest.raises(jh.CheckpointError, match="division by zero"):
        probe.train(workdir=tmp_path, hooks=[Keeper()], default_hooks=False)
    assert calls == [1]


@pytest.mark.parametrize("is_taken", [False, True])
def test_a_job_whose_workdir_is_deleted_writes_nothing_there_and_says_so(tmp_path, is_taken):
    workdir, seen = tmp_path / "job", []

    def delete(ctx):
        readers.wait_until(lambda: (workdir / "provenance/start-0001.json").exists())
        readers.wait_until(lambda: len(list(workdir.glob("provenance/*"))) > 1)
        ctx.writer.flush()
        workdir.rename(tmp_path / "doomed")  # at one stroke, since threads are writing
        shutil.rmtree(tmp_path / "doomed")
        if is_taken:
            other = threading.Thread(target=lambda: probe.train(steps=2, workdir=workdir))
            other.start()
            other.join()
        seen.append(contents(tmp_path))

    class Synchronous(jh.Hook):
        def after_save(self, ctx):
            pass

    hooks = [Synchronous(), at(15, delete), saver(), jh.SummarySaverHook(every_steps=1)]
    with pytest.raises(jh.CheckpointError, match="was deleted, or another job has started there"):
        probe.train(workdir=workdir, hooks=hooks)
    assert seen == [contents(tmp_path)]


def test_a_job_goes_on_if_only_its_lock_is_deleted(tmp_path):
    hooks = [at(5, lambda _: (tmp_path / "trainer.lock").unlink()), saver()]
    probe.train(steps=20, workdir=tmp_path, hooks=hooks)
    assert probe.saved_steps(tmp_path) == [0, 10, 20]


def test_a_workdir_that_is_away_for_a_while_is_waited_for(tmp_path, caplog):
    def bring_back(ctx):
        assert not workdir.exists()
        away.rename(workdir)

    def take_away(ctx):
        jh.restore(workdir, wait_secs=100)
        workdir.rename(away)

    workdir, away = tmp_path / "job", tmp_path / "away"
    hooks = [at(5, take_away), saver(), at(25, bring_back), jh.SummarySaverHook(every_steps=1)]
    probe.train(steps=30, workdir=workdir, hooks=hooks, default_hooks=False)
    assert probe.saved_steps(workdir)[-2:] == [20, 30]
    assert readers.steps(workdir / "logs/train") == list(range(1, 31))
    assert "was moved, or is no longer mounted" in caplog.text


def test_a_deleted_newest_checkpoint_gets_one_notice(tmp_path, caplog):
    probe.train(steps=30, workdir=tmp_path, hooks=[saver()])
    shutil.rmtree(tmp_path / "checkpoints/30")
    for _ in range(2):
        probe.train(steps=20, workdir=tmp_path)
    notice = "checkpoints/30 was saved, and has been deleted or moved since. Resuming from step 20."
    assert caplog.text.count(notice) == 1


def test_with_no_checkpoint_left_every_start_raises(tmp_path):
    probe.train(steps=30, workdir=tmp_path, hooks=[saver(keep=1)])
    shutil.rmtree(tmp_path / "checkpoints/30")
    for _ in range(2):
        with pytest.raises(jh.CheckpointError, match=r"30 was saved, and has been deleted"):
            probe.train(steps=40, workdir=tmp_path)


@pytest.mark.parametrize("has_older", [False, True])
def test_a_link_to_a_checkpoint_that_its_owner_has_pruned_is_told_of(tmp_path, caplog, has_older):
    if has_older:
        probe.train(steps=10, workdir=tmp_path)
    (tmp_path / "checkpoints").mkdir(exist_ok=True)
    (tmp_path / "checkpoints/30").symlink_to(tmp_path / "other/checkpoints/30")
    if has_older:
        probe.train(steps=30, workdir=tmp_path)
        assert "other/checkpoints/30, which is gone. Resuming from step 10." in caplog.text
        assert jh.latest_checkpoint(tmp_path) == 30
    else:
        with pytest.raises(jh.CheckpointError, match=r"30 is a link to .*, which is gone"):
            probe.train(steps=40, workdir=tmp_path)


def test_a_crash_loop_leaves_at_most_three_torn_saves(tmp_path):
    stored.save(tmp_path, 1)
    for _ in range(6):
        (tmp_path / "checkpoints/2.saving").mkdir()
        (tmp_path / "checkpoints/2.saving/record.json").write_text("{}")
        with pytest.warns(UserWarning, match="cut short"):
            stored.resume(tmp_path)
    assert len(list(tmp_path.glob("checkpoints/*.torn*"))) == 3


@pytest.mark.devices(8)
@pytest.mark.parametrize("spec", [jax.P(), jax.P("model")], ids=["whole", "split and replicated"])
def test_replicas_are_compared_however_a_leaf_is_split(tmp_path, spec):
    def drift(w):
        return w + (jax.lax.axis_index("data") == 2) * (jax.lax.axis_index("model") == 1)

    def step(state, batch):
        w = jax.shard_map(drift, in_specs=spec, out_specs=spec, check_vma=False)(state["w"])
        return state | {"w": w}, {"loss": 0.0}

    mesh = jh.make_mesh(data=4, model=2)
    named = "5" if spec == jax.P() else r"4 \(.*\) and device 5"
    with pytest.raises(jh.CheckpointError, match=rf"state\['w'\] .* on device {named} \(process 0"):
        probe.train(
            step_fn=step,
            steps=2,
            workdir=tmp_path,
            mesh=mesh,
            sharding={"hash": jax.P(), "count": jax.P(), "w": spec},
        )
    assert probe.saved_steps(tmp_path) == [0]


def mounted(monkeypatch, folder, device, kind, options="rw"):
    mounts = [*psutil.disk_partitions(all=True)]
    mounts.append(SimpleNamespace(device=device, mountpoint=str(folder), fstype=kind, opts=options))
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)


@pytest.mark.parametrize(
    ("device", "kind", "address"),
    [("lab", "fuse.gcsfuse", "gs://lab/runs/a"), ("gcsfuse", "fuse", "gs://runs/a")],
)
def test_a_gcsfuse_mount_is_refused_with_the_address_to_use(
    tmp_path, monkeypatch, device, kind, address
):
    mounted(monkeypatch, tmp_path, device, kind)
    with pytest.raises(ValueError, match=f"in a gcsfuse mount.*'{address}'"):
        probe.train(steps=1, workdir=tmp_path / "runs/a")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("options", ["rw,localflock", "vers=3,local_lock=all"])
def test_where_a_lock_binds_one_node_a_lease_keeps_a_second_trainer_out(
    tmp_path, monkeypatch, options
):
    def start_another(ctx):
        with pytest.raises(RuntimeError, match=r"Another trainer is running .*, on "):
            probe.train(steps=9, workdir=tmp_path)

    probe.train(steps=1, workdir=tmp_path)  # which leaves the file of a lock
    mounted(monkeypatch, tmp_path, "server:/", "nfs", options)
    monkeypatch.setattr("jaxhooks.workdir.claims.RENEWAL_SECS", 0.05)
    assert probe.train(steps=3, workdir=tmp_path, hooks=[at(2, start_another)]).step == 3
    assert not (tmp_path / "trainer.lock").exists()


def test_a_clients_own_error_after_the_commit_is_waited_out_too(tmp_path, monkeypatch):
    def flaky(path):
        if threading.current_thread().name == "jaxhooks-save-10" and not failed:
            failed.append(True)
            raise Exception("HTTP 503")
        return subfolders(path)

    failed, subfolders = [], files.subfolders
    monkeypatch.setattr(files, "subfolders", flaky)
    assert probe.train(steps=30, workdir=tmp_path, hooks=[saver()]).step == 30
    assert failed


def test_a_best_step_that_is_given_up_leaves_room_for_the_next_best(tmp_path, storage, caplog):
    scores = {10: 5, 20: 1, 30: 4, 40: 2, 50: 3, 60: 6}
    score = jh.CallbackHook(lambda ctx: ctx.metrics.update(score=scores[ctx.step]), every_steps=10)
    storage.is_down = lambda step: step == 20

    def wait(ctx):
        jh.restore(tmp_path, step=30, wait_secs=100)
        for thread in threading.enumerate():
            if thread.name == "jaxhooks-save-30":
                thread.join()

    hooks = [score, saver(every_steps=30, keep_best="score", best="min"), at(35, wait)]
    probe.train(steps=60, workdir=tmp_path, hooks=hooks)
    with pytest.raises(ValueError, match=r"at step 20, but .* its save failed.* step=40"):
        jh.best_checkpoint(tmp_path, "score")
    assert "The checkpoint of step 20 is given up for that of step 30." in caplog.text

"""A checkpoint that stays only for some members' best scores is cut down to those members."""

import json
import shutil
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from click.testing import CliRunner

import jaxhooks as jh
from jaxhooks.checkpointing.commits import Commits
from jaxhooks.cli import main
from jaxhooks.workdir import files
from tests import members
from tests.cluster.processes import ROOT

WIDTH = 4096
PEAKS = list(range(1, 15))


def init(peak, width=WIDTH):
    return {
        "w": jnp.arange(width, dtype=jnp.float32) * peak,
        "half": jnp.full((2, 3), peak, jnp.bfloat16),
        "odd": peak % 2 == 1,
        "empty": jnp.zeros((0, 2)),
        "key": jax.random.key(peak),
        "count": 0,
        "name": "tiny",
    }


def step(state, batch, member):
    count = state["count"] + 1
    moved = {"w": state["w"] + 1, "key": jax.random.fold_in(state["key"], 0), "count": count}
    return state | moved, {"loss": 1.0 * abs(count - member["peak"])}


def state_at(count, peak, width=WIDTH):
    state = init(peak, width)
    for _ in range(count):
        state, _ = step(state, None, {"peak": peak})
    return jax.tree.map(lambda leaf: leaf if isinstance(leaf, str) else jnp.asarray(leaf), state)


def train(workdir, peaks=PEAKS, *, steps=16, hooks=(), score=None, width=WIDTH, **settings):
    """Unless `score` says otherwise, each member is best at the step of its peak."""

    def evaluate(ctx):
        ctx.metrics["eval/loss"] = ctx.metrics["loss"] if score is None else score(ctx.step)

    hooks = hooks or [jh.CheckpointSaverHook(keep=1, keep_best="eval/loss")]
    return members.train(
        jh.grid(peak=peaks),
        None,
        step_fn=step,
        state=lambda peak: init(peak, width),
        steps=steps,
        workdir=workdir,
        hooks=[jh.CallbackHook(evaluate, every_steps=1), *hooks],
        default_hooks=False,
        **settings,
    )


def assert_bests(workdir, bests, peaks=PEAKS, width=WIDTH):
    for member, (best, peak) in enumerate(zip(bests, peaks, strict=True)):
        assert jh.best_checkpoint(workdir, member=member) == best
        found = jh.restore(workdir, step=best, member=member, like=state_at(0, 0, width))
        members.assert_same(found, state_at(best, peak, width))


def status(workdir, *options):
    answer = CliRunner().invoke(main, ["status", str(workdir), "--json", *options])
    return answer.exit_code, {e["folder"]: e for e in json.loads(answer.stdout)["checkpoints"]}


@pytest.fixture(scope="module")
def thinned(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("thinned")
    train(workdir)
    return workdir


@pytest.fixture
def copy(thinned, tmp_path):
    return shutil.copytree(thinned, tmp_path / "copy")


def test_each_members_best_state_is_kept_and_little_else(thinned):
    assert_bests(thinned, PEAKS)
    assert jh.checkpoints(thinned) == [13, 14, 16]  # two are thinned at a save, from the tenth on
    stored = sum(path.stat().st_size for path in (thinned / "checkpoints").rglob("*"))
    assert stored < 5 * len(PEAKS) * WIDTH * 4


def test_a_thinned_checkpoint_gives_a_part_or_plain_containers(thinned):
    plain = jh.restore(thinned, step=3, member=2)
    assert (plain["count"], plain["name"], plain["half"].dtype) == (3, "tiny", jnp.bfloat16)
    assert plain["key"] == state_at(3, 3)["key"]
    part = jh.restore(thinned, step=3, member=2, like={"w": np.zeros(WIDTH, np.float32)})
    assert np.array_equal(part["w"], np.arange(WIDTH) * 3 + 3)


def test_asking_for_what_was_thinned_away_says_what_is_there(thinned, tmp_path):
    there = r"best step it is: 2\. Read one with .*step=3, member=2.*The steps \[13, 14, 16\]"
    with pytest.raises(FileNotFoundError, match=f"no state of member 5 at step 3.*{there}"):
        jh.restore(thinned, step=3, member=5)
    with pytest.raises(FileNotFoundError, match=f"no whole checkpoint at step 3.*{there}"):
        train(tmp_path, start_from=jh.Fork(thinned, step=3))


def test_a_few_checkpoints_stay_whole(tmp_path):
    train(tmp_path, [1, 2, 3], steps=5)
    assert jh.checkpoints(tmp_path) == [1, 2, 3, 5]


@pytest.mark.slow
def test_early_stopping_takes_room_for_one_best_state_a_member(tmp_path):
    hooks = [jh.EarlyStoppingHook(patience=2), jh.CheckpointSaverHook(keep=1)]
    assert train(tmp_path, hooks=hooks, steps=100).step == 16
    assert_bests(tmp_path, PEAKS)
    assert len(jh.checkpoints(tmp_path)) <= 3


@pytest.mark.heavy
@pytest.mark.parametrize("seed", range(2))
def test_random_scores_through_restarts_leave_each_best_and_no_other_member(tmp_path, seed):
    random = np.random.default_rng(seed)
    peaks = list(range(24))
    scores = random.random((40, len(peaks)))
    hooks = [jh.CheckpointSaverHook(keep=2, keep_every=10, keep_best="eval/loss")]
    for steps in [*sorted(random.choice(range(5, 40), 2, replace=False)), 40]:
        train(tmp_path, peaks, steps=steps, hooks=hooks, score=lambda step: scores[step - 1])
        bests = scores[:steps].argmin(axis=0) + 1
        assert_bests(tmp_path, bests, peaks)
    assert {10, 20, 30, 40} <= set(jh.checkpoints(tmp_path))
    kept = [tuple(path.parts[-2:]) for path in tmp_path.glob("checkpoints/thinned/*/*.bin")]
    assert len(kept) > 8
    assert set(kept) <= {(str(best), f"member_{member}.bin") for member, best in enumerate(bests)}


@pytest.mark.slow
def test_a_start_without_the_rule_keeps_the_thinned_bests(copy):
    train(copy, steps=18, hooks=[jh.CheckpointSaverHook(every_steps=1)])
    assert_bests(copy, PEAKS)


@pytest.mark.slow
@pytest.mark.parametrize("failing", ["write", "delete"])
def test_a_checkpoint_that_cannot_be_thinned_stays_whole_until_it_can(tmp_path, caplog, failing):
    write = files.write

    def refuse_thinned(path, *more, **options):
        if "thinned" in path.parts[-3:] and path.name.startswith("manifest"):
            raise OSError("the disk is full")
        return write(path, *more, **options)

    faults = {
        "write": mock.patch.object(files, "write", refuse_thinned),
        "delete": mock.patch.object(Commits, "delete", side_effect=OSError("the disk is gone")),
    }
    with faults[failing]:
        train(tmp_path, steps=14)
    assert "Could not thin the checkpoint of step 1, so it stays whole: the disk is" in caplog.text
    assert set(PEAKS) <= set(jh.checkpoints(tmp_path))
    assert_bests(tmp_path, PEAKS)

    hooks = [jh.CheckpointSaverHook(every_steps=1, keep=1, keep_best="eval/loss")]
    train(tmp_path, steps=22, hooks=hooks)
    assert jh.checkpoints(tmp_path) == [22]
    assert_bests(tmp_path, PEAKS)


@pytest.mark.slow
def test_going_back_sets_later_thinned_checkpoints_aside(tmp_path):
    hooks = [jh.CheckpointSaverHook(keep=1, keep_every=5, keep_best="eval/loss")]
    train(tmp_path, steps=16, hooks=hooks)
    for step in jh.checkpoints(tmp_path):
        if step > 10:
            (tmp_path / f"checkpoints/{step}/record.json").write_text("")
    with pytest.warns(UserWarning, match="is damaged"):
        train(tmp_path, steps=11, hooks=hooks)
    assert_bests(tmp_path, [min(peak, 11) for peak in PEAKS])
    assert (tmp_path / "checkpoints/12.abandoned/member_11.bin").exists()


def test_status_lists_the_members_and_finds_a_flipped_bit(copy):
    code, folders = status(copy, "--verify")
    found = folders["thinned/3"]
    assert (code, found["health"], found["members"]) == (0, "verified", [2])

    path = copy / "checkpoints/thinned/3/member_2.bin"
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    code, folders = status(copy, "--verify")
    assert (code, folders["thinned/3"]["health"]) == (1, "damaged")
    with pytest.raises(jh.CheckpointError, match=r"member_2\.bin has changed"):
        jh.restore(copy, step=3, member=2)


def test_a_stored_job_with_thinned_checkpoints_is_read_and_resumed(tmp_path):
    """The fixture was saved at every step, up to step 14, with `keep=1` and `keep_best`."""
    workdir = shutil.copytree(ROOT / "tests/fixtures/thinned-1", tmp_path / "resumed")
    assert_bests(workdir, PEAKS[:9], PEAKS[:9], width=2)
    train(workdir, PEAKS[:9], steps=15, width=2, hooks=[jh.CheckpointSaverHook()])
    assert_bests(workdir, PEAKS[:9], PEAKS[:9], width=2)
    assert jh.checkpoints(workdir) == [14, 15]

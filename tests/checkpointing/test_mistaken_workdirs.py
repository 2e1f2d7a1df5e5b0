"""A checkpoint that Orbax or Flax wrote for another program is no workdir, and is left as it is."""

import re
import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest
from click.testing import CliRunner
from flax import serialization

import jaxhooks as jh
from jaxhooks.cli import status
from tests.checkpointing.stored import save

STATE = {"w": np.ones(3, "f4")}
WORDS = "is a plain Orbax checkpoint"
# By the layout's name, where each folder that Orbax wrote lies in the workdir.
LAYOUTS = {
    "one checkpoint": {".": "plain"},
    "a manager": {".": "manager"},
    "a manager with a prefix": {"checkpoint_0005": "manager/5"},
    "a manager in checkpoints/": {"checkpoints": "manager"},
    "an older manager": {"checkpoints/5/default": "manager/5/default"},
    "an item named as ours is": {"checkpoints/5": "items/5"},
    "one checkpoint as a step": {"checkpoints/5": "plain"},
}


def step(state, batch):
    return {"w": state["w"] + 1}, {"loss": 0.0}


def score(state, batch):
    return {"loss": batch.mean()}


def train(workdir, steps=2, **options):
    return jh.train(step, STATE, None, steps=steps, workdir=workdir, **options)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    root = tmp_path_factory.mktemp("orbax")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(root / "plain", STATE)
    with ocp.CheckpointManager(root / "manager") as manager:
        for number in (1, 5):
            manager.save(number, args=ocp.args.StandardSave(STATE))
    with ocp.CheckpointManager(root / "items") as manager:
        manager.save(5, args=ocp.args.Composite(state=ocp.args.StandardSave(STATE)))
    return root


@pytest.fixture(params=LAYOUTS)
def theirs(request, written, tmp_path):
    for place, source in LAYOUTS[request.param].items():
        shutil.copytree(written / source, tmp_path / "theirs" / place)
    return tmp_path / "theirs"


def test_every_reader_of_workdirs_calls_it_what_it_is(theirs):
    before = contents(theirs)
    for read in (
        jh.checkpoints,
        jh.latest_checkpoint,
        jh.best_checkpoint,
        lambda folder: jh.evaluate_checkpoints(score, STATE, [np.ones(8)], folder),
    ):
        with pytest.raises(jh.CheckpointError, match=WORDS):
            read(theirs)
    shown = CliRunner().invoke(status.command, [str(theirs), "--verify"])
    assert shown.exit_code == 1 and WORDS in shown.output and "damaged" not in shown.output
    assert contents(theirs) == before


def test_training_there_is_refused_and_changes_none_of_its_files(theirs):
    before = contents(theirs)
    for _ in range(2):
        with pytest.raises(jh.CheckpointError, match=WORDS):
            train(theirs)
    assert contents(theirs) == before


def test_the_refusal_names_a_source_that_can_be_read(theirs):
    with pytest.raises(jh.CheckpointError) as caught:
        train(theirs)
    source = re.search(r"jh.Fork\('(.*)'\)", str(caught.value))[1]
    assert jh.restore(source, {"w": np.zeros(3, "f4")})["w"].tolist() == [1, 1, 1]


@pytest.mark.parametrize("name", ["checkpoint_5", "checkpoints/checkpoint_5", "step-5.msgpack"])
def test_a_job_does_not_start_anew_beside_the_steps_that_flax_saved(name, tmp_path):
    file = tmp_path / "theirs" / name
    file.parent.mkdir(parents=True)
    file.write_bytes(serialization.to_bytes({"w": np.full(3, 6, "f4")}))
    before = contents(tmp_path)
    for use in (jh.latest_checkpoint, train):
        with pytest.raises(jh.CheckpointError, match="is a checkpoint of Flax's") as caught:
            use(tmp_path / "theirs")
    assert contents(tmp_path) == before

    source = re.search(r"jh.Fork\('(.*)'\)", str(caught.value))[1]
    result = train(tmp_path / "ours", 7, start_from=jh.Fork(source))
    assert result.state["w"].tolist() == [8, 8, 8]


def test_a_workdir_may_hold_other_files_and_those_that_its_job_saves_with_flax(tmp_path):
    def keep(ctx):
        (tmp_path / "checkpoint_1").write_bytes(serialization.to_bytes(STATE))

    (tmp_path / "resnet_50.msgpack").write_bytes(serialization.to_bytes(STATE))
    (tmp_path / "step_1").write_text("Fetch the data.")
    train(tmp_path, hooks=[jh.CallbackHook(keep, every_steps=1)])
    assert train(tmp_path, 4).state["w"].tolist() == [5, 5, 5]


def test_a_link_to_a_deleted_checkpoint_hinders_neither_a_start_nor_a_resume(tmp_path):
    (tmp_path / "best_step_1").symlink_to("checkpoints/1")
    train(tmp_path)
    assert train(tmp_path, 4).state["w"].tolist() == [5, 5, 5]


@pytest.mark.parametrize("library", ["flax", "orbax"])
def test_a_damaged_record_of_its_start_does_not_make_a_job_foreign(library, written, tmp_path):
    train(tmp_path)
    if library == "flax":
        (tmp_path / "checkpoint_1").write_bytes(serialization.to_bytes(STATE))
    else:
        shutil.copytree(written / "plain", tmp_path / "weights_1")
    (tmp_path / "last_start.json").write_text("{")
    assert train(tmp_path, 4).state["w"].tolist() == [5, 5, 5]


def test_one_among_a_jobs_own_is_not_set_aside(written, tmp_path):
    train(tmp_path)
    before = contents(folder := shutil.copytree(written / "items/5", tmp_path / "checkpoints/5"))
    with pytest.raises(jh.CheckpointError, match=f"checkpoints/5 {WORDS}"):
        train(tmp_path, 8)
    assert contents(folder) == before


@pytest.mark.parametrize("saved", [3, 5])
def test_a_save_neither_replaces_one_nor_abandons_it(saved, written, tmp_path):
    save(tmp_path, 9)
    before = contents(folder := shutil.copytree(written / "items/5", tmp_path / "checkpoints/5"))
    with pytest.raises(jh.CheckpointError, match=WORDS):
        save(tmp_path, saved)
    assert contents(folder) == before


def test_a_job_may_keep_orbax_checkpoints_in_its_workdir(written, tmp_path):
    def keep(ctx):
        shutil.copytree(written / "plain", tmp_path / "weights_1", dirs_exist_ok=True)

    shutil.copytree(written / "plain", tmp_path / "pretrained")
    hooks = [jh.CallbackHook(keep, every_steps=1)]
    train(tmp_path, hooks=hooks)
    shutil.copytree(written / "plain", tmp_path / "checkpoints/2/extra")
    assert train(tmp_path, 4).state["w"].tolist() == [5, 5, 5]


@pytest.mark.parametrize("part", ["checkpoints", "checkpoints/2", "checkpoints/2/state"])
def test_a_part_of_a_workdir_is_not_taken_for_a_workdir(part, tmp_path):
    train(tmp_path)
    before = contents(tmp_path)
    for use in (jh.restore, jh.latest_checkpoint, train):
        with pytest.raises(jh.CheckpointError, match=f"Give {tmp_path} in its place") as caught:
            use(tmp_path / part)
        assert ("step=2" in str(caught.value)) == ("2" in part)
    assert contents(tmp_path) == before


def test_workdirs_may_be_named_like_a_jobs_folders(tmp_path):
    for name in ("checkpoints/1", "checkpoints/2", "checkpoints"):
        assert jh.latest_checkpoint(tmp_path / name) is None
        assert train(tmp_path / name).step == jh.latest_checkpoint(tmp_path / name) == 2


def test_our_own_without_its_manifest_and_record_is_damaged(tmp_path):
    train(tmp_path)
    for path in tmp_path.glob("checkpoints/*/*.json"):
        path.unlink()
    with pytest.raises(jh.CheckpointError, match=r"damaged: manifest\.json is missing"):
        jh.restore(tmp_path)

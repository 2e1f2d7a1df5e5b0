"""Programs outlast their process, and a bad cache costs only a compilation."""

import os
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxhooks as jh
from jaxhooks.checkpointing import store
from jaxhooks.programs import compile_cache, reuse
from tests import probe

pytestmark = pytest.mark.gpu


@pytest.fixture
def compiled(monkeypatch):
    """Gets an item for each of jaxhooks' programs that reaches the compiler."""
    seen, compile_with = [], reuse.compile_with
    monkeypatch.setattr(reuse, "compile_with", lambda *a: seen.append(1) or compile_with(*a))
    return seen


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Trains as a new process would, which has no program in its memory."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))

    def start(**settings):
        reuse._Known.current().programs.clear()
        compile_cache.CompileCache._begun.clear()
        return probe.train(**{"steps": 5, "default_hooks": False} | settings)

    return start


@pytest.fixture
def jax_cache(tmp_path):
    jax.config.update("jax_compilation_cache_dir", str(tmp_path / "jax"))
    compile_cache.reset_cache()
    yield tmp_path / "jax"
    jax.config.update("jax_compilation_cache_dir", None)
    compile_cache.reset_cache()


def programs(folder):
    return sorted(folder.rglob("*.program"))


def step_from(source):
    module = types.ModuleType("model")
    exec(compile(source, "model.py", "exec"), module.__dict__)
    return module.step


def test_by_default_a_restart_compiles_nothing_and_the_folder_is_private(start, compiled, tmp_path):
    def job(steps):
        evaluation = jh.EvalHook(lambda s, b: {"w": s["w"].sum()}, probe.batches(2), at_end=True)
        hooks = [evaluation, jh.CheckpointSaverHook(at_end=True)]
        return start(steps=steps, workdir=tmp_path / "job", hooks=hooks)

    job(5)
    assert len(compiled) >= 2
    compiled.clear()
    result = job(9)
    assert not compiled
    assert result.state["hash"] == probe.hash_after(9)
    assert (tmp_path / "home/jaxhooks/programs").stat().st_mode & 0o077 == 0
    assert not programs(tmp_path / "job")


def test_a_population_on_all_devices_gets_the_same_bits_from_the_cache(start, compiled):
    def step(w, batch, member, key):
        w = w - member["rate"] * jax.random.normal(key, w.shape)
        return w, {"loss": w.sum()}

    job = {"step_fn": step, "state": lambda: jnp.ones(3), "mesh": jh.make_mesh(), "seed": 0}
    first = start(members=jh.grid(rate=[0.1, 0.2, 0.3]), **job)
    compiled.clear()
    again = start(members=jh.grid(rate=[0.1, 0.2, 0.3]), **job)
    assert not compiled
    probe.assert_same_bits(first.state, again.state)


@pytest.mark.devices(2)
def test_no_program_of_other_devices_is_loaded_early(start, mesh_of, tmp_path, monkeypatch):
    job = {"workdir": tmp_path / "job", "hooks": [jh.CheckpointSaverHook()]}
    start(mesh=mesh_of(2), **job)
    loads = []
    monkeypatch.setattr(
        compile_cache.serialize_executable, "deserialize_and_load", lambda *a: loads.append(a)
    )
    assert start(steps=9, **job).state["hash"] == probe.hash_after(9)
    assert not loads


@pytest.mark.slow
def test_the_first_resume_of_a_built_state_finds_a_step_that_draws(start, compiled, tmp_path):
    def step(w, batch, key):
        return w + jax.random.normal(key, w.shape), {"loss": w.sum()}

    def build():
        return jax.random.normal(jax.random.key(0), (3,))

    job = {"step_fn": step, "state": build, "seed": 0, "workdir": tmp_path / "job"}
    for steps in (2, 4):
        jax.clear_caches()
        compiled.clear()
        with jax.log_compiles(steps == 4):
            start(steps=steps, hooks=[jh.CheckpointSaverHook()], **job)
    assert not compiled


@pytest.mark.parametrize("harm", ["torn", "flipped", "empty", "another's"])
def test_a_bad_entry_costs_one_compilation_and_is_replaced(harm, start, compiled, tmp_path):
    start(compile_cache=tmp_path / "other", step_fn=lambda s, b: (s | {"count": 9}, {"loss": 0.0}))
    start(compile_cache=tmp_path / "cache")
    (entry,), (other,) = programs(tmp_path / "cache"), programs(tmp_path / "other")
    good = entry.read_bytes()
    bad = {"torn": good[:-9], "flipped": good[:99] + bytes([good[99] ^ 1]) + good[100:]}
    entry.write_bytes((bad | {"empty": b"", "another's": other.read_bytes()})[harm])
    compiled.clear()
    for _ in range(2):
        assert start(compile_cache=tmp_path / "cache").state["hash"] == probe.hash_after(5)
    assert len(compiled) == 1


def test_a_folder_that_cannot_be_written_costs_only_compilations(start, tmp_path, monkeypatch):
    (tmp_path / "file").write_text("")
    assert start(compile_cache=tmp_path / "file/cache").state["hash"] == probe.hash_after(5)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert start().state["hash"] == probe.hash_after(5)


def test_a_default_folder_that_others_can_write_to_is_not_used(start, compiled, tmp_path):
    start()
    (tmp_path / "home/jaxhooks/programs").chmod(0o777)
    start()
    assert len(compiled) == 2


def test_other_constants_and_other_arguments_get_their_own_programs(start):
    def trained(table, name):
        def step(total, batch):
            return total + jnp.asarray(table)[batch[name]].sum(), {"loss": total}

        batches = [{"a": np.zeros(2, np.int32), "b": np.ones(2, np.int32)}] * 5
        return start(step_fn=step, state=np.float32(0), data=batches).state

    table = np.arange(1, 101, dtype=np.float32)
    found = [trained(each, name) for each in (table, 2 * table) for name in "ab"]
    assert found == [10, 20, 20, 40]


@pytest.mark.parametrize("has_jax_cache", [False, True])
def test_a_step_that_has_moved_gets_its_new_lines(has_jax_cache, start, request):
    class Look(jh.Hook):
        def on_compile(self, ctx, program):
            self.program = program

    if has_jax_cache:
        request.getfixturevalue("jax_cache")
    source = "def step(w, batch):\n    return w * 3, {'loss': w}"
    for blank_lines in (0, 7000):
        look = Look()
        start(step_fn=step_from("\n" * blank_lines + source), state=1.0, hooks=[look])
    assert "line=7002" in look.program.compiled.as_text()


def test_a_callback_is_that_of_the_running_program(start, tmp_path):
    def seen_by_callback():
        seen = []

        def step(state, batch):
            jax.debug.callback(seen.append, state["count"])
            return probe.step(state, batch)

        start(step_fn=step)
        return seen

    assert seen_by_callback() == seen_by_callback() == [0, 1, 2, 3, 4]
    assert not programs(tmp_path)


def test_auto_is_jaxs_cache_if_there_is_one_and_the_other_choices_pass_it_by(
    start, jax_cache, tmp_path
):
    settings = dict(jax.config.values)
    start(compile_cache=False)
    assert not programs(tmp_path) and not list(jax_cache.glob("*run_step*"))
    start()
    assert not programs(tmp_path) and list(jax_cache.glob("*run_step*"))
    for _ in range(2):
        assert start(compile_cache=tmp_path / "own").state["hash"] == probe.hash_after(5)
    assert len(programs(tmp_path / "own")) == 1
    assert jax.config.values == settings


def test_the_entries_used_longest_ago_go_and_other_files_stay(start, tmp_path, monkeypatch):
    folder = tmp_path / "cache"
    start(compile_cache=folder)
    (used,) = programs(folder)
    unused = folder / f"{'0' * 64}.program"
    for age, path in enumerate([used, folder / "notes.program", unused]):
        path.write_bytes(used.read_bytes())
        os.utime(path, (age, age))
    start(compile_cache=folder)
    monkeypatch.setattr(compile_cache, "MOST_BYTES", 2 * compile_cache._LEAST_BYTES)
    start(compile_cache=folder, fuse=False)
    assert used.exists() and (folder / "notes.program").exists() and not unused.exists()


@pytest.mark.parametrize("choice", [True, None, 3, ""])
def test_other_choices_are_refused(choice):
    with pytest.raises((TypeError, ValueError), match="compile_cache"):
        probe.train(steps=1, compile_cache=choice)


@pytest.mark.parametrize("rows", [8, 16], ids=["a right guess", "a wrong one"])
def test_a_large_checkpoint_is_read_while_the_step_compiles(rows, start, monkeypatch, tmp_path):
    def batches(done):
        return (probe.batch(number, rows if done else 8) for number in range(done + 1, 99))

    job = {"data": batches, "mesh": jh.make_mesh(), "workdir": tmp_path, "default_hooks": True}
    start(compile_cache=False, **job)
    compiling, has_read, overlaps = threading.Event(), threading.Event(), []
    compile_with, read = reuse.compile_with, store.read_leaves

    def compile_until_read(*arguments):
        overlaps.append(not has_read.is_set())
        compiling.set()
        assert has_read.wait(60)
        return compile_with(*arguments)

    def read_once_compiling(*arguments):
        assert compiling.wait(60)
        has_read.set()
        return read(*arguments)

    monkeypatch.setattr(reuse, "compile_with", compile_until_read)
    monkeypatch.setattr(store, "read_leaves", read_once_compiling)
    monkeypatch.setattr("jaxhooks.hooks.compile_ahead.LEAST_BYTES", 0)
    assert start(steps=9, **job).state["hash"] == probe.hash_after(9)
    assert overlaps == ([True] if rows == 8 else [True, False])

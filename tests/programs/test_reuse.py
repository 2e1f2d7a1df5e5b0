"""A later job that computes the same compiles nothing, and one that differs is not confused."""

import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxhooks as jh
from tests import probe


def job(scale=2.0, table=(1.0, 2.0), start=0.0, rows=8, **settings):
    def step(state, batch, key, **fed):
        noise = jax.random.uniform(key) * jnp.asarray(table).sum()
        return state * scale + noise + sum(fed.values()), {"loss": batch.sum()}

    data = jh.epochs(np.ones(64, np.float32), rows)
    settings = {"seed": 0, "steps": 5, "state": start, "step_fn": step} | settings
    return probe.train(data, **settings).state


def expected(scale=2.0, table=(1.0, 2.0), start=0.0, seed=0, steps=5, fed=0.0):
    keys = (jax.random.fold_in(jax.random.key(seed), step + 1) for step in range(steps))
    noises = [float(jax.random.uniform(key)) * sum(table) for key in keys]
    return pytest.approx(functools.reduce(lambda x, n: x * scale + n + fed, noises, start), 1e-5)


def test_other_initial_values_seeds_and_lengths_compile_nothing(mesh, compilations, tmp_path):
    changes = [{"start": 3.0}, {"seed": 2**40 + 7}, {"steps": 9}]
    wanted = [expected(**change) for change in changes]
    job(mesh=mesh, workdir=tmp_path / "first")
    compilations.clear()
    states = [job(mesh=mesh, workdir=tmp_path / str(i), **each) for i, each in enumerate(changes)]
    assert compilations == []
    assert list(map(float, states)) == wanted


@pytest.mark.slow
def test_jaxs_own_way_to_clear_caches_frees_the_programs(compilations):
    job(compile_cache=False)
    jax.clear_caches()
    compilations.clear()
    job(compile_cache=False)
    assert sum("run_step" in name for name in compilations) == 1


def test_a_state_that_is_built_alike_compiles_nothing(compilations):
    job(state=lambda: jnp.float32(4))
    compilations.clear()
    same = job(state=lambda: jnp.float32(4))
    assert compilations == []
    assert float(same) == expected(start=4.0)
    assert float(job(state=lambda: jnp.float32(5))) == expected(start=5.0)


@pytest.mark.parametrize("change", [{"scale": 3.0}, {"table": (1.0, 5.0)}])
def test_a_value_that_the_step_closes_over_counts(change):
    assert float(job()) == expected()
    assert float(job(**change)) == expected(**change)


def test_the_name_of_what_a_hook_feeds_counts():
    for name in ("a", "b"):
        hook = jh.FeedFnHook(lambda step, name=name: {name: 1.0})
        assert float(job(hooks=[hook])) == expected(fed=1.0)


def test_the_sign_of_a_zero_in_an_operations_settings_counts():
    def inverse(fill):
        def step(x, batch):
            return 1 / x.at[np.array([5])].get(mode="fill", fill_value=fill), {"loss": 0.0}

        job = {"step_fn": step, "state": np.ones(1), "steps": 1, "default_hooks": False}
        return float(probe.train(None, **job).state[0])

    assert [inverse(0.0), inverse(-0.0)] == [np.inf, -np.inf]


def test_a_program_that_closes_over_many_arrays_does_not_keep_them_alive():
    parts = [jnp.full(1 << 20, number, float) for number in range(5)]  # 20 MiB
    alive = weakref.ref(parts[0])
    job(state=functools.partial(lambda parts: sum(jnp.mean(part) for part in parts), parts))
    del parts
    gc.collect()
    assert alive() is None


def test_a_seed_works_under_strict_promotion():
    def step(state, batch, key):
        return jax.random.bits(key), {"loss": 0.0}

    with jax.numpy_dtype_promotion("strict"):
        found = probe.train(None, step_fn=step, state=np.uint32(0), steps=4, seed=3).state
    assert found == jax.random.bits(jax.random.fold_in(jax.random.key(3), 4))


def test_the_guards_count():
    def step(state, batch):
        return state + 1, {"loss": 1 / (state - 2)}

    def count(*hooks):
        return probe.train(None, step_fn=step, state=0.0, steps=5, default_hooks=False, hooks=hooks)

    assert count().state == 5
    assert count(jh.NanTensorHook(action="skip")).state == 2
    assert count(jh.NanTensorHook(action="stop", time_limit=0)).step == 2


def test_jaxs_settings_count():
    def bits():
        def step(state, batch, key):
            return jax.random.bits(key, (4,)), {"loss": 0.0}

        state = np.zeros(4, np.uint32)
        found = probe.train(None, step_fn=step, state=state, steps=1, seed=0).state
        return found.tolist(), step(None, None, jax.random.fold_in(jax.random.key(0), 1))[
            0
        ].tolist()

    with jax.threefry_partitionable(False):
        old = bits()
    new = bits()
    assert old[0] == old[1] != new[0] == new[1]


def test_each_job_reads_its_own_reference():
    def total(amount):
        ref = jax.new_ref(jnp.float32(amount))

        def step(state, batch):
            return state + ref[...], {"loss": state}

        return jh.train(
            step, 0.0, None, steps=3, mesh=jh.make_mesh(devices=jax.devices()[:1])
        ).state

    assert [total(1), total(2)] == [3, 6]

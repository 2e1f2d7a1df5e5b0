"""A population takes any step that `jax.vmap` takes, and a member that raises fails alone."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import jaxhooks as jh
from tests import probe


def checked(total, batch, member):
    total = eqx.error_if(total, batch["id"].max() > member["last"], "past its last step")
    return total + member["last"], {"loss": total}


def train(lasts, **settings):
    job = {"step_fn": checked, "state": 0.0, "members": jh.grid(last=lasts), "steps": 12}
    return probe.train(**job | settings)


@pytest.mark.parametrize("fuse", [True, False])
def test_a_member_that_raises_fails_alone_at_that_step(mesh, fuse, caplog):
    result = train([20, 6, 30, 6, 9], mesh=mesh, fuse=fuse)
    assert [member.failed_at for member in result.members] == [None, 7, None, 7, 10]
    assert result.state.tolist() == [240, 0, 360, 0, 0]
    assert "member 4 (last=9): At step 10 it raised" in caplog.text
    assert "past its last step" in caplog.text
    assert result.members[4].history["failed_at"].values.tolist() == [10]


def limited(total, batch):
    return {"loss": eqx.error_if(total, total > 100, "too large")}


def train_and_score(lasts, **settings):
    return train(lasts, hooks=[jh.EvalHook(limited, None, steps=3, every_steps=2)], **settings)


def test_a_member_whose_evaluation_raises_fails_alone(tmp_path, mesh, caplog):
    for steps in (3, 5):
        result = train_and_score([20, 60, 30, 21, 70], mesh=mesh, steps=steps, workdir=tmp_path)
    assert [member.failed_at for member in result.members] == [None, 2, 4, None, 2]
    assert result.state.tolist() == [100, 0, 0, 105, 0]
    assert result.members[3].history["eval/loss"].values.tolist() == [42, 84]
    assert "member 2 (last=30): At step 4 its evaluation raised" in caplog.text

    with pytest.raises(jax.errors.JaxRuntimeError, match="too large"):
        train_and_score([60, 70], mesh=mesh)


def test_it_stays_failed_through_a_resume_and_the_others_can_be_replayed(tmp_path):
    train([20, 6], workdir=tmp_path, steps=8)
    result = train([20, 6], workdir=tmp_path)
    assert (result.members[1].failed_at, result.state[0]) == (7, 240)
    job = {
        "members": jh.grid(last=[20, 6]),
        "workdir": tmp_path,
        "mesh": result.state.sharding.mesh,
    }
    past = jh.debug.replay(checked, 0.0, probe.batches_from, at=8, member=0, **job)
    assert past.verified and past.state == 140


def test_a_loop_goes_on_without_it():
    with jh.Loop(checked, 0.0, members=jh.grid(last=[20, 2]), steps=5) as loop:
        losses = [loop.advance(probe.batch(n))["loss"].tolist() for n in range(1, 6)]
    np.testing.assert_equal(losses[1:4], [[20, 2], [40, np.nan], [60, np.nan]])
    assert loop.result.members[1].failed_at == 3 and loop.state[0] == 100


def test_an_error_in_every_member_is_the_jobs_and_its_last_good_step_is_saved(tmp_path):
    with pytest.raises(jax.errors.JaxRuntimeError, match="Step 7 raised this"):
        train([6, 6], workdir=tmp_path)
    assert jh.restore(tmp_path, member=1) == 36


def test_a_step_that_computes_while_it_is_traced_trains(mesh):
    def step(x, batch, member):
        with jax.ensure_compile_time_eval():
            table = jnp.cumsum(jnp.arange(3.0))
        return x + member["rate"] * table[2], {"loss": x}

    result = jh.train(step, 0.0, None, steps=2, members=jh.grid(rate=[1.0, 2.0, 3.0]), mesh=mesh)
    assert result.state.tolist() == [6, 12, 18]


@pytest.mark.parametrize("computes_early", [False, True])
def test_each_member_has_its_gradients_even_where_all_share_them(mesh, computes_early):
    def step(w, batch, member):
        with jax.ensure_compile_time_eval():
            one = jnp.cumsum(jnp.ones(2))[0] if computes_early else 1.0
        jh.debug.tap("grads", {"own": member["rate"] * jnp.ones(4), "shared": one * jnp.ones(9)})
        return w + member["rate"], {"loss": w}

    job = {"members": jh.grid(rate=[1.0, 2.0, 3.0]), "hooks": [jh.GradientHook(every_steps=1)]}
    result = jh.train(step, 0.0, None, steps=1, mesh=mesh, writers=[jh.Writer()], **job)
    for member in result.members:
        assert member.history["norm/grads/own"].values == [2 * member.config["rate"]]
        assert member.history["norm/grads/shared"].values == [3]


def test_a_member_whose_own_batch_raises_fails_alone(mesh):
    def step(total, batch):
        return total + eqx.error_if(batch.sum(), (batch == 7).any(), "row 7"), {"loss": 0.0}

    rows = np.arange(16)
    firsts = [[7 in x for x in jh.epochs(rows, 2, epochs=1, seed=n)].index(True) for n in range(5)]
    steps = max(firsts)
    job = {"members": jh.grid(seed=range(5)), "mesh": mesh, "steps": steps}
    result = jh.train(step, 0, jh.epochs(rows, 2, seed="member"), **job)
    expected = [first + 1 if first < steps else None for first in firsts]
    assert [member.failed_at for member in result.members] == expected and any(expected)


@pytest.mark.heavy
@pytest.mark.devices(2)
def test_diffrax_trains_with_its_default_adjoint_and_a_solve_that_fails_takes_one_member(mesh_of):
    diffrax = pytest.importorskip("diffrax")

    def loss(decay):
        term = diffrax.ODETerm(lambda t, y, decay: -decay * y)
        options = {"stepsize_controller": diffrax.PIDController(1e-4, 1e-6), "max_steps": 16}
        solution = diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, 0.1, 1.0, decay, **options)
        return (solution.ys[0] - 0.25) ** 2

    @jax.jit
    def step(decay, batch, member):
        value, gradient = jax.value_and_grad(loss)(decay)
        return decay - member["rate"] * gradient, {"loss": value}

    configs = jh.grid(rate=[1.0, 1e5, 2.0])
    result = jh.train(step, 1.0, None, steps=5, members=configs, mesh=mesh_of(2))
    assert [member.failed_at for member in result.members] == [None, 2, None]
    for member in result.members[::2]:
        decay = jnp.float32(1)
        for _ in range(5):
            decay, _ = step(decay, None, member.config)
        assert member.state == pytest.approx(float(decay), rel=1e-5)


def test_a_builder_that_closes_over_a_setting_is_told_what_to_write():
    def train_with(make_optimizer):
        def init(rate):
            return TrainState.create(apply_fn=None, params={"w": 1.0}, tx=make_optimizer(rate))

        def step(state, batch):
            return state.apply_gradients(grads=state.params), {"loss": 0.0}

        return jh.train(step, init, None, steps=2, members=jh.grid(rate=[0.5, 0.25]))

    with pytest.raises(Exception, match=r"tx=optax.inject_hyperparams\(optax.sgd\)\(rate\)"):
        train_with(optax.sgd)
    result = train_with(optax.inject_hyperparams(optax.sgd))
    assert result.state.params["w"].tolist() == [0.25, 0.5625]

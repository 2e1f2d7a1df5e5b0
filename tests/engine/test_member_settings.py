"""A member's settings give the numbers that a job of its own would get, or an error."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxhooks as jh


@pytest.fixture
def train(mesh_of):
    def train(fn, *values, start=0.0, **options):
        def step(state, batch, member):
            return state + fn(member["n"]), {"loss": state}

        options = {"members": jh.grid(n=values), "steps": 1, "mesh": mesh_of(1)} | options
        return jh.train(step, start, None, **options).state.tolist()

    return train


def in_a_scan(n):
    return jax.lax.scan(lambda total, _: (total + 10**n, None), 0.0, length=1)[0]


WRONG = {
    "a negative power": (lambda n: 10**n, -3),
    "a negated power": (lambda n: 2**-n * 0.5, 3),
    "a large power": (lambda n: 2**n, 31),
    "a power that JAX cuts short": (lambda n: 2**n, 64),
    "a cube": (lambda n: n**3, 2000),
    "a product": (lambda n: (n * 4096 * 2048) // 7, 256),
    "a shift": (lambda n: 1 << n, 40),
    "a division by 0": (lambda n: 8 // (n - 1), 1),
    "past int32": (lambda n: n * 2, 2**31),
    "among small integers": (lambda n: n + jnp.int8(1), 300),
    "in a scan": (in_a_scan, -1),
}


@pytest.mark.parametrize("case", WRONG)
def test_arithmetic_that_would_go_wrong_is_refused_by_member(train, case):
    fn, value = WRONG[case]
    with pytest.raises(ValueError, match=rf"In member 1 \(n={value}\), arithmetic on 'n'"):
        train(fn, 0, value)


def test_so_it_is_in_a_builder_and_in_an_evaluation(train):
    with pytest.raises(ValueError, match=r"n=-3.*10\.0 \*\* member\['n'\]"):
        train(abs, 1, -3, start=lambda n: 1.0 * 10**n)
    hook = jh.EvalHook(lambda x, _, member: {"x": 10 ** member["n"]}, [np.ones(1)], every_steps=1)
    with pytest.raises(ValueError, match="n=-3"):
        train(abs, 1, -3, hooks=[hook])


def test_arithmetic_that_stays_right_is_left_alone(train):
    def terms(n, where):
        guarded = where(n >= 0, 10**n, 1 / 10 ** (-n))
        return [guarded, 10.0**n, 2 ** abs(n * 3) / 2**20, n // 2, n % 4, (-1) ** abs(n)]

    def fn(n):
        _ = 2 ** (n * 100)  # and nothing reads that
        hashed = n.astype(jnp.uint32) * jnp.uint32(2654435761) >> 31
        return jnp.stack([*terms(n, jnp.where), hashed])

    expected = [[*terms(n, np.where), n * 2654435761 % 2**32 >> 31] for n in (-3, 9)]
    np.testing.assert_allclose(train(fn, -3, 9, start=np.zeros(7)), expected, rtol=1e-5)


def test_seeds_of_32_bits_give_the_keys_of_jobs_of_their_own(train):
    def draw(seed):
        return jax.random.uniform(jax.random.fold_in(jax.random.key(seed), seed))

    assert train(draw, 1, 2**32 - 1) == [draw(1), draw(2**32 - 1)]


@pytest.mark.parametrize("large", [2**32 + 5, 1e39])
def test_a_setting_past_32_bits_is_refused_only_if_it_is_read(train, large):
    with pytest.raises(ValueError, match=r"'n' goes from 1 to .*does not fit"):
        train(abs, 1, large)
    assert train(abs, 1, members=jh.grid(n=[1, 2], stamp=[large])) == [1, 2]


def test_members_that_would_be_identical_are_refused_before_anything_is_saved(train, tmp_path):
    blind = jh.EvalHook(lambda x, _: {"x": x}, [np.ones(1)], every_steps=1)
    with pytest.raises(ValueError, match=r"member 0 .* and member 1 .* identical.*'idle'"):
        train(abs, 1, members=jh.grid(n=[1, 2], idle=[0, 1]), workdir=tmp_path, hooks=[blind])
    assert jh.latest_checkpoint(tmp_path) is None


def test_a_setting_in_a_builders_schedule_is_refused_with_a_recipe_that_works(mesh_of):
    def sweep(optimizer_for):
        return jh.train(
            jh.make_step(lambda params, _: -params["w"], optimizer_for(1.0)),
            lambda rate: jh.make_state({"w": 0.0}, optimizer_for(rate)),
            None,
            members=jh.grid(rate=[0.5, 2.0]),
            steps=2,
            mesh=mesh_of(1),
        )

    def falling(peak):
        return optax.linear_schedule(peak, 0.0, 2)

    with pytest.raises(ValueError, match=r"would be identical.*'rate'.*optax.scale"):
        sweep(lambda rate: optax.inject_hyperparams(optax.sgd)(falling(rate)))
    scale = optax.inject_hyperparams(optax.scale)
    result = sweep(lambda rate: optax.chain(optax.sgd(falling(1.0)), scale(rate)))
    assert result.state.params["w"].tolist() == [0.75, 3]


def test_they_are_not_if_something_else_may_read_the_setting_or_if_they_are_resumed(
    train, tmp_path
):
    class Own(jh.Hook):
        pass

    twins = {"members": jh.grid(n=[1], idle=[0, 1])}
    scorer = jh.EvalHook(lambda x, _, member: {"x": member["idle"]}, [np.ones(1)], every_steps=1)
    for hook in (scorer, jh.CallbackHook(id, every_steps=1)):
        assert train(abs, 1, hooks=[hook], **twins) == [1, 1]
    train(abs, 1, hooks=[Own()], workdir=tmp_path, **twins)
    assert train(abs, 1, workdir=tmp_path, steps=2, **twins) == [2, 2]


def test_a_label_beside_settings_that_are_read_gets_only_a_notice(train, caplog):
    assert train(abs, 1, members=[{"n": 1, "trial": 7}, {"n": 2, "trial": 8}]) == [1, 2]
    assert "The members differ in 'trial', but neither" in caplog.text

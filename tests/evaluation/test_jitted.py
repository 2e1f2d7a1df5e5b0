"""What `evaluate` and `predict` keep of a jitted function, and when they must not use it."""

import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxhooks as jh

ONES = np.ones(8, np.float32)


@pytest.fixture
def traces():
    """A list that grows whenever JAX traces a function."""
    found = []

    def note(event, seconds, **details):
        if event == "/jax/core/compile/jaxpr_trace_duration" and details["fun_name"] == "flat":
            found.append(details)

    jax.monitoring.register_event_duration_secs_listener(note)
    yield found
    jax.monitoring.unregister_event_duration_listener(note)


@pytest.fixture(params=["evaluate", "predict"])
def first_of(request, mesh_of):
    """Runs a function that returns {"y": rows}, and gives the result of the first row."""

    def run(fn, state, **options):
        options = {"mesh": mesh_of(1)} | options
        if request.param == "predict":
            return next(jh.predict(fn, state, [ONES, ONES], **options))["y"]
        return jh.evaluate(fn, state, [ONES, ONES], **options)["y"][0]

    return run


def test_a_later_call_traces_nothing_and_takes_the_new_values(first_of, mesh, traces):
    fn = jax.jit(lambda state, x, shift: {"y": state * x + shift})
    assert first_of(fn, jnp.ones(8), constants={"shift": 1}, mesh=mesh) == 2
    assert traces
    traces.clear()
    assert first_of(fn, 2 * ONES, constants={"shift": 3}, mesh=mesh) == 5
    assert not traces
    with pytest.raises(ValueError, match="holds the int64 value"):
        first_of(fn, ONES, constants={"shift": 2**40}, mesh=mesh)


def test_a_change_is_seen_once_jit_would_see_it(first_of):
    scale = 1.0
    fn = jax.jit(lambda state, x: {"y": scale * x})
    assert first_of(fn, None) == 1
    scale = 2.0
    fn.clear_cache()
    assert first_of(fn, None) == 2
    scale = 3.0
    with jax.default_matmul_precision("bfloat16"):
        assert first_of(fn, None) == 3


def test_a_plain_wrapper_of_a_jitted_function_is_not_trusted(first_of):
    inner = jax.jit(lambda state, x: {"y": x})
    wrapper = functools.wraps(inner)(lambda state, x: inner(state, scale * x))
    for scale in 1.0, 2.0:
        assert first_of(wrapper, None) == scale


def test_static_arguments_are_told_apart(first_of):
    fn = jax.jit(lambda state, x, how: {"y": x * len(how)}, static_argnames="how")
    assert [first_of(fn, None, constants={"how": how}) for how in ("a", "bb", "a")] == [1, 2, 1]


def test_neither_the_function_nor_its_arguments_are_kept_alive(first_of):
    fn, state = jax.jit(lambda state, x: {"y": state * x}), jnp.ones(8)
    first_of(fn, state)
    function, array = weakref.ref(fn), weakref.ref(state)
    del state
    gc.collect(1)
    assert array() is None
    del fn
    assert function() is None


def test_each_call_has_its_own_rules_and_its_own_proportions(mesh_of):
    fn = jax.jit(lambda _, graph: {"y": graph["nodes"].mean()})
    sparse, dense = {"nodes": ONES, "edges": ONES}, {"nodes": ONES, "edges": np.tile(ONES, 2)}
    evaluate = functools.partial(jh.evaluate, fn, None, mesh=mesh_of(1))
    assert evaluate([sparse, sparse], reduce="sum") == {"y": 2}
    assert evaluate([sparse, sparse]) == evaluate([dense]) == {"y": 1}
    with pytest.raises(ValueError, match="needs a weight for each batch"):
        evaluate([sparse, dense])


def test_predictions_of_one_function_may_be_read_side_by_side(mesh_of):
    fn = jax.jit(lambda scale, x: scale * x)
    predict = functools.partial(jh.predict, fn, batches=[ONES] * 3, mesh=mesh_of(1))
    assert [*predict(1.0)] == [1] * 24
    assert [*zip(predict(2.0), predict(3.0), strict=True)] == [(2, 3)] * 24

"""Every operation can be read with no tap: in a replay, in a dump and over gRPC."""

import inspect
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxhooks as jh
from jaxhooks.cli.demo.job import job as demo_job
from tests.debug.past import jobs

X = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
LAYERS = np.random.default_rng(1).normal(size=(2, 3, 3)).astype(np.float32)


@jax.checkpoint
def layer(x, w):
    with jax.named_scope("layer"):
        return jnp.sin(x @ w), None


@jax.jit
def loss_fn(layers, x):
    hidden, _ = jax.lax.scan(layer, x, layers)
    return jnp.exp(hidden).sum()


def step(layers, x):
    loss, grads = jax.value_and_grad(loss_fn)(layers, x)
    return layers - 0.01 * grads, {"loss": loss}


def job(**settings):
    return {"step_fn": step, "state": LAYERS, "batches": [X] * 4} | settings


def by_hand(layers):
    first = X @ layers[0]
    second = np.sin(first) @ layers[1]
    return np.stack([first, second])


@pytest.mark.slow
def test_operations_equal_values_that_are_computed_independently(mesh):
    past = jh.debug.replay(**job(mesh=mesh), at=3)
    products = by_hand(np.asarray(past.state))
    close = lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)  # noqa: E731
    close(past.read("ops/layer/dot_general")["ops/layer/dot_general"], products)
    close(past.read("ops/.*sin")["ops/layer/sin"], np.sin(products))
    close(past.read("ops/exp")["ops/exp"], np.exp(np.sin(products[1])))

    backward = past.read(lambda w: w.phase == "backward" and w.operation == "mul")
    towards_second = np.exp(np.sin(products[1])) * np.cos(products[1])
    stacked = [value for value in backward.values() if value.shape == products.shape]
    assert any(np.allclose(value[1], towards_second, atol=1e-5) for value in stacked)

    line = inspect.getsourcelines(step)[1] + 2
    on_line = past.read(lambda w: bool(w.traceback) and w.traceback[-1].line == line)
    assert [*on_line] == ["ops/mul#2", "ops/sub"]
    close(on_line["ops/sub"], step(past.state, X)[0])
    facts = past.watchables["ops/sub"]
    assert (facts.kind, facts.operation, facts.phase) == ("operation", "sub", "update")


def test_only_a_pattern_that_begins_with_ops_reaches_them():
    past = jh.debug.replay(**jobs.job(jobs.batches(1), "linen"), at=1)
    assert not [name for name in past.names(".*") if name.startswith("ops")]
    assert past.names("ops/Net/head/dot_general") == [
        f"ops/Net/head/dot_general{repeat}" for repeat in ("", "#2", "#3")
    ]
    with pytest.raises(ValueError, match=r"Nothing is called 'ops/Nt'.*'ops/Net'"):
        past.read("ops/Nt")
    with pytest.raises(ValueError, match="Nothing is called"):
        past.read(".*dot_general")


def test_operations_in_branches_and_loops_of_unknown_length():
    def step(x, batch):
        x = jax.lax.cond(batch > 0, jnp.sqrt, jnp.tanh, x)
        return jax.lax.while_loop(lambda x: x < 20, jnp.square, x), {"loss": x}

    past = jh.debug.replay(step, 4.0, [np.float32(1)], at=1)
    assert past.read("ops/(sqrt|tanh|square)") == {"ops/sqrt": 2, "ops/square": 256}


def test_a_dump_holds_them_and_training_is_as_it_was(tmp_path):
    class Spy(jh.Hook):
        def on_compile(self, ctx, program):
            self.program = program

    def is_sine(watchable):
        return watchable.operation == "sin" and watchable.phase == "forward" and "summary"

    hooks = [
        jh.debug.DumpHook(tmp_path / "a", watch="ops/layer/dot_general", every_steps=1),
        jh.debug.DumpHook(tmp_path / "b", watch_fn=is_sine, operations=True, every_steps=1),
        jh.debug.DumpHook(tmp_path / "c", watch_fn=lambda watchable: True, every_steps=1),
    ]
    spies = Spy(), Spy()
    watched, plain = jh.train(**job(hooks=[*hooks, spies[0]])), jh.train(**job(hooks=spies[1:]))
    np.testing.assert_array_equal(watched.state, plain.state)
    assert spies[0].program.lowered.as_text() == spies[1].program.lowered.as_text()
    a, b, c = (jh.debug.DumpReader(tmp_path / name) for name in "abc")
    np.testing.assert_allclose(a.read("ops/layer/dot_general", 1), by_hand(LAYERS), atol=1e-5)
    assert b.read("ops/layer/sin", 1).max == pytest.approx(np.sin(by_hand(LAYERS)).max())
    assert c.names() == ["state", "batch", "metrics/loss"]
    with pytest.raises(ValueError, match="there is none"):
        jh.debug.DumpHook(operations=True, every_steps=1)


def test_they_are_watched_and_read_over_grpc(monkeypatch):
    monkeypatch.setattr("jaxhooks.debug.remote.debugger._LISTED_AT_ONCE", 5)
    with jh.debug.DebugServer(hold=True) as server:
        hook = jh.debug.GrpcDebugHook(server.address, watch="ops/exp", summary=True)
        (training := threading.Thread(target=lambda: jh.train(**job(hooks=[hook])))).start()
        remote = server.wait_for_job(timeout=60)
        remote.wait_until_held(60)
        assert [*remote.watchables] == [*remote.read(".*")] == ["state", "batch", "metrics/loss"]
        assert remote.operations["ops/layer/sin"].traceback[-1].function == "layer"
        found = remote.read("ops/layer/dot_general")["ops/layer/dot_general"]
        np.testing.assert_allclose(found, by_hand(LAYERS), atol=1e-5)
        assert remote.watch("ops/sub") == ["ops/sub"]
        remote.step()
        remote.wait_until_held(60)
        remote.unwatch()
        remote.resume()
        training.join()
    assert {name: step for name, (step, _) in remote.latest.items()} == {"ops/exp": 2, "ops/sub": 2}


@pytest.mark.heavy
def test_every_operation_of_the_demo_has_a_summary(monkeypatch):
    monkeypatch.setattr("jaxhooks.debug.watch.instrument._BYTES_AT_ONCE", 60 << 20)
    past = jh.debug.replay(**demo_job(), mesh=jobs.one_device(), at=2)
    summaries = past.read("ops", summary=True)
    assert [*summaries] == past.names("ops")
    assert len(summaries) > 1000
    for name, value in past.read("ops/Transformer/Dense_2/dot_general").items():
        assert summaries[name].shape == value.shape
        assert summaries[name].max == pytest.approx(value.max(), rel=1e-4)

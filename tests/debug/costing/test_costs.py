"""`jh.debug.costs` and `jaxhooks costs`."""

import re
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from click.testing import CliRunner

import jaxhooks as jh
from jaxhooks.cli import main
from jaxhooks.debug.costing import protos
from tests.debug.costing import planted

MODELS = planted.linen_model, planted.nnx_model, planted.equinox_model
# Each fault, with the tables in which it must come first.
FAULTS = {
    planted.sort: ["time"],
    planted.quadratic: ["memory"],
    planted.all_gather: ["time", "memory"],
    planted.scan: ["time", "memory"],
}


def cases():
    for row, fault in enumerate(FAULTS):
        for column, model in enumerate(MODELS):
            for devices in (8,) if fault is planted.all_gather else (1, 8):
                is_usual = column == row < 2 and devices == 1
                marks = [pytest.mark.slow if is_usual else pytest.mark.heavy]
                marks += [pytest.mark.gpu] if model is planted.linen_model else []
                name = f"{fault.__name__}-{model.__name__}-{devices}"
                yield pytest.param(fault, model, devices, marks=marks, id=name)


def compilers_total(job, mesh):
    """What plain `jax.jit` needs for the same step."""
    state = jax.device_put(job["state"], jax.NamedSharding(mesh, jax.P()))
    batch = jax.device_put(job["batches"][0], jax.NamedSharding(mesh, jax.P("data")))
    with jax.set_mesh(mesh):
        memory = jax.jit(job["step_fn"], donate_argnums=0).lower(state, batch).compile()
    memory = memory.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + results + memory.temp_size_in_bytes


@pytest.mark.parametrize(("fault", "model", "devices"), list(cases()))
def test_a_planted_fault_comes_first(fault, model, devices, mesh_of):
    job, mesh = planted.job(model, fault), mesh_of(devices)
    costs = jh.debug.costs(**job, mesh=mesh)
    for kind in FAULTS[fault]:
        # On a busy machine the devices may mostly wait, which is no line's doing.
        first = next(row for row in getattr(costs, kind) if row.name != "idle")
        assert (first.file, first.line) == (planted.__file__, planted.line_of(fault)), str(costs)
        assert first.module == "Net/Mixer"
    for table in costs.time, costs.memory:
        assert [row.value for row in table] == sorted((row.value for row in table), reverse=True)
        for shares in [row.share for row in table], table.parts.values():
            assert sum(shares) == pytest.approx(1)
        assert sum(row.value for row in table.modules) == pytest.approx(table.total)
        assert [row.name for row in table].count("no line") <= 1
    if fault is planted.all_gather or devices == 1:
        assert (costs.time.parts["collectives"] > 0) == (devices > 1)
    assert min(costs.time.parts[part] for part in ("forward", "backward", "optimizer")) > 0
    assert costs.memory.total == pytest.approx(compilers_total(job, mesh), rel=0.05)


def by_hand(w, batch):
    def loss_fn(w):
        hidden = jnp.tanh(batch @ w["up"])  # hidden
        return jnp.mean((hidden @ w["down"]) ** 2)

    loss, grads = jax.value_and_grad(loss_fn)(w)
    return jax.tree.map(lambda x, grad: x - 0.1 * grad, w, grads), {"loss": loss}


def small_job():
    state = {"up": np.ones((64, 256), np.float32), "down": np.ones((256, 1), np.float32)}
    return {"step_fn": by_hand, "state": state, "batches": [np.ones((512, 64), np.float32)]}


@pytest.mark.devices(8)
def test_memory_has_each_leaf_with_its_shape_and_sharding_and_the_activations_by_line(tmp_path):
    job = small_job() | {"sharding": {"up": jax.P("data"), "down": jax.P()}}
    costs = jh.debug.costs(**job, workdir=tmp_path / "run", constants={})
    rows = {row.name or row.source.rpartition("# ")[2]: row for row in costs.memory}
    assert rows["state['up']"].value == 64 * 256 * 4 / 8
    assert rows["state['up']"].detail == "float32[64,256], P('data',)"
    assert rows["state['down']"].detail == "float32[256,1], whole"
    assert rows["batch"].value == 512 * 64 * 4 / 8
    assert rows["hidden"].value >= 512 * 256 * 4 / 8, str(costs)
    hidden = next(row for row in costs.time if row.source.endswith("# hidden"))
    assert hidden.forward > 0 and hidden.backward > 0
    assert hidden.forward + hidden.backward == pytest.approx(hidden.value)
    assert costs.time.parts["optimizer"] > 0  # which is a line of the user's here
    assert list(tmp_path.iterdir()) == []


def summed_along(x):
    return jnp.cumsum(x, 1)


def pooled(x):
    return nn.max_pool(x.reshape(4, 64, 64, -1), (2, 2), (2, 2))


def multiplied_in_a_batch_of_one(x):
    return jnp.einsum("bqd,bkd->bqk", x[None], x[None])


def waited_for(x):
    return x + jax.pure_callback(lambda: time.sleep(0.05) or np.float32(0), jax.typeof(0.0))


@pytest.mark.parametrize("costly", [summed_along, pooled, multiplied_in_a_batch_of_one, waited_for])
def test_an_operation_that_the_compiler_rewrites_keeps_its_line(costly, mesh_of):
    def step(w, x):
        loss, grad = jax.value_and_grad(lambda w: jnp.mean(costly(x * w) ** 2))(w)
        return w - grad, {"loss": loss}

    costs = jh.debug.costs(step, 1.0, [np.ones((512, 512), np.float32)], mesh=mesh_of(1))
    rows = {row.line or row.name: row for row in costs.time}
    assert rows[costly.__code__.co_firstlineno + 1].forward > 0
    assert "no line" not in rows or rows["no line"].detail not in ("dot", "custom-call")


def test_an_optimizers_own_loop_is_not_idle_time(monkeypatch, mesh_of):
    def only_its_loops(hlo, spans):
        loops = [each for each in hlo.by_name.values() if each.opcode == "while"]
        return {each.name: 1e6 for each in loops}

    monkeypatch.setattr("jaxhooks.debug.costing.times._exclusive_times", only_its_loops)
    optimizer = optax.lbfgs()
    step = jh.make_step(lambda w, x: jnp.mean((w - x) ** 2), optimizer)
    costs = jh.debug.costs(
        step, jh.make_state(jnp.zeros(4), optimizer), [np.ones(4)], mesh=mesh_of(1)
    )
    assert costs.time.parts["optimizer"] > costs.time.parts["idle"]


def test_the_command_prints_both_tables():
    result = CliRunner().invoke(main, ["costs", f"{__name__}:small_job", "--rows", "3"])
    assert result.exit_code == 0, result.output
    assert " a step: forward " in result.stdout and " a device at the peak: state " in result.stdout
    memory = result.stdout.partition(" a device at the peak")[2]
    assert re.search(r"test_costs.py:\d+ .* (hidden = |return )jnp", memory) and " more\n" in memory


def test_a_population_is_measured_and_its_arguments_stay():
    state = jnp.ones(64)

    def step(w, batch, member):
        return w * member["decay"] + jnp.sort(jnp.outer(w, batch))[:, 0], {"loss": w.sum()}

    costs = jh.debug.costs(step, state, [np.ones(64)], members=jh.grid(decay=[0.5, 0.9]))
    assert costs.memory[0].source.startswith("return w * member") and costs.time
    assert state.tolist() == [1] * 64


def test_a_step_that_does_not_fit_has_its_memory_and_is_not_run():
    def step(w, batch):
        return w + jnp.sort(jnp.outer(batch, batch) * w)[:, 0].sum(), {"loss": w}

    costs = jh.debug.costs(step, 1.0, [np.ones(600_000, np.float32)])
    assert costs.time == [] and str(costs.time) == "No times: the step does not fit the devices."
    assert costs.memory[0].value >= 4 * 600_000**2 / jax.device_count() and costs.memory[0].line


def test_what_cannot_be_read_is_said_and_the_rest_is_given(tmp_path, monkeypatch):
    whole = jh.debug.costs(**small_job()).memory.total
    empty = protos.Module()
    monkeypatch.setattr(protos.Module, "FromString", lambda serialized: empty)
    monkeypatch.setattr(protos.BufferAssignment, "FromString", lambda _: protos.BufferAssignment())
    with jax.profiler.trace(tmp_path):
        costs = jh.debug.costs(**small_job())
    assert str(costs.time).startswith("No times: ") and "already" in costs.time.missing
    assert "No activations by line" in str(costs.memory)
    assert costs.memory.total == whole


def test_an_iterator_is_not_used_up():
    with pytest.raises(ValueError, match="only once"):
        jh.debug.costs(jh.make_step(jnp.vdot, optax.sgd(1)), 0.0, iter([1.0]))

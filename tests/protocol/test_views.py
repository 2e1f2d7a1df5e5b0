"""What hooks receive is exported, and cannot be changed."""

import gc
import weakref

import jax.numpy as jnp
import pytest

import jaxhooks as jh
from tests import probe, strategies


class Collector(jh.Hook):
    schedule = jh.Schedule(every_steps=2)
    halt_on = ("loss",)

    def begin(self, ctx):
        self.seen = {jh.Context: ctx, jh.Settings: ctx.settings, jh.Activity: ctx.activity}
        ctx.keep_checkpoints(self.keep)

    def keep(self, checkpoints):
        self.seen[jh.CheckpointInfo] = checkpoints[-1]
        return []

    def on_compile(self, ctx, program):
        self.seen[jh.Program], self.stages = program, (program.lowered, program.compiled)

    def before_step(self, ctx, call):
        self.seen[jh.StepCall] = call

    def after_run(self, ctx, run):
        self.seen[jh.Run] = run

    def on_halt(self, ctx):
        self.seen[jh.Halt] = ctx.halt


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    def step(state, batch):
        state, metrics = probe.step(state, batch)
        return state, {"loss": jnp.where(metrics["loss"] == 3, jnp.nan, 1.0)}

    hook, workdir = Collector(), tmp_path_factory.mktemp("run")
    probe.train(step_fn=step, steps=4, hooks=[hook], workdir=workdir, default_hooks=False)
    return hook


@pytest.mark.parametrize(
    "name",
    ["Activity", "CheckpointInfo", "Context", "Halt", "Program", "Run", "Settings", "StepCall"],
)
def test_it_has_the_exported_type_and_no_attribute_can_be_set(name, collector):
    kind = getattr(jh, name)
    value = collector.seen[kind]
    assert isinstance(value, kind)
    attributes = {*dir(kind), *getattr(kind, "__annotations__", ())}
    data = [a for a in attributes if a[0] != "_" and not callable(getattr(kind, a, None))]
    assert data
    for attribute in data:
        with pytest.raises(AttributeError):
            setattr(value, attribute, None)


@strategies.needs_the_loop
def test_a_program_gains_its_stages_after_on_compile(collector):
    program = collector.seen[jh.Program]
    assert collector.stages == (None, None)
    assert "stablehlo.while" in program.lowered.as_text()
    assert program.fused and program.compiled.memory_analysis()
    assert program.call.batch["id"].shape == (probe.ROWS,)
    program.metrics.clear()
    assert program.metrics["loss"].dtype == jnp.float32


def test_a_hook_that_keeps_its_context_does_not_keep_the_state():
    ticker = probe.Ticker(1)
    weights = weakref.ref(probe.train(steps=2, hooks=[ticker]).state["w"])
    gc.collect()
    assert (ticker.ctx.step, weights()) == (2, None)

"""A 64-bit value that JAX would change is refused, by each way in which it can reach a step."""

import jax
import numpy as np
import pytest

import jaxhooks as jh

BATCHES = [np.ones(8)] * 3


def step(state, batch, **keywords):
    return jax.tree.map(lambda x: x + 0, state), {"loss": batch.mean()} | keywords


def blind_step(state, batch, **keywords):
    return state + 1, {"loss": batch.mean()}


class Feeder(jh.Hook):
    def __init__(self, value):
        self.value = value

    def feed(self, step):
        return {"fed": {"seen": self.value if step > 1 else self.value * 0}}


class Replacer(jh.Hook):
    def __init__(self, value):
        self.value, self.schedule = value, jh.Schedule(every_steps=1)

    def at_pause(self, ctx):
        if ctx.step in (1, 2):
            ctx.replace_state({"seen": self.value})


WAYS = {
    "state": lambda x: jh.train(step, {"seen": x}, BATCHES),
    "builder": lambda x: jh.train(step, lambda: {"seen": x}, BATCHES),
    "step": lambda x: jh.train(lambda *_: ({"seen": x}, {"loss": 0.0}), {"seen": x * 0}, BATCHES),
    "constants": lambda x: jh.train(step, 0.0, BATCHES, constants={"table": {"seen": x}}),
    "feed": lambda x: jh.train(step, 0.0, BATCHES, hooks=[Feeder(x)]),
    "replace_state": lambda x: jh.train(step, {"seen": x * 0}, BATCHES, hooks=[Replacer(x)]),
    "evaluate": lambda x: jh.evaluate(lambda state, _: state, {"seen": x}, BATCHES),
    "predict": lambda x: list(jh.predict(lambda s, b: b + s["seen"].max(), {"seen": x}, BATCHES)),
}
UNREAD = {
    "constants": lambda x: jh.train(blind_step, 0.0, BATCHES, constants={"table": x}),
    "feed": lambda x: jh.train(blind_step, 0.0, BATCHES, hooks=[Feeder(x)]),
    "evaluate": lambda x: jh.evaluate(lambda _, batch: {"x": batch.mean()}, {"seen": x}, BATCHES),
    "predict": lambda x: list(jh.predict(lambda _, batch: batch, {"seen": x}, BATCHES)),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("make", [int, lambda n: np.array([1, n], np.uint64)])
def test_a_value_that_does_not_fit_is_refused_by_name(way, make):
    WAYS[way](make(2**31 - 1))
    refusal = r"\['seen'\] holds the u?int64 value 4294967301, which would become 5.*jax_enable_x64"
    with pytest.raises(ValueError, match=refusal):
        WAYS[way](make(2**32 + 5))


@pytest.mark.parametrize("way", UNREAD)
def test_one_that_is_not_read_gets_no_error_and_no_notice(caplog, way):
    for value in (2**40, np.array([1e300])):
        UNREAD[way](value)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_a_constant_that_the_step_ignores_is_whole_for_a_hook_and_refused_in_an_evaluation():
    seen = []
    hooks = [jh.FinalOpsHook(lambda ctx: seen.append(ctx.constants["stamp"]))]
    jh.train(blind_step, 0.0, BATCHES, constants={"stamp": 2**40}, hooks=hooks)
    assert seen == [2**40]
    hooks = [jh.EvalHook(lambda _, batch, stamp: {"x": stamp}, BATCHES, every_steps=1)]
    with pytest.raises(ValueError, match=r"constants\['stamp'\] holds"):
        jh.train(blind_step, 0.0, BATCHES, constants={"stamp": 2**40}, hooks=hooks)


@pytest.mark.filterwarnings("ignore:Explicitly requested dtype int64")  # JAX 0.12 says so too
def test_a_wide_state_is_kept_under_x64_and_refused_if_restored_and_trained_without(tmp_path):
    with jax.enable_x64(True):
        jh.train(step, {"seen": np.array([2**32 + 5])}, BATCHES, workdir=tmp_path)
    restored = jh.restore(tmp_path)
    assert np.asarray(restored["seen"]) == 2**32 + 5
    with pytest.raises(ValueError, match=r"state\['seen'\] holds the int64 value 4294967301"):
        jh.train(step, restored, BATCHES)
    with pytest.raises(ValueError, match="seen holds the int64 value 4294967301"):
        jh.restore(tmp_path, like={"seen": np.zeros(1, np.int32)}, transform=lambda _, x: x)

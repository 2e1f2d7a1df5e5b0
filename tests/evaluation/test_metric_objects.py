from typing import NamedTuple

import jax
import numpy as np
import pytest
from flax import nnx, struct

import jaxhooks as jh
from tests import probe

rng = np.random.default_rng(0)
ROWS = {"logits": rng.normal(3, 2, (45, 3)).astype("f4"), "labels": rng.integers(0, 3, 45)}
BATCHES = jh.epochs(ROWS, 16, epochs=1, shuffle=False)  # the last is short
GUESSES = ROWS["logits"].argmax(1)
ACCURACY = np.mean(ROWS["labels"] == GUESSES)


def multi_metric(_, batch):
    metrics = nnx.MultiMetric(
        accuracy=nnx.metrics.Accuracy(),
        mean=nnx.metrics.Average("x"),
        spread=nnx.metrics.Welford("x"),
    )
    metrics.update(x=batch["logits"], **batch)
    return metrics


def test_nnx_metrics_equal_numpy_over_all_rows(mesh):
    logits = ROWS["logits"].astype("f8")
    assert jh.evaluate(multi_metric, None, BATCHES, mesh=mesh) == pytest.approx(
        {
            "accuracy": ACCURACY,
            "mean": logits.mean(),
            "spread/mean": logits.mean(),
            "spread/standard_deviation": logits.std(),
            "spread/standard_error_of_mean": logits.std() / logits.size**0.5,
        },
        rel=1e-6,
    )


@struct.dataclass
class Median:
    values: jax.Array

    def merge(self, other):
        return Median(np.concatenate([self.values, other.values]))

    def compute(self):
        return np.median(self.values)


class Precision(NamedTuple):
    right: jax.Array
    said: jax.Array

    def merge(self, other):
        return Precision(self.right + other.right, self.said + other.said)

    def compute(self):
        return {"precision": self.right / self.said, "said": self.said}


class Largest:
    """No pytree, and merged in place."""

    def __init__(self, values, scale):
        self.value, self.scale = values.max(), scale

    def merge(self, other):
        self.value = max(self.value, other.value)

    def compute(self):
        return self.value * self.scale


def mixed(_, batch):
    said = batch["logits"].argmax(1) == 0
    return {
        "loss": batch["logits"].mean(),
        "median": Median(batch["logits"][:, 0]),
        "class": {0: Precision((said & (batch["labels"] == 0)).sum(), said.sum())},
        "largest": Largest(batch["logits"], 2),
    }


def test_any_object_with_merge_and_compute_goes_beside_plain_metrics(mesh):
    assert jh.evaluate(mixed, None, BATCHES, mesh=mesh) == pytest.approx(
        {
            "loss": ROWS["logits"].mean(),
            "median": np.median(ROWS["logits"][:, 0]),
            "class/0/precision": np.mean(ROWS["labels"][GUESSES == 0] == 0),
            "class/0/said": np.sum(GUESSES == 0),
            "largest": 2 * ROWS["logits"].max(),
        },
        rel=1e-6,
    )


def test_each_evaluation_of_a_hook_starts_afresh():
    result = probe.train(steps=4, hooks=[jh.EvalHook(mixed, BATCHES, every_steps=2)])
    assert result.history["eval/class/0/said"].values.tolist() == [np.sum(GUESSES == 0)] * 2


class Unmergeable(nnx.Metric):
    def __init__(self, values):
        self.top = nnx.Variable(values.max())


@pytest.mark.parametrize(
    ("eval_fn", "message"),
    [
        (lambda _, b: {"top": Unmergeable(b["logits"])}, r"'top', a Unmergeable,.*merge\(self"),
        (lambda _, b: Median(b["labels"]), "returns a Median, whose value has no name"),
        (lambda _, b: {"m": Median([1.0])}, "'m', a Median, holds no JAX array"),
    ],
)
def test_an_object_that_cannot_be_scored_is_refused(eval_fn, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jh.evaluate(eval_fn, None, BATCHES)


def test_a_score_from_the_host_is_logged_stops_early_and_keeps_the_best(tmp_path):
    def bleu(ctx):
        ctx.metrics["eval/bleu"] = {2: 0.1, 4: 0.4, 6: 0.3, 8: 0.2}[ctx.step]

    kept = jh.HistoryHook("eval/bleu")
    hooks = [
        kept,
        jh.CallbackHook(bleu, every_steps=2),
        jh.EarlyStoppingHook("eval/bleu", best="max", patience=2),
        jh.CheckpointSaverHook(every_steps=2, keep=1, keep_best="eval/bleu", best="max"),
    ]
    result = probe.train(steps=20, workdir=tmp_path, hooks=hooks)
    assert (result.step, result.stop_reason) == (8, "early_stopping")
    assert jh.checkpoints(tmp_path) == [4, 8] and jh.best_checkpoint(tmp_path, "eval/bleu") == 4
    assert result.history["eval/bleu"].values.tolist() == [0.1, 0.4, 0.3, 0.2]
    assert (kept.steps, kept.metrics) == ([2, 4, 6, 8], {"eval/bleu": [0.1, 0.4, 0.3, 0.2]})


def test_early_stopping_on_a_metric_of_the_step_does_not_borrow_a_callbacks_schedule():
    hooks = [jh.CallbackHook(print, every_steps=2), jh.EarlyStoppingHook("loss")]
    with pytest.raises(ValueError, match="say when to look at it"):
        probe.train(steps=4, hooks=hooks)


class Indexed:
    __slots__ = ()

    def __init__(self, total):
        self.total = total

    def merge(self, other):
        return type(self)(self.total.at[0].add(other.total[0]))

    def compute(self):
        return self.total[0]


def test_slots_and_a_merge_that_needs_jax_arrays_are_explained():
    class Slotted(Indexed):
        __slots__ = ("total",)

    class Plain(Indexed):
        pass

    batches = [np.ones(8, "f4")] * 2
    with pytest.raises(TypeError, match="'sum', a Slotted, has __slots__"):
        jh.evaluate(lambda _, x: {"sum": Slotted(x)}, None, batches)
    with pytest.raises(AttributeError, match="merge runs on the host"):
        jh.evaluate(lambda _, x: {"sum": Plain(x)}, None, batches)

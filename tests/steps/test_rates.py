import optax
import pytest

import jaxhooks as jh
from tests.steps.linear import loss_fn, problem

PARAMS, BATCH = problem()
sgd = optax.inject_hyperparams(optax.sgd)


def rates(optimizer, loss=loss_fn):
    history, state = jh.HistoryHook(), jh.make_state(PARAMS, optimizer)
    jh.train(jh.make_step(loss, optimizer), state, [BATCH] * 3, hooks=[history])
    return {name: values for name, values in history.metrics.items() if name != "loss"}


def test_the_rate_is_that_of_the_steps_own_update():
    optimizer = optax.chain(optax.clip(1), sgd(optax.linear_schedule(0.5, 0, 4)))
    assert rates(optimizer) == {"learning_rate": [0.5, 0.375, 0.25]}


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (optax.sgd(0.5), {}),
        (optax.MultiSteps(sgd(0.5), 2), {"learning_rate": 0.5}),
        (
            optax.partition({"body": sgd(0.5), "head": sgd(0.25)}, {"w": "body", "b": "head"}),
            {"learning_rate/body": 0.5, "learning_rate/head": 0.25},
        ),
        (optax.chain(sgd(0.5), sgd(0.25)), {"learning_rate/0": 0.5, "learning_rate/1": 0.25}),
    ],
)
def test_each_rate_that_optax_exposes_is_reported(optimizer, expected):
    assert rates(optimizer) == {name: [rate] * 3 for name, rate in expected.items()}


def test_a_metric_of_that_name_stays_the_users():
    found = rates(sgd(0.5), lambda params, batch: (loss_fn(params, batch), {"learning_rate": 7}))
    assert found == {"learning_rate": [7] * 3}

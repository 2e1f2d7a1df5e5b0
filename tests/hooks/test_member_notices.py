"""What holds for many members is told once."""

import jax.numpy as jnp
import pytest

import jaxhooks as jh
from tests.members import one_device


def notices(caplog, code):
    return [each.message for each in caplog.records if getattr(each, "notice", None) == code]


def test_a_metric_that_is_left_out_and_a_weight_of_zero_name_their_members(caplog):
    def step(count, _, member):
        return count + member["seed"], {"loss": 1.0, "wide": jnp.zeros(70)}

    def eval_fn(count, _, member):
        return {"return": count, "episodes": jnp.where(member["seed"] % 5 == 1, 0, 2)}

    hooks = [
        jh.EvalHook(eval_fn, None, 1, weight="episodes", every_steps=1),
        jh.SummarySaverHook(every_steps=1),
    ]
    given = {"hooks": hooks, "writers": [jh.Writer()], "mesh": one_device()}
    jh.train(step, 0, None, steps=2, members=jh.grid(seed=range(12)), **given)
    (left_out,) = notices(caplog, "metric-left-out")
    assert "'wide' of members 0, 1, 2, 3, 4, 5, 6, 7, 8, 9 and 2 more has 70 values" in left_out
    (weightless,) = notices(caplog, "zero-weight")
    assert "The weight 'episodes' of members 1, 6 and 11 adds up to 0" in weightless


@pytest.mark.slow
@pytest.mark.parametrize(("last", "operations"), [(-1, ["sqrt"]), (0, ["sqrt", "log"])])
def test_members_with_one_origin_share_a_report(last, operations, caplog):
    def step(count, _, member):
        return count + 1, {"loss": jnp.log(jnp.sqrt(member["x"]))}

    members = jh.grid(x=[-3.0, -2.0, last, 1.0])
    result = jh.train(step, 0, None, steps=1, members=members, mesh=one_device())
    texts = notices(caplog, "non-finite")
    reports = [text for text in texts if "  operation  " in text]
    assert [report.split("  operation  ")[1].split()[0] for report in reports] == operations
    (repeat,) = [text for text in texts if "same place" in text]
    assert repeat.startswith("Member 1 went bad in the same place as member 0")
    assert all(member.origin for member in result.members[:3])

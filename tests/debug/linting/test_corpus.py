"""Each planted bug is found once and on its line, and no healthy step gets a finding."""

import importlib
import inspect
import linecache
import pkgutil

import pytest

import jaxhooks as jh
from tests.debug.linting import corpus

# These are found on another line than the one that is marked. It holds this text.
ELSEWHERE = {
    # The mark is on a return, an initializer or a backward rule, which no equation names.
    "critic_returns_its_old_optimizer_state": "optim.update(grads, c_opt)",
    "langevin_chain_keeps_its_old_key": "random.split(chain.key)",
    "replace_omits_the_optimizer_state": "state.tx.update(",
    "initializer_centred_after_scaling": "jnp.maximum(",
    "norm_scale_stored_in_bfloat16": "self.norm(self.up(x))",
    "backward_rule_forgets_beta": "return x * jax.nn.sigmoid(beta * x)",
    # The marked line runs, and the finding is on another that takes part.
    "folded_key_is_not_the_one_used": "nn.Dropout(",
    "first_norm_applied_twice": "optax.softmax_cross_entropy_with_integer_labels(",
    "actions_sampled_from_probabilities": "probs = jax.nn.softmax(",
}


def cases(kind):
    for found in pkgutil.iter_modules(corpus.__path__):
        if kind in found.name:
            module = importlib.import_module(f"{corpus.__name__}.{found.name}")
            marks = [pytest.mark.heavy] if "blind" in found.name else []
            for name, case in inspect.getmembers(module, inspect.isfunction):
                if case.__module__ == module.__name__ and not name.startswith("_"):
                    yield pytest.param(case, id=name, marks=marks)


def linted(case):
    findings = jh.debug.lint(**case())
    assert [text for text in findings.passed_over if "it failed" in text] == []
    return findings


@pytest.mark.devices(8)
@pytest.mark.parametrize("case", list(cases("bugs")))
def test_a_planted_bug_gives_one_finding_on_its_line(case):
    findings = linted(case)
    assert [(each.code, each.file) for each in findings] == [
        (case.__doc__.partition(":")[0], inspect.getfile(case))
    ]
    source = linecache.getline(findings[0].file, findings[0].line)
    if "# bug" in inspect.getsource(case):
        assert ELSEWHERE.get(case.__name__, "# bug") in source


@pytest.mark.devices(8)
@pytest.mark.parametrize("case", list(cases("healthy")))
def test_a_healthy_step_gives_none(case):
    assert str(linted(case)) == "No findings."

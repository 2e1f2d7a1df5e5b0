"""The examples in the docstrings of public names run, and give what they show."""

import doctest
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxhooks as jh

PUBLIC = {name: getattr(module, name) for module in (jh, jh.debug) for name in module.__all__}
MAIN = {
    *("train", "Loop", "epochs", "make_step", "make_state", "make_mesh", "grid", "Fork", "Hook"),
    *("evaluate", "predict", "export", "load_export", "restore", "history", "replay", "diff"),
}
WITH_EXAMPLES = {name for name, thing in PUBLIC.items() if ">>>" in (thing.__doc__ or "")}


@pytest.mark.parametrize("name", sorted(MAIN | WITH_EXAMPLES))
def test_an_example_gives_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    imports = {"jax": jax, "jh": jh, "jnp": jnp, "np": np, "optax": optax}
    test = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), imports, name, None, 0)
    outcome = doctest.DocTestRunner(verbose=False).run(test)
    assert outcome.attempted
    assert not outcome.failed

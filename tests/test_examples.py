import functools
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxhooks as jh
from examples import digits, fine_tuning, language_model, lstm, ppo, reinforce
from tests.cluster.processes import ROOT


@pytest.fixture(autouse=True)
def _with_every_check(monkeypatch):
    """An example with a finding fails."""
    for name in ("train", "Loop"):
        monkeypatch.setattr(jh, name, functools.partial(getattr(jh, name), lint="raise"))


@pytest.mark.slow
def test_the_exported_digit_classifier_gets_97_percent_and_loses_at_most_a_point_in_int8(tmp_path):
    accuracies = digits.main(tmp_path)
    assert accuracies["float32"] >= 0.97
    assert accuracies["int8"] >= accuracies["float32"] - 0.01
    sizes = {name: (tmp_path / name / "weights.npz").stat().st_size for name in accuracies}
    assert sizes["int8"] <= 0.35 * sizes["float32"]


@pytest.mark.heavy
def test_the_language_model_learns_with_its_state_split_over_the_devices(tmp_path):
    result = language_model.main(tmp_path, steps=30, layers=1)
    assert result.metrics["loss"] < 0.7 * np.log(256)
    for leaf in jax.tree.leaves(result.state):
        assert leaf.size < 1000 or leaf.addressable_data(0).size == leaf.size / jax.device_count()


@pytest.mark.slow
def test_fine_tuning_learns_and_saves_only_the_adapters(tmp_path):
    before, after = fine_tuning.main(tmp_path)
    assert after < before / 20
    shapes = {np.shape(leaf) for leaf in jax.tree.leaves(jh.restore(tmp_path))}
    assert shapes == {(), (32, 2), (2, 32)}


def test_the_policy_learns_to_walk_to_the_middle(tmp_path):
    policy = reinforce.main(tmp_path)
    assert (policy[:4], policy[5:]) == (">>>>", "<<<<")


@pytest.mark.heavy
def test_the_lstm_has_a_plain_loops_gradients_however_far_time_is_unrolled():
    params, batches = lstm.make_problem()
    gradient, rows = jax.jit(jax.grad(lstm.loss_fn)), []
    for batch in batches:
        rows.append(jax.device_get(gradient(params, batch)))
        params = {name: params[name] - lstm.RATE * rows[-1][name] for name in params}

    outcomes = lstm.main()
    assert list(outcomes) == [1, 10, lstm.TIME]
    for grads, _ in outcomes.values():
        for name in params:
            np.testing.assert_allclose(grads[name], [row[name] for row in rows], atol=1e-5)
    assert outcomes[1][1] < outcomes[10][1] < outcomes[lstm.TIME][1]


@pytest.mark.heavy
def test_the_best_rates_median_seed_balances_the_pole(tmp_path):
    typical = ppo.sweep(tmp_path, seeds=4, rates=ppo.RATES[::3])
    assert typical.config["rate"] == ppo.RATES[3] and typical.metrics["eval/moves"] >= 400
    assert (tmp_path / "episodes.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.heavy
def test_rates_that_are_all_too_low_evolve_to_balance_the_pole(tmp_path):
    unevolved = ppo.train(None, jh.grid(seed=range(8), rate=ppo.LOW_RATES))
    assert max(unevolved.metrics["eval/moves"]) < 200
    assert ppo.evolve(tmp_path).metrics["eval/moves"] >= 450


@pytest.mark.heavy
def test_optuna_finds_good_settings_a_population_at_a_time(tmp_path):
    from examples import optuna_study

    study = optuna_study.main(tmp_path, rounds=2, size=8)
    assert len(study.trials) == 16
    assert study.best_trial.user_attrs["accuracy"] > 0.95


@pytest.mark.heavy
def test_the_parser_tags_and_attaches_held_out_turkish(tmp_path):
    """In a process of its own, with one device: eight on two cores take three times as long."""
    code = (
        "import functools, sys, jaxhooks as jh, examples.dependency_parser as p;"
        "jh.train = functools.partial(jh.train, lint='raise'); p.main(sys.argv[1], epochs=(1, 1))"
    )
    shown = subprocess.check_output([sys.executable, "-c", code, tmp_path], cwd=ROOT, text=True)
    tagged, attached, attached_to_next = map(float, re.findall(r"([\d.]+)%", shown))
    assert tagged >= 85
    assert attached >= attached_to_next + 15


@pytest.mark.heavy
def test_distilgpt2_equals_pytorchs_learns_and_ships(tmp_path, capsys):
    import torch
    from transformers import AutoModelForCausalLM

    from examples import gpt2

    perplexities = gpt2.main(tmp_path, steps=8, most_held_out=4)
    assert perplexities["fine-tuned"] < 0.95 * perplexities["pretrained"]
    assert perplexities["in int8"] == pytest.approx(perplexities["fine-tuned"], rel=0.05)
    assert f"step 4: '{gpt2.PROMPT}" in capsys.readouterr().out

    ids = np.random.default_rng(0).integers(50_000, size=(2, 11), dtype=np.int32)
    losses = []
    for folder in gpt2.download(), tmp_path / "transformers":
        theirs, found = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
        assert not found["missing_keys"]
        with torch.no_grad():
            output = theirs(torch.tensor(ids), labels=torch.tensor(ids).long())
        ours = jax.jit(gpt2.GPT2.__call__)(gpt2.load(folder), ids)
        np.testing.assert_allclose(ours, output.logits, rtol=0, atol=1e-3)
        losses.append(output.loss.item())
    assert losses[0] != losses[1]
    assert len(list(tmp_path.glob("transformers/model-*-of-00002.safetensors"))) == 2

    shipped = jh.load_export(tmp_path / "int8").signatures
    assert shipped["score"](ids).mean() == pytest.approx(losses[1], rel=0.05)
    assert shipped["generate"](ids[:, :1]).shape == (2, 1 + gpt2.NEW_TOKENS)

import jax
import numpy as np
import pytest

import jaxhooks as jh
from examples import digits, fine_tuning, language_model, lstm, ppo, reinforce


def test_the_exported_digit_classifier_gets_97_percent_of_held_out_rows(tmp_path):
    assert digits.main(tmp_path) >= 0.97


def test_the_language_model_learns_with_its_state_split_over_the_devices(tmp_path):
    result = language_model.main(tmp_path, steps=30, layers=1)
    assert result.metrics["loss"] < 0.7 * np.log(256)
    for leaf in jax.tree.leaves(result.state):
        assert leaf.size < 1000 or leaf.addressable_data(0).size == leaf.size / jax.device_count()


def test_fine_tuning_learns_and_saves_only_the_adapters(tmp_path):
    before, after = fine_tuning.main(tmp_path)
    assert after < before / 20
    shapes = {np.shape(leaf) for leaf in jax.tree.leaves(jh.restore(tmp_path))}
    assert shapes == {(), (32, 2), (2, 32)}


def test_the_policy_learns_to_walk_to_the_middle(tmp_path):
    policy = reinforce.main(tmp_path)
    assert (policy[:4], policy[5:]) == (">>>>", "<<<<")


def test_the_lstm_has_the_gradients_and_weights_of_a_plain_loop_for_any_run_length():
    params, batches = lstm.make_problem()
    gradient, rows = jax.jit(jax.grad(lstm.loss_fn)), []
    for batch in batches:
        rows.append(jax.device_get(gradient(params, batch)))
        params = {name: params[name] - lstm.RATE * rows[-1][name] for name in params}

    outcomes = lstm.main()
    assert list(outcomes) == [1, 10, len(batches)]
    for state, metrics in outcomes.values():
        for name in params:
            assert np.asarray(state[name]) == pytest.approx(params[name], abs=1e-5)
            expected = [row[name] for row in rows]
            np.testing.assert_allclose(metrics[f"grads/{name}"], expected, atol=1e-5)


@pytest.mark.slow
def test_the_best_rates_median_seed_balances_the_pole(tmp_path):
    medians = ppo.main(tmp_path, seeds=4, rates=ppo.RATES[::3])
    assert medians[ppo.RATES[3]] >= 400 > medians[ppo.RATES[0]]
    assert (tmp_path / "episodes.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_optuna_finds_good_settings_a_population_at_a_time(tmp_path):
    from examples import optuna_study

    study = optuna_study.main(tmp_path, rounds=2, size=8)
    assert len(study.trials) == 16
    assert study.best_trial.user_attrs["accuracy"] > 0.95

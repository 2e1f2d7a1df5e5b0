"""An Optuna study of a digit classifier, which trains a population of trials at a time.

    pip install optuna scikit-learn
    python examples/optuna_study.py runs/study

Each trial stops by itself when its held-out loss no longer falls, and one that diverges is told to
Optuna as failed. Every round runs the program that the first has compiled.
"""

import sys
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
import optuna
from sklearn.datasets import load_digits

import jaxhooks as jh

MODEL = nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(10)])
SGD = optax.inject_hyperparams(optax.sgd)  # which keeps its settings in the state


def init(rate, momentum):
    params = MODEL.init(jax.random.key(0), np.zeros(64, np.float32))
    return jh.make_state(params, SGD(rate, momentum))


def score(params, batch):
    logits = MODEL.apply(params, batch["pixels"])
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["digit"]).mean()
    return {"loss": loss, "accuracy": (logits.argmax(axis=1) == batch["digit"]).mean()}


def loss_fn(params, batch, member):
    penalty = member["decay"] * optax.tree.norm(params, squared=True)
    return score(params, batch)["loss"] + penalty


def settings_of(trial):
    return {
        "rate": trial.suggest_float("rate", 1e-3, 10, log=True),
        "momentum": trial.suggest_float("momentum", 0, 0.95),
        "decay": trial.suggest_float("decay", 1e-6, 1e-1, log=True),
    }


def main(workdir, rounds=4, size=16):
    pixels, digits = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(digits))
    train, held_out = (
        {"pixels": np.float32(pixels[rows] / 16), "digit": digits[rows]}
        for rows in np.split(order, [1400])
    )
    # With `constant_liar`, the trials of one round keep apart from each other.
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0, constant_liar=True))
    for number in range(rounds):
        trials = [study.ask() for _ in range(size)]
        result = jh.train(
            jh.make_step(loss_fn, SGD(0.0, 0.0)),
            init,
            jh.epochs(train, 50, epochs=30),
            members=map(settings_of, trials),
            workdir=Path(workdir, f"round-{number}"),
            hooks=[
                jh.EvalHook(
                    lambda state, batch: score(state.params, batch), [held_out], every_epochs=3
                ),
                jh.EarlyStoppingHook(patience=2),
                jh.NanTensorHook(time_limit=0),  # a search expects some to diverge
            ],
        )
        for trial, member in zip(trials, result.members, strict=True):
            if member.failed_at is None:
                trial.set_user_attr("accuracy", float(member.metrics["eval/accuracy"]))
                study.tell(trial, float(member.metrics["eval/loss"]))
            else:
                study.tell(trial, state=optuna.trial.TrialState.FAIL)
    best = study.best_trial
    print(
        f"The best trial, {best.params}, gets {best.user_attrs['accuracy']:.1%} of held-out rows."
    )
    return study


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "runs/study")

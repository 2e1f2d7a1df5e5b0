"""A Flax Linen classifier for scikit-learn's handwritten digits, exported in floats and in int8.

pip install ".[int8]" scikit-learn
python examples/digits.py runs/digits
"""

import sys
from pathlib import Path

import jax
import numpy as np
import optax
from flax import linen as nn
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxhooks as jh

STEPS = 600


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, pixels, *, training=False):
        x = nn.Dense(128, use_bias=False)(pixels / 16)
        x = nn.relu(nn.BatchNorm(use_running_average=not training, momentum=0.9)(x))
        x = nn.Dropout(0.2, deterministic=not training)(x)
        return nn.Dense(10)(x)


model = Classifier()


def loss_fn(variables, batch, key):
    logits, updates = model.apply(
        variables, batch["pixels"], training=True, rngs={"dropout": key}, mutable="batch_stats"
    )
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()
    return loss, {"accuracy": (logits.argmax(-1) == batch["label"]).mean()}, updates


def classify(state, pixels):
    return model.apply(state.params, pixels).argmax(-1)


def eval_fn(state, batch):
    return {"accuracy": (classify(state, batch["pixels"]) == batch["label"]).mean()}


def main(workdir):
    pixels, labels = load_digits(return_X_y=True)
    x, test_x, y, test_y = train_test_split(pixels, labels, test_size=0.2, random_state=0)
    optimizer = optax.adamw(optax.cosine_decay_schedule(1e-2, STEPS))

    result = jh.train(
        jh.make_step(loss_fn, optimizer),
        lambda: jh.make_state(model.init(jax.random.key(0), x[:1]), optimizer),
        jh.epochs({"pixels": x, "label": y}, batch_size=64),
        steps=STEPS,
        seed=0,
        workdir=workdir,
        hooks=[jh.EvalHook(eval_fn, [{"pixels": test_x, "label": test_y}], every_steps=200)],
    )

    accuracies = {}
    for name, options in {"float32": {}, "int8": {"quantize": "int8", "calibration": [x]}}.items():
        directory = Path(workdir, name)
        if not directory.exists():
            jh.export(classify, result.state, x[:1], directory, **options)
        accuracies[name] = np.mean(jh.load_export(directory)(test_x) == test_y)
        print(f"In {name}, {accuracies[name]:.1%} of {len(test_y)} held-out digits are right.")
    return accuracies


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "runs/digits")

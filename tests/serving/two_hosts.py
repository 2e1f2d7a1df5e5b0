"""What each of two processes does in the test of `predict` and `export`."""

import jax
import numpy as np

import jaxhooks as jh
from tests.cluster.processes import note


def main(folder):
    jh.initialize()
    x = np.arange(48, dtype="f4").reshape(12, 4)
    whole = np.arange(8, dtype="f4").reshape(4, 2)
    sharding = jax.NamedSharding(jh.make_mesh(), jax.P("data"))
    w = jax.make_array_from_callback(whole.shape, sharding, lambda index: whole[index])

    def linear(w, x):
        return x @ w

    chief = jax.process_index() == 0
    batches = [x[:4], x[4:8], x[8:9]] if chief else [x[:0], x[9:]]
    note(results=np.array(list(jh.predict(linear, w, batches))).tolist())
    note(lopsided=np.array(list(jh.predict(linear, w, batches if chief else []))).tolist())
    with jax.debug_nans(True):  # a process that has ended must not go on with zeros
        signs = jh.predict(lambda _, x: x / abs(x), None, [x[1:5]] * (3 if chief else 1))
        note(signs=len(list(signs)))
    mine = [np.zeros(2)] if chief else [np.full(1, 9.0)]
    note(centred=[*map(float, jh.predict(lambda _, x: x - x.mean(), None, mine))])
    # A job is of all processes, even if its state lies on each one's own devices.
    local = jax.NamedSharding(jh.make_mesh(devices=jax.local_devices()), jax.P())
    total = jax.device_put(np.float32(0), local)
    own = [x[:2] if chief else x[2:4]]
    note(total=float(jh.train(lambda s, x: (s + x.sum(), {"loss": 0}), total, own).state))
    note(alone=jh.evaluate(lambda _, x: {"mean": x.mean()}, total, own)["mean"])
    jh.export(linear, w, x, folder / "model")

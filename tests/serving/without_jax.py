"""Runs SavedModels as a user of TensorFlow would, in a process that cannot import JAX.

It reads a pickle of (folder, requests) from its standard input, where a request is a signature's
name and its inputs. It writes a pickle of what it finds.
"""

import pickle
import sys


def main():
    sys.modules["jax"] = sys.modules["jaxlib"] = sys.modules["jaxhooks"] = None
    import tensorflow as tf

    folder, requests = pickle.load(sys.stdin.buffer)
    model = tf.saved_model.load(folder)

    def answer(name, inputs):
        try:
            outputs = model.signatures[name](**{key: tf.constant(x) for key, x in inputs.items()})
        except tf.errors.OpError as error:
            return error.message
        return {key: x.numpy() for key, x in outputs.items()}

    found = {
        "answers": {label: answer(*request) for label, request in requests.items()},
        "shapes": {
            name: {key: x.shape.as_list() for key, x in each.structured_input_signature[1].items()}
            for name, each in model.signatures.items()
        },
        "variables": {weight.name: weight.dtype.name for weight in model.weights},
        "assets": {name: tf.io.read_file(path).numpy() for name, path in model.assets.items()},
    }
    pickle.dump(found, sys.stdout.buffer)


if __name__ == "__main__":
    main()

"""The script that writes a SavedModel and tries it, in a process with TensorFlow and no JAX.

It reads pickles from its standard input: a `Job`, and then each weight. It answers with one, of the
outputs that each signature gives for each of its batches, or of the text of TensorFlow's error.
The model goes in the current directory. Importing this module does not import TensorFlow.
"""

import importlib
import os
import pickle
import sys
import threading
from collections.abc import Iterable
from typing import Any, TypedDict

import numpy as np

Arrays = list[np.ndarray]


class Tensor(TypedDict):
    """An input or output of a signature."""

    name: str
    shape: list[int | None]
    dtype: str  # in the program
    served_dtype: str  # in requests and responses


class Program(TypedDict):
    """One function of the export, as TensorFlow's `XlaCallModule` takes it."""

    keys: list[str]  # the signatures that run it
    module: bytes
    version: int
    platforms: list[str]
    arguments: list[int]  # those of the weights and inputs that the module takes
    inputs: list[Tensor]
    outputs: list[Tensor]
    batches: list[Arrays]


class Job(TypedDict):
    programs: list[Program]
    weight_names: list[str]
    assets: dict[str, str]  # by name, the file to copy


def _save(tf: Any, job: Job, weights: Iterable[np.ndarray]) -> None:
    model = tf.Module()
    model.weights = [
        tf.Variable(weight, trainable=False, name=name)
        for name, weight in zip(job["weight_names"], weights, strict=True)
    ]
    model.assets = {name: tf.saved_model.Asset(path) for name, path in job["assets"].items()}
    signatures: dict[str, Any] = {}
    for program in job["programs"]:
        signatures |= dict.fromkeys(program["keys"], _function(tf, program, model.weights))
    tf.saved_model.save(model, ".", signatures)


def _function(tf: Any, program: Program, weights: list[Any]) -> Any:
    xla = importlib.import_module("tensorflow.compiler.tf2xla.python.xla")  # as jax2tf does
    inputs = program["inputs"]
    outputs = program["outputs"]

    def run(*arguments: Any) -> Any:
        return xla.call_module(
            arguments,
            module=program["module"],
            version=program["version"],
            platforms=program["platforms"],
            Tout=[tf.as_dtype(each["dtype"]) for each in outputs],
            Sout=[each["shape"] for each in outputs],
        )

    # Variables are read outside it, since XLA cannot reach one that TensorFlow keeps on the host.
    compiled = tf.function(run, autograph=False, jit_compile=True)

    def serve(*given: Any) -> dict[str, Any]:
        cast = [tf.cast(x, each["dtype"]) for x, each in zip(given, inputs, strict=True)]
        arguments = [*weights, *cast]
        results = compiled(*(tf.convert_to_tensor(arguments[i]) for i in program["arguments"]))
        return {
            each["name"]: tf.cast(result, each["served_dtype"])
            for result, each in zip(results, outputs, strict=True)
        }

    specs = [tf.TensorSpec(each["shape"], each["served_dtype"], each["name"]) for each in inputs]
    return tf.function(serve, autograph=False).get_concrete_function(*specs)


def _run_as_a_server(tf: Any, job: Job) -> list[list[Arrays]]:
    """Loads the graph into a session and feeds it by its signatures, as TensorFlow Serving does."""
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        signatures = tf.compat.v1.saved_model.load(session, ["serve"], ".").signature_def

        def outputs_of(program: Program, batch: Arrays) -> Arrays:
            signature = signatures[program["keys"][0]]
            feeds = [signature.inputs[each["name"]].name for each in program["inputs"]]
            fetches = [signature.outputs[each["name"]].name for each in program["outputs"]]
            results = session.run(fetches, dict(zip(feeds, batch, strict=True)))
            return [np.asarray(result) for result in results]

        return [[outputs_of(each, batch) for batch in each["batches"]] for each in job["programs"]]


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    # TensorFlow and Keras import JAX where they can, and a server has none.
    sys.modules.update(dict.fromkeys(["jax", "jaxlib"]))  # type: ignore[arg-type]
    tf = importlib.import_module("tensorflow")
    tf.config.set_visible_devices([], "GPU")
    job: Job = pickle.load(sys.stdin.buffer)

    def weights() -> Iterable[np.ndarray]:
        for _ in job["weight_names"]:
            yield pickle.load(sys.stdin.buffer)
        threading.Thread(target=_end_with_parent, daemon=True).start()

    answer: list[list[Arrays]] | str
    try:
        _save(tf, job, weights())
        answer = _run_as_a_server(tf, job)
    except tf.errors.OpError as error:
        cause = error.__context__ if isinstance(error.__context__, tf.errors.OpError) else error
        answer = cause.message  # a session's own message adds a stack for each node
    pickle.dump(answer, answers)
    answers.close()
    os._exit(0)


if __name__ == "__main__":
    main()

"""Writes an export's programs and weights as a TensorFlow SavedModel.

TensorFlow runs in a process of its own. In this one it would take the GPU's memory, print its
notices, read JAX's `XLA_FLAGS`, and change how other libraries open files.
"""

import contextlib
import keyword
import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.export import Exported
from jax.tree_util import keystr

from jaxhooks import extras
from jaxhooks.log import logger
from jaxhooks.serving import tensorflow_process
from jaxhooks.serving.agreement import require_agreement
from jaxhooks.serving.export_builder import ExportBuilder
from jaxhooks.serving.export_files import ASSETS, ONLY_SIGNATURE
from jaxhooks.serving.server_modules import calling_convention, module_for_servers
from jaxhooks.serving.tensorflow_process import Arrays, Job, Program, Tensor
from jaxhooks.serving.trial_batches import trial_batches
from jaxhooks.trees import PyTree, slash_name

DEFAULT_KEY = "serving_default"
_SIGNATURE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")
# TensorFlow passes a signature's inputs as Python's keyword arguments, to methods.
_NO_INPUT_NAMES = {"self", *keyword.kwlist}
_GIVEN_ASSETS = "given-assets"
_LAST_LINES = 12  # of what TensorFlow has printed, if its process fails


def check_arguments(signatures: Collection[str], platforms: Sequence[str]) -> None:
    """Refuses what no SavedModel can be made of, before anything is traced."""
    extras.require("tensorflow", "tensorflow", "format='savedmodel'")
    for name in signatures:
        if not _SIGNATURE_NAME.fullmatch(name):
            raise ValueError(
                f"fn has the key {name!r}, which TensorFlow refuses as a signature's name. Begin "
                "with a letter or a digit, and use only those, '_', '.' and '-'."
            )
    if "cpu" not in platforms:
        raise ValueError(
            f"platforms is {[*platforms]}, but a SavedModel is checked on the CPU before it is "
            f"kept. Write platforms={['cpu', *platforms]}. If a kernel does not lower for the CPU, "
            "use plain code in its place, or format='jax'."
        )


def write_saved_model(
    folder: epath.Path, builder: ExportBuilder, assets: Collection[str], *, as_text: bool
) -> None:
    """Writes the model around its assets, and raises unless it computes as JAX does."""
    exported = {name: _only_program(builder, name) for name in builder.programs}
    for name, weight in zip(builder.names, builder.weights, strict=True):
        _require_whole_bytes(f"The state's {name!r}" if name else "state", weight.dtype)
    keys = _signature_keys(list(exported))
    programs = {}
    if assets:  # TensorFlow copies them into place, and would empty one that is there already
        (folder / ASSETS).rename(folder / _GIVEN_ASSETS)
    with _tensorflow(folder) as run_job:  # it starts while JAX computes
        expected = {}
        for name, each in exported.items():
            (_, specs), _ = jax.tree.unflatten(each.in_tree, each.in_avals)
            example = builder.examples[name]
            batches = trial_batches(example, jax.tree.leaves(specs), builder.constraints)
            programs[name] = _program(each, builder.labels[name], keys[name], batches)
            expected[name] = [builder.run_in_jax(name, batch) for batch in batches]
        job = Job(
            programs=list(programs.values()),
            weight_names=[f"weights/{_identifier(name) or 'state'}" for name in builder.names],
            assets={name: f"{_GIVEN_ASSETS}/{name}" for name in assets},
        )
        answers = run_job(job, builder.weights)
    (folder / _GIVEN_ASSETS).rmtree(missing_ok=True)
    for (name, program), found in zip(programs.items(), answers, strict=True):
        require_agreement(
            builder.labels[name], exported[name], program["batches"], expected[name], found
        )
        logger.info(
            "The signature %s takes %s, and gives %s.",
            " or ".join(program["keys"]),
            ", ".join(map(_describe, program["inputs"])),
            ", ".join(map(_describe, program["outputs"])),
        )
        if as_text:
            (folder / "assets.extra").mkdir(exist_ok=True)
            (folder / f"assets.extra/{keys[name][0]}.mlir").write_text(exported[name].mlir_module())


def _only_program(builder: ExportBuilder, name: str) -> Exported:
    first, *others = builder.programs[name]
    if others:
        raise ValueError(
            f"{builder.labels[name]} needs another program for each platform, as one that calls a "
            "kernel does, but a SavedModel holds one for all. Write platforms='cpu', or use plain "
            "code in the kernel's place, or format='jax'."
        )
    return first


def _require_whole_bytes(name: str, dtype: np.dtype[Any]) -> None:
    """TensorFlow hands XLA such an array unpacked, and XLA then reads other values."""
    if dtype.kind != "b" and jax.dtypes.itemsize_bits(dtype) < 8:
        raise TypeError(
            f"{name} is {dtype}, but a SavedModel holds no numbers of fewer than 8 bits. Cast it "
            "to int8 or bfloat16, or write format='jax'."
        )


def _signature_keys(names: list[str]) -> dict[str, list[str]]:
    """What a server calls each function. The first is also its default, unless one is named so."""
    if names == [ONLY_SIGNATURE]:
        return {ONLY_SIGNATURE: [DEFAULT_KEY]}
    keys = {name: [name] for name in names}
    if DEFAULT_KEY not in names:
        keys[names[0]].append(DEFAULT_KEY)
    return keys


def _program(exported: Exported, label: str, keys: list[str], batches: list[Arrays]) -> Program:
    (_, inputs), _ = jax.tree.unflatten(exported.in_tree, exported.in_avals)
    outputs = jax.tree.unflatten(exported.out_tree, exported.out_avals)
    return Program(
        keys=keys,
        module=module_for_servers(exported),
        version=calling_convention(exported),
        platforms=[platform.upper() for platform in exported.platforms],
        arguments=list(exported.module_kept_var_idx),
        inputs=_tensors(inputs, "inputs", f"{label}'s batch"),
        outputs=_tensors(outputs, "outputs", f"{label}'s result"),
        batches=[[x.astype(_served(x.dtype), copy=False) for x in batch] for batch in batches],
    )


def _tensors(tree: PyTree, stem: str, owner: str) -> list[Tensor]:
    """The arrays of a plain batch or result, with names that TensorFlow takes as they are."""
    tensors = []
    paths: dict[str, str] = {}
    for path, aval in jax.tree.leaves_with_path(tree):
        name = _identifier(slash_name(path))
        if not name[:1].isalpha():
            name = f"{stem}_{name}" if name else stem
        if stem == "inputs" and name in _NO_INPUT_NAMES:
            name += "_"
        if name in paths:
            raise ValueError(
                f"{owner} has {paths[name]} and {keystr(path)}, which a SavedModel would both call "
                f"{name!r}: its names have only letters, digits and '_'. Rename one."
            )
        paths[name] = keystr(path)
        _require_whole_bytes(owner + keystr(path), aval.dtype)
        shape = [size if isinstance(size, int) else None for size in aval.shape]
        served = _served(aval.dtype).name
        tensors.append(Tensor(name=name, shape=shape, dtype=aval.dtype.name, served_dtype=served))
    return tensors


def _identifier(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]", "_", name)


def _served(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype in requests and responses. A server's JSON has no floats of fewer than 32 bits."""
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if is_narrow else dtype


def _describe(tensor: Tensor) -> str:
    sizes = ",".join("?" if size is None else str(size) for size in tensor["shape"])
    return f"{tensor['name']}={tensor['served_dtype']}[{sizes}]"


@contextlib.contextmanager
def _tensorflow(folder: epath.Path) -> Iterator[Callable[[Job, Arrays], list[list[Arrays]]]]:
    """Starts TensorFlow's process in `folder`, and gives a function that has it do one job."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "-1"}
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    environment.pop("XLA_FLAGS", None)  # TensorFlow's XLA aborts on one that it does not know
    command = [sys.executable, "-P", tensorflow_process.__file__]
    with tempfile.TemporaryFile("w+", errors="replace") as printed:
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=printed,
            cwd=folder,
            env=environment,
        )
        requests = process.stdin
        answers = process.stdout
        assert requests and answers

        def run_job(job: Job, weights: Arrays) -> list[list[Arrays]]:
            with contextlib.suppress(BrokenPipeError):  # the answer, or its lack, tells why
                for message in (job, *weights):
                    pickle.dump(message, requests, protocol=5)
                requests.flush()
            try:
                answer: list[list[Arrays]] | str = pickle.load(answers)
            except (EOFError, pickle.UnpicklingError):
                status = process.wait()
                printed.seek(0)
                raise RuntimeError(
                    f"TensorFlow's process ended with status {status}, so no SavedModel is kept. "
                    "Check that `python -c 'import tensorflow'` works and that there is memory "
                    "for three more copies of the weights, or write format='jax'. It printed:\n"
                    + "".join(printed.readlines()[-_LAST_LINES:])
                ) from None
            if isinstance(answer, str):
                cause = answer.strip().partition("\n")[0]  # stacks follow
                raise RuntimeError(
                    f"TensorFlow cannot write or run the SavedModel, so it is not kept: {cause}\n"
                    "If that names a custom call, it is one that only JAX has, as for a Cholesky "
                    "factor or a kernel: use plain code in its place, or format='jax'. If it "
                    "names a version or an operation, upgrade TensorFlow."
                )
            return answer

        try:
            yield run_job
        finally:
            process.kill()
            process.wait()
            answers.close()
            with contextlib.suppress(BrokenPipeError):
                requests.close()

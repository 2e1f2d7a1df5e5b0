"""The files of an export.

export.json           the format, the names of the weights, assets and signatures, and checksums
program.jax           the first signature: a serialised `jax.export` program of (weights, batch)
program-1.jax         the second, and so on. Each takes all the weights.
program.tpu.jax       where a signature has a program for each platform, those after the first
program.cpu-form.jax  in an int8 export, the signature as its `CpuForm` has it
weights.npz           entry "i" is weight i
assets/               copies of the user's files
program.mlir          if asked for, each program as text
"""

import functools
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from zipfile import BadZipFile

import jax
import numpy as np
from etils import epath
from jax.export import Exported

from jaxhooks.checkpointing.manifest import digest_file
from jaxhooks.serving.cpu_form import CpuForm
from jaxhooks.trees import PyTree, children, describe, slash_name
from jaxhooks.workdir import files
from jaxhooks.workdir.documents import DamagedDocument, Format

FORMAT = Format(1, ValueError)
MANIFEST = "export.json"
SAVED_MODEL = "saved_model.pb"  # in an export of the other format
ASSETS = "assets"
ONLY_SIGNATURE = "default"
_WEIGHTS = "weights.npz"
_CPU_FORM = "cpu-form"


class Contents(NamedTuple):
    programs: dict[str, list[Exported]]  # of each signature: one for all platforms, or one for each
    weights: list[np.ndarray]
    assets: list[str]
    x64: bool
    constraints: Sequence[str] = ()
    jax_version: str = jax.__version__
    unread: Mapping[str, Sequence[int]] = {}  # by signature, the batch's leaves that it ignores
    cpu_form: CpuForm | None = None


def write_contents(
    folder: epath.Path, contents: Contents, weight_names: Sequence[str], *, as_text: bool
) -> None:
    """Writes all but the assets, which must be in place."""
    checksums = {}
    further: dict[str, dict[str, str]] = {}
    for number, (name, (first, *others)) in enumerate(contents.programs.items()):
        checksums[name] = _write_program(folder, _stem(number), first, as_text)
        for program in others:
            (platform,) = program.platforms
            checksum = _write_program(folder, _stem(number, platform), program, as_text)
            further.setdefault(name, {})[platform] = checksum
    storable = [weight.view(_stored_dtype(weight.dtype)) for weight in contents.weights]
    entries: dict[str, Any] = {str(i): weight for i, weight in enumerate(storable)}
    np.savez(str(folder / _WEIGHTS), **entries)
    manifest = {
        "jax": contents.jax_version,
        "x64": contents.x64,
        "program_sha256": next(iter(checksums.values())),
        "signatures": list(checksums.items()),
        "further_programs": further,
        "constraints": list(contents.constraints),
        "unread": dict(contents.unread),
        "weights": list(weight_names),
        "weights_sha256": _digest_weights(storable),
        "assets": contents.assets,
        "assets_sha256": {name: digest_file(folder / ASSETS / name) for name in contents.assets},
    }
    if contents.cpu_form:
        manifest["cpu_form"] = _write_cpu_form(folder, contents.cpu_form, as_text)
    (folder / MANIFEST).write_bytes(FORMAT.encode(manifest, indent=1) + b"\n")


def read_contents(folder: epath.Path) -> Contents:
    if not files.exists(folder / MANIFEST):
        if files.exists(folder / SAVED_MODEL):
            raise ValueError(
                f"{folder} holds a TensorFlow SavedModel, which load_export does not run. Load it "
                "with tf.saved_model.load, or export the model again with format='jax'."
            )
        raise FileNotFoundError(
            f"There is no export in {folder}: it has no {MANIFEST}. "
            "Name the directory that jh.export was given."
        )
    name = f"The export in {folder}"
    read = functools.partial(_read_format_1, folder)
    try:
        return FORMAT.read(folder / MANIFEST, read, name)
    except (DamagedDocument, FileNotFoundError, EOFError, BadZipFile) as error:
        raise ValueError(f"{name} is damaged ({error}). Copy or export it again.") from error


def version_advice(writer: str) -> str:
    """Why this JAX may fail on a program that the JAX of version `writer` has exported."""
    return (
        f"JAX {writer} wrote the export, and this is JAX {jax.__version__}. JAX promises to load a "
        "program only in releases up to six months newer, or three weeks older. Install "
        f"jax=={writer}, or export the model again from its checkpoint."
    )


def _stem(number: int, platform: str = "") -> str:
    stem = f"program-{number}" if number else "program"
    return f"{stem}.{platform}" if platform else stem


def _write_program(folder: epath.Path, stem: str, program: Exported, as_text: bool) -> str:
    """Returns the file's checksum."""
    serialised = program.serialize()
    (folder / f"{stem}.jax").write_bytes(serialised)
    if as_text:
        (folder / f"{stem}.mlir").write_text(program.mlir_module())
    return hashlib.sha256(serialised).hexdigest()


def _read_program(path: epath.Path, checksum: str, writer: str) -> Exported:
    serialised = files.read(path)
    if hashlib.sha256(serialised).hexdigest() != checksum:
        raise ValueError(f"{path.name} does not match its checksum")
    try:
        program = jax.export.deserialize(bytearray(serialised))
        if writer != jax.__version__:
            program.mlir_module()  # or its StableHLO would be read only at the first call
    except Exception as error:
        raise RuntimeError(f"JAX cannot read {path}. {version_advice(writer)}") from error
    return program


def _write_cpu_form(folder: epath.Path, form: CpuForm, as_text: bool) -> dict[str, Any]:
    """Returns its entry in the manifest."""
    checksums = [
        _write_program(folder, _stem(number, _CPU_FORM), program, as_text)
        for number, program in enumerate(form.programs.values())
    ]
    return {
        "programs_sha256": checksums,
        "expanded": list(form.expanded.items()),
        "last_axes": list(form.last_axes.items()),
    }


def _read_cpu_form(
    folder: epath.Path, entry: dict[str, Any], names: Iterable[str], writer: str
) -> CpuForm:
    programs = {
        name: _read_program(folder / f"{_stem(number, _CPU_FORM)}.jax", checksum, writer)
        for number, (name, checksum) in enumerate(zip(names, entry["programs_sha256"], strict=True))
    }
    return CpuForm(programs, dict(entry["expanded"]), dict(entry["last_axes"]))


def _stored_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype in the file. NumPy's format lacks bfloat16 and its kin, so they go as bits."""
    return dtype if dtype.isbuiltin == 1 else np.dtype(f"u{dtype.itemsize}")


def _digest_weights(weights: Sequence[np.ndarray]) -> str:
    """A digest of the values and not of the file, which then need be read only once."""
    digest = hashlib.sha256()
    for weight in weights:
        digest.update(weight.ravel().data)
    return digest.hexdigest()


def _read_weights(path: epath.Path, specs: Sequence[Any], checksum: str | None) -> list[np.ndarray]:
    # The archive checks each entry against its CRC.
    with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
        stored = [archive[str(i)] for i in range(len(archive))]
    if len(stored) != len(specs):
        raise ValueError(f"{path.name} has {len(stored)} weights, and the program {len(specs)}")
    for weight, spec in zip(stored, specs, strict=True):
        if (weight.shape, weight.dtype) != (spec.shape, _stored_dtype(spec.dtype)):
            raise ValueError(
                f"{path.name} has a {describe(weight)} where the program takes a {describe(spec)}"
            )
    if checksum and _digest_weights(stored) != checksum:
        raise ValueError(f"{path.name} does not match its checksum, and may be another export's")
    return [weight.view(spec.dtype) for weight, spec in zip(stored, specs, strict=True)]


def _check_asset(path: epath.Path, checksum: str | None) -> None:
    if not files.exists(path):
        raise FileNotFoundError(f"the asset {path.name!r} is missing")
    if checksum and digest_file(path) != checksum:
        raise ValueError(f"the asset {path.name!r} does not match its checksum")


def _read_format_1(folder: epath.Path, manifest: dict[str, Any]) -> Contents:
    # An export may have no list of signatures, and then has one.
    checksums = manifest.get("signatures") or [(ONLY_SIGNATURE, manifest["program_sha256"])]
    programs = {}
    for number, (name, first) in enumerate(checksums):
        by_platform = {"": first} | manifest.get("further_programs", {}).get(name, {})
        programs[name] = [
            _read_program(folder / f"{_stem(number, platform)}.jax", checksum, manifest["jax"])
            for platform, checksum in by_platform.items()
        ]
    specs = next(iter(programs.values()))[0].in_avals[: len(manifest["weights"])]
    # An export may have no checksums of its weights and assets.
    weights = _read_weights(folder / _WEIGHTS, specs, manifest.get("weights_sha256"))
    for name in manifest["assets"]:
        _check_asset(folder / ASSETS / name, manifest.get("assets_sha256", {}).get(name))
    constraints = manifest.get("constraints", ())
    cpu_form = None
    if "cpu_form" in manifest:
        cpu_form = _read_cpu_form(folder, manifest["cpu_form"], programs, manifest["jax"])
    return Contents(
        programs,
        weights,
        assets=manifest["assets"],
        x64=manifest["x64"],
        constraints=constraints,
        jax_version=manifest["jax"],
        unread=manifest.get("unread", {}),
        cpu_form=cpu_form,
    )


def plain(tree: PyTree) -> Any:
    """Converts `tree` to lists, tuples and dicts with string keys.

    Other nodes become dicts of their fields.
    """
    if tree is None:
        return None
    if type(tree) in (list, tuple):
        return type(tree)(map(plain, tree))
    fields = fields_of(tree)
    return tree if fields is None else {name: plain(child) for name, child in fields.items()}


def fields_of(node: Any) -> dict[str, Any] | None:
    """A pytree node's children by name, or None for a leaf."""
    parts = children(node)
    return None if parts is None else {slash_name((key,)): child for key, child in parts}

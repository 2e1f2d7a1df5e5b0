"""What a checkpoint says of its job: its config and a few kilobytes, whatever its size.

The fields of these classes are stored. A description of another `FORMAT` is not compared, so raise
that whenever a field or a digest comes to mean something else.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import DictKey, keystr

from jaxhooks import exact_json
from jaxhooks.config import Config
from jaxhooks.data.epochs import Epochs
from jaxhooks.data.foreign import plain
from jaxhooks.data.layouts import Layout
from jaxhooks.exact_json import Json
from jaxhooks.jaxprs.fingerprints import Fingerprint, cast_number, is_number, text_digest
from jaxhooks.population.layout import MEMBER_ARRAYS
from jaxhooks.programs.circumstances import are_alike, circumstances_of, order_of_sets
from jaxhooks.programs.digests import LeafDigests, local_digest
from jaxhooks.programs.state import InitialState
from jaxhooks.programs.tracing import StepSignature, TracedStep
from jaxhooks.redaction import redacted
from jaxhooks.trees import KeyPath, TreeDef, describe, is_key, slash_name

FORMAT = 1
_MOST_SETTINGS = _MOST_NUMBERS = _MOST_BATCH_LEAVES = 64
_MOST_GROUPS = 16
_MOST_LETTERS = 200

Digests = dict[str, str]  # by the name of a leaf, or of a part that holds several


@dataclass(frozen=True)
class BatchForm:
    """Enough of a `Layout` to show it, and to trace the step for it again.

    Attributes:
        kind, shapes: digests of the leaves' names, dtypes and ranks, and of their sizes.
        leaves: the dtype and shape of each, unless they are many.
        structure: a list of one such batch of zeros, encoded. None if it has classes of its own.
        splits, capacity: each leaf's partition spec, and the batches in a block. Older ones lack
            both.
    """

    text: str
    kind: str
    shapes: str
    leaves: list[tuple[str, list[int]]] | None
    structure: Json
    splits: list[list[Any]] | None = None
    capacity: int = 1

    @classmethod
    def of(cls, layout: Layout) -> Self:
        specs, treedef = layout.specs, layout.treedef
        leaves = [(str(spec.dtype), list(spec.shape)) for spec in specs]
        kind = text_digest(*_names(treedef), *((dtype, len(shape)) for dtype, shape in leaves))
        is_small = len(leaves) <= _MOST_BATCH_LEAVES
        is_stored = is_small and _is_plain(treedef)
        structure = exact_json.encode([treedef.unflatten([0] * len(specs))]) if is_stored else None
        text = _shortened(layout.name) or "None"
        form = cls(text, kind, text_digest(*leaves), leaves if is_small else None, structure)
        splits = [list(spec.sharding.spec) for spec in specs] if is_stored else None
        return replace(form, splits=splits, capacity=layout.capacity)

    def layout_on(self, mesh: Mesh) -> Layout | None:
        """One from which the same program would be built, if enough is known. It may not fit."""
        if self.leaves is None or self.splits is None:
            return None
        specs = [
            jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, PartitionSpec(*split)))
            for (dtype, shape), split in zip(self.leaves, self.splits, strict=True)
        ]
        treedef = jax.tree.structure(exact_json.decode(self.structure)[0])
        is_local = not mesh.is_multi_process
        return Layout(self.text, treedef, tuple(specs), self.capacity, 0, 0, is_local)

    def equals(self, other: Self) -> bool:
        return (self.kind, self.shapes) == (other.kind, other.shapes)


@dataclass(frozen=True)
class StepDigest:
    """The step's program, for one form of batch.

    Attributes:
        state, metrics: digests of how it computes them.
        operations, numbers: as a `Fingerprint` has them. The numbers are None if they are many.
        mesh: its shape, if the digests hold only there.
        parts: a digest of its operations and constants, whatever their order.
        set_order, circumstances: what else decides how a function is traced. Older descriptions
            lack these and `parts`.
    """

    state: str
    metrics: str
    operations: list[str]
    numbers: list[str] | None
    mesh: str | None
    jax: str
    parts: str | None = None
    set_order: int | None = None
    circumstances: dict[str, str] | None = None

    @classmethod
    def of(cls, traced: TracedStep, other_constants: Collection[str] = ()) -> Self:
        """The digests differ wherever they depend on one of the `other_constants`."""
        signature = traced.signature
        state = [f"state/{slash_name(path)}" for path in signature.skeleton.traced_paths]
        names = [*state, *(f"batch/{name}" for name in _names(traced.layout.treedef))]
        for path in signature.constant_skeleton.traced_paths:
            is_other = f"constants{keystr(path)}" in other_constants
            names.append(f"other {slash_name(path)}" if is_other else slash_name(path))
        names += _names(jax.tree.structure(traced.fed))
        names += [] if signature.seed is None else ["key"]
        found = Fingerprint(traced.jaxpr, [f"#{name}" for name in names], local_digest)
        outputs = [*zip([*state, *sorted(traced.metrics)], found.outputs, strict=True)]
        return cls(
            state=text_digest(*sorted(outputs[: len(state)])),
            metrics=text_digest(*sorted(outputs[len(state) :])),
            operations=sorted(found.operations),
            numbers=sorted(found.numbers) if len(found.numbers) <= _MOST_NUMBERS else None,
            mesh=_mesh_of(found, signature),
            jax=jax.__version__,
            parts=text_digest(*sorted(found.parts)),
            set_order=order_of_sets(),
            circumstances=circumstances_of(signature.mesh),
        )

    def is_comparable(self, other: Self) -> bool:
        return self.mesh == other.mesh or None in (self.mesh, other.mesh)

    def trains_unlike(self, other: Self) -> bool:
        """Whether the two compute the state differently, and not just as a set's order has it."""
        is_reordered = self.parts == other.parts and self.set_order != other.set_order
        return self.is_comparable(other) and self.state != other.state and not is_reordered

    def is_traced_like(self, other: Self) -> bool:
        """Whether one function, with the same settings, must have given both the same digests."""
        return self.jax == other.jax and are_alike(self.circumstances, other.circumstances)


@dataclass(frozen=True)
class StateDigests:
    """Those of a state's settings, which are its scalars, and of its other leaves in groups.

    Attributes:
        basis: numbers can always be compared, but other digests only if this is the same.
    """

    basis: str
    settings: Digests
    arrays: Digests

    @classmethod
    def of_leaves(cls, leaves: Sequence[Any], signature: StepSignature) -> Self:
        digests = LeafDigests(leaves, signature.specs).result()
        # With another version or platform, an initializer may round differently.
        return cls._grouped(f"arrays, {jax.__version__}, {signature.platform}", digests, signature)

    @classmethod
    def of_initial(cls, initial: InitialState, signature: StepSignature) -> Self | None:
        """Nothing is built: a builder is known by its program. None if it has only shapes."""
        if isinstance(initial.origin, list):
            if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in initial.origin):
                return None
            return cls.of_leaves(initial.origin, signature)
        found = Fingerprint(initial.origin, [], local_digest)
        digests = [
            (None if spec.shape else cast_number(digest, spec.dtype)) or digest
            for digest, spec in zip(found.outputs, signature.specs, strict=True)
        ]
        basis = f"builder, {jax.__version__}, {_mesh_of(found, signature)}"
        return cls._grouped(basis, digests, signature)

    @classmethod
    def _grouped(cls, basis: str, digests: Sequence[str], signature: StepSignature) -> Self:
        paths, settings = signature.skeleton.traced_paths, settings_of(signature)
        named = set(settings.values())
        others = [pair for i, pair in enumerate(zip(paths, digests, strict=True)) if i not in named]
        values = {name: digests[index] for name, index in settings.items()}
        return cls(basis, values, _in_groups("state", others, depth=2))

    @property
    def parts(self) -> Digests:
        return self.arrays | self.settings

    def differing(self, other: Self) -> set[str]:
        """The names of the parts that are known to differ."""
        theirs = other.parts
        return {
            name
            for name, mine in self.parts.items()
            if theirs.get(name, mine) != mine
            and (self.basis == other.basis or (is_number(mine) and is_number(theirs[name])))
        }


@dataclass(frozen=True)
class Description:
    """A job, as it was last started.

    Attributes:
        initial: the last state that it was given to start from.
        handed_back: the last that it was given and that was its checkpoint's own, as a result's is.
        is_redrawn: the initial arrays were not those of the start before.
        data: see `describe_data`.
        batch, step: the first batch of the last start, and the program for it.
        has_many_forms: batches have come in other forms too.
        config: the last that it was given, flattened.
        changed_at: the steps from which it last went on with changes. Their checkpoints stay.
        has_one_program: all of its own steps are known to be those of the program described here.
    """

    seed: int | None
    constants: Digests
    data: dict[str, Json]
    initial: StateDigests | None = None
    handed_back: StateDigests | None = None
    is_redrawn: bool = False
    batch: BatchForm | None = None
    step: StepDigest | None = None
    has_many_forms: bool = False
    config: Config | None = None
    changed_at: list[int] = field(default_factory=list)
    has_one_program: bool = False

    def to_json(self) -> Json:
        return {"format": FORMAT, **asdict(self)}

    @classmethod
    def from_json(cls, saved: Json) -> Self | None:
        if saved is None or saved["format"] != FORMAT:
            return None
        flat = cls(**{name: value for name, value in saved.items() if name != "format"})
        return replace(
            flat,
            initial=saved["initial"] and StateDigests(**saved["initial"]),
            handed_back=saved["handed_back"] and StateDigests(**saved["handed_back"]),
            batch=saved["batch"] and BatchForm(**saved["batch"]),
            step=saved["step"] and StepDigest(**saved["step"]),
            config=redacted(flat.config),  # an old checkpoint's may have secrets
        )


def settings_of(signature: StepSignature) -> dict[str, int]:
    """The indices of a state's scalars, by name. Of many, Optax's come first, and then floats."""
    names, specs = signature.leaf_names, signature.specs
    scalars = [i for i, spec in enumerate(specs) if not spec.shape and not is_key(spec)]
    scalars.sort(
        key=lambda i: (
            "hyperparams" not in names[i],
            not jnp.issubdtype(specs[i].dtype, jnp.inexact),
        )
    )
    return {names[index]: index for index in scalars[:_MOST_SETTINGS]}


def given_constants(signature: StepSignature) -> dict[KeyPath, jax.ShapeDtypeStruct]:
    """The user's, without the arrays of a population's layout."""
    pairs = zip(signature.constant_skeleton.traced_paths, signature.constant_specs, strict=True)
    return {path: spec for path, spec in pairs if path[0] != DictKey(MEMBER_ARRAYS)}


def describe_constants(digests: Sequence[str], signature: StepSignature) -> Digests:
    """By keyword."""
    given = given_constants(signature)
    shaped = [
        text_digest(digest, describe(spec)) if spec.shape else digest
        for digest, spec in zip(digests, given.values(), strict=True)
    ]
    return _in_groups("constants", [*zip(given, shaped, strict=True)], 1, most=_MOST_SETTINGS)


def describe_data(batches: Any, processes: int) -> dict[str, Json]:
    """What can be seen of `batches` without reading from a loader, which may well be random."""
    if isinstance(batches, Epochs):
        arrays = [*zip(_paths(batches.treedef), map(local_digest, batches.on_host), strict=True)]
        options = batches.options | {"rows": len(batches.on_host[0])}
        return {"epochs": options, "arrays": _in_groups("arrays", arrays, depth=1)}
    if type(batches) in (list, tuple, np.ndarray) and len(batches):
        entries = jax.tree.leaves_with_path(plain(batches[0]))
        leaves = [(slash_name(path), local_digest(leaf)) for path, leaf in entries]
        return {"first": text_digest(*sorted(leaves)), "processes": processes}
    return {}


def _in_groups(
    root: str, leaves: Sequence[tuple[KeyPath, str]], depth: int, most: int = _MOST_GROUPS
) -> Digests:
    """A digest for each part of a tree at `depth`, or higher up if there would be too many."""
    groups = defaultdict(list)
    for path, digest in leaves:
        groups[path[:depth]].append((slash_name(path[depth:]), digest))
    if len(groups) > most:
        return _in_groups(root, leaves, depth - 1, most)
    return {
        root + keystr(path): text_digest(*sorted(held)) if held[0][0] else held[0][1]
        for path, held in groups.items()
    }


def _mesh_of(found: Fingerprint, signature: StepSignature) -> str | None:
    return str(dict(signature.mesh.shape)) if found.depends_on_mesh else None


def _names(treedef: TreeDef) -> list[str]:
    return list(map(slash_name, _paths(treedef)))


def _paths(treedef: TreeDef) -> list[KeyPath]:
    """Without making such a tree, since a class of the user's may check its fields."""
    if (node := treedef.node_data()) is None:
        return [()]
    parts = treedef.children()
    keys = map(DictKey, node[1] if node[0] is dict else range(len(parts)))
    return [(key, *path) for key, part in zip(keys, parts, strict=True) for path in _paths(part)]


def _is_plain(treedef: TreeDef) -> bool:
    if (node := treedef.node_data()) is None:
        return True
    kind, keys = node
    if kind is dict and not all(type(key) in (str, int) for key in keys):
        return False
    return kind in (dict, list, tuple, type(None)) and all(map(_is_plain, treedef.children()))


def _shortened(text: str) -> str:
    return text if len(text) <= _MOST_LETTERS else f"{text[:_MOST_LETTERS]}..."

"""States that hold `jax.Ref`s.

jaxhooks shards, donates, saves and compares the refs' values, as it does any other array. The
user's functions and results get new refs in the same places.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import jax
from jax.extend.core import ClosedJaxpr

from jaxhooks.modes import in_evaluation_mode, refuse_training_mode
from jaxhooks.ties import KeyPath, tied, ties_in, with_own_nodes


@dataclass(frozen=True)
class RefPlaces:
    """Where a tree has refs.

    Attributes:
        firsts: for the path of each, the first path at which that same ref lies.
        ids: those of the refs that were found there.
    """

    firsts: dict[KeyPath, KeyPath] = field(default_factory=dict)
    ids: frozenset[int] = field(default=frozenset(), compare=False)

    @classmethod
    def of(cls, tree: Any) -> Self:
        if not _has_refs(tree):
            return cls()
        refs = {path: leaf for path, leaf in jax.tree.leaves_with_path(tree) if is_ref(leaf)}
        by_id: dict[int, KeyPath] = {}
        firsts = {path: by_id.setdefault(id(ref), path) for path, ref in refs.items()}
        # A tracer's id is free for other objects once its trace ends.
        real = (ref for ref in refs.values() if not isinstance(ref, jax.core.Tracer))
        return cls(firsts, frozenset(map(id, real)))

    def with_refs(self, tree: Any) -> Any:
        """`tree` with a new ref around the array at each of these places."""
        if not self.firsts:
            return tree
        made: dict[KeyPath, Any] = {}

        def wrap(path: KeyPath, leaf: Any) -> Any:
            if path not in self.firsts:
                return leaf
            first = self.firsts[path]
            if first not in made:
                made[first] = jax.new_ref(leaf)
            return made[first]

        return tied(jax.tree.map_with_path(wrap, tree), ties_in(tree))


@dataclass(frozen=True)
class Refs:
    """Where the arguments of a user's function have refs: in its state, and in its constants."""

    state: RefPlaces = field(default_factory=RefPlaces)
    constants: RefPlaces = field(default_factory=RefPlaces)

    @classmethod
    def of(cls, state: Any, constants: Mapping[str, Any] | None) -> Self:
        return cls(RefPlaces.of(state), RefPlaces.of(dict(constants or {})))

    def __bool__(self) -> bool:
        return bool(self.state.firsts or self.constants.firsts)

    def reading(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn(state, batch, **constants)` for values, as a model is scored or served.

        It gets its models in evaluation mode, and what it writes to the refs is dropped.
        """

        @functools.wraps(fn, updated=())
        def with_values(state: Any, batch: Any, /, **keywords: Any) -> Any:
            def call(held: tuple[Any, Any]) -> Any:
                state, keywords = held
                return fn(self.state.with_refs(state), batch, **self.constants.with_refs(keywords))

            view = in_evaluation_mode((state, keywords))
            refuse_training_mode(view, call)
            return call(view)

        return with_values

    def stepping(self, step_fn: Callable[..., Any]) -> Callable[..., Any]:
        """`step_fn` as a pure function from a state of values to the next."""

        @functools.wraps(step_fn, updated=())
        def with_values(state: Any, batch: Any, /, **keywords: Any) -> Any:
            keywords = self.constants.with_refs(keywords)
            if self.constants.firsts:
                self._refuse_writes_to_constants(step_fn, state, batch, keywords)
            returned = step_fn(self.state.with_refs(state), batch, **keywords)
            if isinstance(returned, tuple) and len(returned) == 2:
                return values_of(returned[0]), returned[1]
            return returned  # whose caller says what is wrong with it

        return with_values if self else step_fn

    def _refuse_writes_to_constants(
        self, step_fn: Callable[..., Any], state: Any, batch: Any, keywords: Mapping[str, Any]
    ) -> None:
        def take_step() -> None:
            step_fn(self.state.with_refs(with_own_nodes(state)), batch, **keywords)

        refuse_outside_writes(jax.make_jaxpr(take_step)())


def refuse_outside_writes(step: ClosedJaxpr) -> None:
    # JAX has no public name for these effects. A ref that the step makes itself has neither.
    if any(type(effect).__name__ in ("WriteEffect", "AccumEffect") for effect in step.effects):
        raise ValueError(
            "The step writes to a jax.Ref that it closes over or gets in constants. No checkpoint "
            "would hold that, and a replay would write it again. Put the ref in the state."
        )


def on_own_refs(jaxpr: ClosedJaxpr) -> Callable[[], list[Any]]:
    """The function of `jaxpr`, with a copy of each ref that it closes over.

    Such a ref would tie a program to the device that it lies on, as an array does not.
    """
    places = RefPlaces.of(list(jaxpr.consts))
    with jax.set_mesh(None):
        values = values_of(list(jaxpr.consts))
    return lambda: jax.core.eval_jaxpr(jaxpr.jaxpr, places.with_refs(values))


def is_ref(leaf: object) -> bool:
    return isinstance(leaf, jax.Ref)


def values_of(tree: Any) -> Any:
    """`tree` with a copy of each ref's present value in its place."""
    if not _has_refs(tree):
        return tree
    read: dict[int, jax.Array] = {}

    def value(leaf: Any) -> Any:
        if not is_ref(leaf):
            return leaf
        if id(leaf) not in read:
            read[id(leaf)] = leaf[...]
        return read[id(leaf)]

    return tied(jax.tree.map(value, tree), ties_in(tree))


def _has_refs(tree: Any) -> bool:
    return any(map(is_ref, jax.tree.leaves(tree)))

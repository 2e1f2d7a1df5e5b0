"""Keeps what `evaluate` and `predict` build for a jitted function, for their later calls.

A plain function is traced at each call, since a variable that it closes over may have changed. A
jitted one is trusted as far as `jax.jit` trusts it, and `jax.jit` is asked: what was built stands
for as long as the function gives the very same jaxpr. So a change of JAX's settings is seen, and
so is `clear_cache`.
"""

import contextlib
import copy
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import jax
from jax.extend.backend import register_backend_cache

from jaxhooks.data.splitting import Splitting
from jaxhooks.programs.state import Constants
from jaxhooks.refs import Refs

T = TypeVar("T")

_JITTED = type(jax.jit(lambda: None))
_MOST_FORMS = 16  # for one function


class _Watched:
    """Calls a jitted function while tracing, and notes the first trace. It holds it weakly."""

    def __init__(self, fn: Any) -> None:
        self._fn = weakref.proxy(fn)
        self._ask: Callable[[], Any] | None = None  # for the jaxpr of the first call
        self._jaxpr: Any = None

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        result = self._fn(*arguments, **keywords)
        if self._ask is None:
            self._ask = _question(self._fn, arguments, keywords)
            self._jaxpr = self._ask()
        elif not self.is_current():  # its traces were made under different settings
            self._jaxpr = None
        return result

    def is_current(self) -> bool:
        return self._ask is not None and self._jaxpr is not None and self._ask() is self._jaxpr


def _question(fn: Any, arguments: Any, keywords: Any) -> Callable[[], Any]:
    """A function that gives the jaxpr of such a call as `jax.jit` has it then, or None."""
    mesh = jax.sharding.get_abstract_mesh()
    leaves, structure = jax.tree.flatten((arguments, keywords))
    types = [jax.typeof(x) if isinstance(x, jax.Array | jax.Ref) else x for x in leaves]

    def ask() -> Any:
        with contextlib.suppress(Exception), jax.sharding.use_abstract_mesh(mesh):
            positional, named = jax.tree.unflatten(structure, types)
            return fn.trace(*positional, **named).jaxpr

    return ask


class _Kept:
    """By function, and then by form with the most recently used last."""

    def __init__(self) -> None:
        self.functions = weakref.WeakKeyDictionary[Any, dict[Hashable, tuple[_Watched, Any]]]()
        register_backend_cache(self, "jaxhooks' evaluations and predictions")

    def cache_clear(self) -> None:
        """`jax.clear_caches` calls it."""
        self.functions.clear()


_KEPT = _Kept()


@contextlib.contextmanager
def built_for(
    fn: Callable[..., Any],
    build: Callable[[Callable[..., Any], Splitting], T],
    *,
    kind: Hashable,
    refs: Refs,
    constants: Constants,
    splitting: Splitting,
) -> Iterator[T]:
    """Lends what `build` makes of `refs.reading(fn)` and `splitting`, now or in an earlier call.

    Nobody else has it during the block, and it is dropped if that fails. It must hold no values.

    Args:
        kind: all else that it depends on.
        constants: all that `fn` gets beside the batch.
    """
    form = _form(kind, refs, constants, splitting) if type(fn) is _JITTED else None
    if form is None:
        yield build(refs.reading(fn), splitting)
        return
    kept = _KEPT.functions.setdefault(fn, {})
    entry = kept.pop(form, None)
    if entry is None or not entry[0].is_current():
        watched = _Watched(fn)
        entry = watched, build(refs.reading(watched), _own_copy(splitting))
    yield entry[1]
    kept[form] = entry
    for oldest in list(kept)[:-_MOST_FORMS]:
        kept.pop(oldest, None)


def _form(kind: Hashable, refs: Refs, constants: Constants, splitting: Splitting) -> Hashable:
    """All that a program depends on, beside its function and its batch. None if it is unknown."""
    if constants.overflows or getattr(jax.config, "jax_disable_jit", False):
        return None
    skeleton = constants.skeleton
    static = tuple((place, type(leaf), leaf) for place, leaf in skeleton.static.items())
    arguments: Any = skeleton.treedef, skeleton.ties, static, tuple(constants.specs)
    ref_places: Any = tuple(refs.state.firsts.items()), tuple(refs.constants.firsts.items())
    rules = splitting.batch_sharding
    split: Any = splitting.mesh, repr(rules), tuple(jax.tree.leaves(rules))  # repr has their order
    form: tuple[Hashable, ...] = kind, arguments, ref_places, split
    try:
        hash(form)
    except TypeError:
        return None
    return form


def _own_copy(splitting: Splitting) -> Splitting:
    """A copy that is safe from changes to the user's dict or list of rules."""
    rules = splitting.batch_sharding
    leaves = {id(leaf): leaf for leaf in jax.tree.leaves(rules)}  # devices cannot be copied
    return Splitting(splitting.mesh, copy.deepcopy(rules, leaves))

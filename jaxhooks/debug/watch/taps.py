"""`tap`: a name on an intermediate value, which costs nothing until it is watched."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import jax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxhooks.debug.workarounds import is_in_flax_trial_scan
from jaxhooks.jaxprs.interpreting import trace_variant
from jaxhooks.population.vectorised import DEVICE_AXIS, SLOT_AXIS
from jaxhooks.trees import KeyPath, is_traced, slash_name

Tree = TypeVar("Tree")

_recording = ContextVar("recording", default=False)


def tap(name: str, x: Tree) -> Tree:
    """Returns `x`, and makes it watchable as `name`. The compiled program does not change.

    The leaves of a pytree are named `name/path/to/leaf`.

    Examples:
        >>> def step(x, batch):
        ...     return jh.debug.tap("doubled", 2 * x) + 1, {"loss": 0.0}
        >>> hook = jh.debug.DumpHook("dumps", watch="doubled", every_steps=1)
        >>> result = jh.train(step, 1, None, steps=2, hooks=[hook])
        >>> int(jh.debug.DumpReader("dumps").read("doubled", 2))
        6
    """
    if not isinstance(name, str):
        raise TypeError(
            f"A tap's name must be a string, but is of type {type(name).__name__}. "
            "The name comes first: tap('hidden', x)."
        )
    if not name:
        raise ValueError("A tap's name is empty. Give it one, as in tap('hidden', x).")
    if _recording.get():
        for path, leaf in jax.tree.leaves_with_path(x):
            if is_traced(leaf):
                tap_p.bind(_for_each_member(leaf), name=leaf_name(name, path), mapped_axes=())
    return x


def _for_each_member(leaf: Any) -> Any:
    """In a population, `vmap` would give a value that all members share no axis for them."""
    for axis in (SLOT_AXIS, DEVICE_AXIS):
        with contextlib.suppress(NameError):
            leaf = jax.numpy.where(jax.lax.axis_index(axis) >= 0, leaf, leaf)
    return leaf


def leaf_name(tree_name: str, path: KeyPath) -> str:
    return f"{tree_name}/{slash_name(path)}" if path else tree_name


class TapRecorder:
    """Makes taps show in traces. Make it before the job compiles anything."""

    def __init__(self) -> None:
        self._variant = trace_variant()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """What is traced in here has a `tap_p` equation for each tapped leaf."""
        token = _recording.set(True)
        try:
            with self._variant("taps"):
                yield
        finally:
            _recording.reset(token)


@functools.cache
def _debug_effects() -> Any:
    # Differentiation prunes an equation without results unless it has an effect. That of
    # `jax.debug.callback` is allowed under every transformation.
    return jax.make_jaxpr(lambda: jax.debug.callback(print))().effects


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    return tap_p.bind(*primals, **params), []


def _batch(
    args: Sequence[Any], axes: Sequence[int], *, name: str, mapped_axes: tuple[int, ...]
) -> tuple[Any, Any]:
    (axis,) = axes
    inner = (other + (other >= axis) for other in mapped_axes)
    return tap_p.bind(*args, name=name, mapped_axes=(axis, *inner)), []


def _prune(*args: Any) -> tuple[list[bool], JaxprEqn | None]:
    eqn = next(arg for arg in args if isinstance(arg, JaxprEqn))  # its place varies with JAX
    return ([False], None) if is_in_flax_trial_scan() else ([True], eqn)


# `mapped_axes` are those that vmaps have added to the value, the outermost first.
tap_p = Primitive("tap")
tap_p.multiple_results = True
tap_p.def_impl(lambda x, **_: [])
tap_p.def_effectful_abstract_eval(lambda x, **_: ([], _debug_effects()))
mlir.register_lowering(tap_p, lambda ctx, x, **_: [])
ad.primitive_jvps[tap_p] = _jvp
ad.primitive_transposes[tap_p] = lambda cotangents, x, **_: [None]
batching.primitive_batchers[tap_p] = _batch
partial_eval.dce_rules[tap_p] = _prune

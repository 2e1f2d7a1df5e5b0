"""`TrainState`, and how any library's model is split into what is trained and what is not."""

import dataclasses
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import optax

from jaxhooks.extras import loaded
from jaxhooks.patterns import LeafChoice
from jaxhooks.programs.ages import Ages
from jaxhooks.refs import RefPlaces, values_of
from jaxhooks.steps.averaging import checked_decay, first_average
from jaxhooks.steps.nnx_filters import Frozen, names_matching, patterns_and_filters
from jaxhooks.ties import Ties, tied, ties_in, untied
from jaxhooks.trees import PyTree, is_traced, leaf_names, slash_name


@dataclass(frozen=True, repr=False)
class Roles:
    """The names of a model's leaves, by what a step does with them."""

    trained: frozenset[str]
    frozen: frozenset[str]  # parameters that stay as they are
    collections: frozenset[str]  # floats beside a "params" entry, which loss_fn should update
    ties: Ties = ()  # kept here too, since `jax.jit` and `jax.tree.map` undo them
    ages: Ages | None = None  # only while a fork's step is traced

    @classmethod
    def of(cls, params: PyTree, frozen: Frozen) -> Self:
        floats = {name for name, leaf in named_leaves(params).items() if _is_float(leaf)}
        chosen = _chosen(params, floats, frozen)
        parameters = floats & named_leaves(_parameters(params)).keys()
        parameters -= _equinox_settings(params)
        if not parameters:
            raise ValueError(
                f"There is nothing to train in this {type(params).__name__}: it holds no "
                "floating-point parameter. Pass a pytree of arrays, the result of a Linen "
                "module's init, or an NNX or Equinox model."
            )
        if parameters <= chosen:
            raise ValueError(f"frozen={frozen!r} matches every parameter. Leave some to train.")
        in_nnx = _names_within(params, loaded("flax.nnx", "Pytree", "Variable"))
        collections = floats - named_leaves(_parameters(params)).keys() - in_nnx - chosen
        trained, kept = frozenset(parameters - chosen), frozenset(parameters & chosen)
        return cls(trained, kept, frozenset(collections), ties_in(params))

    def trained_part(self, params: PyTree) -> Any:
        """What the optimizer sees: the parameters, with None for those that are frozen."""
        return jax.tree.map_with_path(
            lambda path, leaf: jnp.asarray(leaf) if slash_name(path) in self.trained else None,
            _parameters(params),
        )

    def is_parameter(self, name: str) -> bool:
        return name in self.trained or name in self.frozen

    def __repr__(self) -> str:
        return f"<{len(self.trained)} trained, {len(self.frozen)} frozen>"


def _chosen(params: PyTree, floats: set[str], frozen: Frozen) -> set[str]:
    """The leaves that `frozen` names. Any name of a tied one stands for its first."""
    firsts = {name: first for name, first in leaf_names(params).items() if first in floats}
    patterns, filters = patterns_and_filters(frozen)
    leaves = [("params", name) for name in firsts]
    names = {name for _, name in LeafChoice("frozen", patterns).among(leaves, "parameter")}
    for nnx_filter in filters:
        if not (matches := names_matching(nnx_filter, params) & firsts.keys()):
            raise ValueError(
                f"frozen={nnx_filter!r} matches no parameter. Try it with nnx.state(model, filter)."
            )
        names |= matches
    return {firsts[name] for name in names}


def named_leaves(tree: PyTree) -> dict[str, Any]:
    """The traced leaves of `tree` by name. A tied one has only its first."""
    entries = [(slash_name(p), leaf) for p, leaf in jax.tree.leaves_with_path(untied(tree))]
    named: dict[str, Any] = {}
    for name, leaf in entries:
        if name in named:
            raise ValueError(f"Two leaves are named {name!r}. Rename the key that holds a slash.")
        named[name] = leaf
    return {name: leaf for name, leaf in named.items() if is_traced(leaf)}


def with_leaves(tree: PyTree, leaves: Mapping[str, Any]) -> Any:
    """A new `tree`, with `leaves` in the places that they name."""
    new = jax.tree.map_with_path(lambda path, leaf: leaves.get(slash_name(path), leaf), tree)
    return tied(new, ties_in(tree))


def with_own_variables(tree: PyTree) -> Any:
    """`tree` as any transform of JAX gives it back: with an NNX variable for each place."""
    return jax.tree.map(lambda leaf: leaf, tree)


def _parameters(tree: PyTree) -> Any:
    """`tree` less what Flax does not count as a parameter. The leaves keep their names."""
    module, variable, param = (loaded("flax.nnx", name) for name in ("Pytree", "Variable", "Param"))

    def is_variables(node: Any) -> bool:
        return isinstance(node, Mapping) and "params" in node

    def keep(node: Any) -> Any:
        if isinstance(node, module):
            # Unlike the model, its State does not change structure with train() and eval().
            return sys.modules["flax.nnx"].state(node, *param)
        if isinstance(node, variable):
            return node if isinstance(node, param) else None
        return {"params": _parameters(node["params"])} if is_variables(node) else node

    copy = with_own_variables(tree)  # or NNX would choose which name of a tied one to keep
    return jax.tree.map(
        keep, copy, is_leaf=lambda node: is_variables(node) or isinstance(node, module + variable)
    )


def _equinox_settings(params: PyTree) -> set[str]:
    """Equinox keeps settings, such as a dropout rate, as leaves that are Python floats."""
    numbers = {name for name, leaf in named_leaves(params).items() if type(leaf) is float}
    return numbers & _names_within(params, loaded("equinox", "Module"))


def normalised_in_place(params: PyTree) -> set[str]:
    """NNX's wrappers write the normalised weights over the layer's own, for one call."""
    return _names_within(params, loaded("flax.nnx", "WeightNorm", "SpectralNorm"))


def _names_within(tree: PyTree, classes: tuple[type, ...]) -> set[str]:
    nodes = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, classes))
    return {
        slash_name(outer + inner)
        for outer, node in nodes
        if isinstance(node, classes)
        for inner, _ in jax.tree.leaves_with_path(node)
    }


def _is_float(leaf: Any) -> bool:
    return bool(jnp.issubdtype(getattr(leaf, "dtype", type(leaf)), jnp.inexact))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainState:
    """A pytree of `params`, in the form that `make_state` was given them, and `opt_state`.

    With `make_state(ema=...)` it also holds `ema`, the moving average of `params`.
    """

    params: PyTree
    opt_state: PyTree
    _roles: Roles = dataclasses.field(metadata={"static": True}, repr=False)
    ema = cast(PyTree, None)  # no field, or every checkpoint would have it

    @property
    def model(self) -> Any:
        """`params`, by the name that suits an NNX or Equinox model."""
        return self.params

    def replace(self, **fields: Any) -> Self:
        """A copy with other `params`, `opt_state` or `ema`, of the same structure."""
        return dataclasses.replace(self, **fields)

    def _with_ages(self, ages: Ages | None) -> Self:
        return self.replace(_roles=dataclasses.replace(self._roles, ages=ages))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class AveragedState(TrainState):
    ema: PyTree = dataclasses.field()
    _decay: float = dataclasses.field(metadata={"static": True}, repr=False)


def make_state(
    params: PyTree,
    optimizer: optax.GradientTransformation,
    *,
    frozen: Frozen = (),
    ema: float | None = None,
) -> TrainState:
    """The state for `make_step(loss_fn, optimizer)`. It may be made in a state builder.

    The optimizer sees `None` in the place of a frozen parameter. Batch statistics of a frozen layer
    still change in training mode.

    Unlike `optax.ema`, which averages updates, `state.ema` starts as the weights, and averages
    16-bit ones in float32. It stands still at a step that `NanTensorHook` skips, or Optax's
    `MultiSteps`, `apply_if_finite`, `apply_every` or `conditionally_mask`. For NNX it is a model of
    its own, with its own mode. Its leaves have names such as `ema/w`, so `jh.restore(workdir,
    {"ema": params})` reads it alone.

    To start warm with the new job's sharding, and need the old workdir only at step 0, have a
    hook's `begin` restore the weights with `like={"params": ctx.state.params}` if `ctx.step` is 0,
    and give `ctx.replace_state` the state that is made of them.

    Args:
        params: What `loss_fn` gets: a pytree of arrays, Linen variables, or an NNX or Equinox
            model. Floating-point leaves are trained. Of a dict with the key "params" only that
            entry is, and of an NNX model only its `nnx.Param`s.
        optimizer: Any Optax optimizer.
        frozen: Parameters that get no gradient, optimizer state or weight decay: one or more
            regular expressions, searched for in names such as `encoder/Dense_0/kernel`; a
            function from a name to a bool; or NNX filters, such as `nnx.Not(nnx.LoRAParam)`.
        ema: A decay, such as 0.999. `state.ema` is then a moving average of the weights, in the
            form of `state.params`. What is not trained is the same in both.

    Examples:
        >>> params = {"encoder": jnp.ones(3), "head": jnp.ones(2)}
        >>> state = jh.make_state(params, optax.sgd(0.1, momentum=0.9), frozen="encoder")
        >>> [momentum.shape for momentum in jax.tree.leaves(state.opt_state)]
        [(2,)]
    """
    check_optimizer(optimizer)
    values = values_of(params)
    roles = Roles.of(values, frozen)
    trained = roles.trained_part(values)
    opt_state = _shard_as(trained, optimizer.init(trained))
    if ema is None:
        return TrainState(params, opt_state, roles)
    average = tied(first_average(values, roles.trained), roles.ties)
    average = RefPlaces.of(params).with_refs(average)
    return AveragedState(params, opt_state, roles, ema=average, _decay=checked_decay(ema))


def check_optimizer(optimizer: Any) -> None:
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        given = getattr(optimizer, "__name__", type(optimizer).__name__)
        raise TypeError(
            f"optimizer must be an Optax optimizer, such as optax.adam(1e-3), but is {given}."
        )


def _shard_as(params: PyTree, opt_state: PyTree) -> Any:
    """Under jit, zeros made like a parameter do not inherit its sharding: tie them to it."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size <= 1 or not mesh.are_all_axes_auto:
        return opt_state
    by_path = dict(jax.tree.leaves_with_path(params))

    def tie(path: tuple[Any, ...], leaf: Any) -> Any:
        for start in range(len(path) + 1):
            param = by_path.get(path[start:])
            if isinstance(param, jax.core.Tracer) and param.shape == getattr(leaf, "shape", None):
                # The compiler spreads shardings along this select, and then removes it.
                return jnp.where(False, param.astype(leaf.dtype), leaf)
        return leaf

    return jax.tree.map_with_path(tie, opt_state)

"""NNX and Equinox models in evaluation mode, in which they are scored and served."""

import dataclasses
import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax
from jax.tree_util import GetAttrKey

from jaxhooks.checks import takes
from jaxhooks.extras import loaded
from jaxhooks.jaxprs.primitives import DRAWS
from jaxhooks.jaxprs.sites import operations_in
from jaxhooks.ties import KeyPath, tied, ties_in, with_own_nodes

_NNX_FLAGS = ("deterministic", "use_running_average")  # those that `Module.eval` sets
# Flax's functions that draw a mask, and the two that together take a batch's statistics.
_DROPPING = {"Dropout.__call__", "dot_product_attention_weights"}
_TAKING_STATISTICS = {"BatchNorm.__call__", "_compute_stats"}


def in_evaluation_mode(tree: Any) -> Any:
    """A view of `tree` in which no model drops out or takes statistics from its batch.

    The view has the same arrays, and `tree` stays as it is.
    """
    module, graphdef = loaded("flax.nnx", "Module"), loaded("flax.nnx", "GraphDef")
    equinox = loaded("equinox", "Module")
    if not _outermost(tree, module + graphdef + equinox):
        return tree

    def with_inference(node: Any) -> Any:
        return jax.tree.map_with_path(_inferring, node) if isinstance(node, equinox) else node

    def own(node: Any) -> Any:
        if isinstance(node, module):  # one that is no pytree, and so is the user's own object
            return sys.modules["flax.nnx"].clone(node)
        return _evaluating_graphdef(node) if isinstance(node, graphdef) else node

    view = jax.tree.map(with_inference, tree, is_leaf=lambda node: isinstance(node, equinox))
    view = jax.tree.map(own, view, is_leaf=lambda node: isinstance(node, graphdef))
    view = tied(view, ties_in(tree))
    for model in _outermost(view, module):
        _set_views(model)
        _call_eval(model)
    return view


def refuse_training_mode(tree: Any, call: Callable[[Any], Any]) -> None:
    """Raises if `call(tree)` merges NNX variables into a model that is in training mode.

    The mode is then in a `GraphDef` that the function closes over, where no view reaches.
    """
    module = loaded("flax.nnx", "Module")
    nodes = _outermost(tree, module + loaded("flax.nnx", "Variable"))
    has_bare_variables = not all(isinstance(node, module) for node in nodes)
    if not has_bare_variables or _outermost(tree, loaded("flax.nnx", "GraphDef")):
        return

    def on_a_copy() -> None:
        call(with_own_nodes(tree))

    for _, site in operations_in(jax.make_jaxpr(on_a_copy)()):
        functions = site.functions_of_layers()
        if site.eqn.primitive.name in DRAWS and functions & _DROPPING:
            fault = "drops out"
        elif functions >= _TAKING_STATISTICS:
            fault = "takes a batch norm's statistics from the batch"
        else:
            continue
        where = "".join(f" at {frame.file_name}:{frame.line_num}" for frame in site.frames()[:1])
        raise ValueError(
            f"The model {fault}{where}, though it is being scored or served: the function closes "
            "over the GraphDef of a model in training mode. Call model.eval() after nnx.merge. To "
            "keep training mode, pass the GraphDef in constants, and call model.train()."
        )


def _outermost(tree: Any, classes: tuple[type, ...]) -> list[Any]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, classes)) if classes else []
    return [node for node in nodes if isinstance(node, classes)]


def _inferring(path: KeyPath, leaf: Any) -> Any:
    """What `eqx.nn.inference_mode` does, but that fails on a method that is named `inference`."""
    return True if path[-1:] == (GetAttrKey("inference"),) and leaf is False else leaf


def _set_views(model: Any) -> None:
    """As `nnx.view` does, for layers that keep their mode under a name of their own."""
    for _, layer in sys.modules["flax.nnx"].iter_modules(model):
        if hasattr(layer, "set_view"):
            layer.set_view(**{flag: True for flag in _NNX_FLAGS if takes(layer.set_view, flag)})


def _call_eval(model: Any) -> None:
    """The model's own `eval`, unless its class uses that name for something that takes inputs."""
    try:
        inspect.signature(model.eval).bind()
    except TypeError:
        sys.modules["flax.nnx"].Module.eval(model)
    else:
        model.eval()


def _evaluating_graphdef(graphdef: Any) -> Any:
    """The same half of `nnx.split`, from which `nnx.merge` makes a model in evaluation mode."""
    attributes = [
        (name, dataclasses.replace(held, value=True))
        if name in _NNX_FLAGS and hasattr(held, "value")
        else (name, held)
        for name, held in graphdef.attributes
    ]
    nodes = []
    for node in graphdef.nodes:
        if hasattr(node, "treedef"):  # from `graph=False`
            model = in_evaluation_mode(node.treedef.unflatten([0] * node.treedef.num_leaves))
            nodes.append(dataclasses.replace(node, treedef=jax.tree.structure(model)))
        else:
            nodes.append(node)
    return dataclasses.replace(graphdef, attributes=attributes, nodes=nodes)

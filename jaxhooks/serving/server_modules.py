"""Serialises an exported program so that a TensorFlow older than this JAX can run it."""

import bisect

import jax
from jax.export import Exported
from jax.extend.mlir import ir, serialize_portable_artifact
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters.mlir import make_ir_context

_SHARDING = "sdy.sharding"
_COMPOSITE = "stablehlo.composite"
_REWRITTEN = {"sdy.sharding_constraint", "sdy.reshard", _COMPOSITE}


def calling_convention(program: Exported) -> int:
    """The oldest version of `XlaCallModule` that can call the program.

    Version 9 adds only the tokens of ordered effects, and 10 only Shardy, which is left out.
    """
    version = int(program.calling_convention_version)
    return 8 if version in (9, 10) and not program.ordered_effects else version


def module_for_servers(program: Exported) -> bytes:
    """The program without Shardy's operations, in the oldest StableHLO that has all the others.

    JAX itself writes a version that is a month old, and most servers are older than that.
    """
    module = _simplified(program.mlir_module())
    current = stablehlo.get_current_version()
    major, minor, _ = map(int, current.split("."))
    releases = [f"{major}.{number}.0" for number in range(minor + 1)]
    versions = [stablehlo.get_minimum_version(), *releases]

    def holds_it(version: str) -> bool:
        try:
            serialize_portable_artifact(module, version)
        except jax.errors.JaxRuntimeError:
            return False
        return True

    oldest = [*versions, current][bisect.bisect_left(versions, True, key=holds_it)]
    return bytes(serialize_portable_artifact(module, oldest))


def _simplified(text: str) -> str:
    """Rewrites the operations through which TensorFlow cannot carry a free size.

    Shardings go, since on one device they do nothing. A composite, as of `top_k`, becomes a
    call of the function that defines it.
    """
    if "sdy." not in text and _COMPOSITE not in text:
        return text
    found = []

    def collect(operation: ir.Operation) -> ir.WalkResult:
        _drop_shardings(operation)
        if operation.name in _REWRITTEN:
            found.append(operation)
        return ir.WalkResult.ADVANCE

    with make_ir_context():
        module = ir.Module.parse(text)
        module.operation.walk(collect)
        for operation in found:
            replacements = list(operation.operands)
            if operation.name == _COMPOSITE:
                call = ir.Operation.create(
                    "func.call",
                    results=[result.type for result in operation.results],
                    operands=list(operation.operands),
                    attributes={"callee": operation.attributes["decomposition"]},
                    loc=operation.location,
                    ip=ir.InsertionPoint(operation),
                )
                replacements = list(call.results)
            for result, replacement in zip(operation.results, replacements, strict=True):
                result.replace_all_uses_with(replacement)
            operation.erase()
        return str(module.operation.get_asm(enable_debug_info=True))


def _drop_shardings(operation: ir.Operation) -> None:
    """Removes those that an operation has as attributes, and a function on its arguments."""
    attributes = operation.attributes
    if _SHARDING in attributes:
        del attributes[_SHARDING]
    for name in ("arg_attrs", "res_attrs"):
        if name not in attributes:
            continue
        kept = []
        for each in ir.ArrayAttr(attributes[name]):
            entries = ir.DictAttr(each)
            named = (entries[index] for index in range(len(entries)))
            kept.append(ir.DictAttr.get({x.name: x.attr for x in named if x.name != _SHARDING}))
        attributes[name] = ir.ArrayAttr.get(kept)

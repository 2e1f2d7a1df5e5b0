"""The platforms that an export is for, and what keeps a function from being lowered for one."""

import re
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.export import DisabledSafetyCheck, Exported
from jax.extend.backend import get_default_device
from jax.extend.core import JaxprEqn

from jaxhooks import checks
from jaxhooks.jaxprs.kernels import for_an_h100, with_kernels
from jaxhooks.jaxprs.sites import Site

_DEFAULT = ("cpu", "cuda", "tpu")
_BY_NAME = {"cpu": "cpu", "cuda": "cuda", "gpu": "cuda", "rocm": "rocm", "tpu": "tpu"}
_CUSTOM_CALL = re.compile(r'stablehlo\.custom_call @"?([^"(]+)')


class LoweringError(ValueError):
    """A function cannot be lowered for a platform. The message names the operation."""


def platform_names(platforms: str | Iterable[str] | None) -> tuple[str, ...]:
    """Translates the `platforms` of `export` into the names that `jax.export` knows."""
    if platforms is None:
        return _DEFAULT
    given = ",".join(checks.names("platforms", platforms))
    if not given:
        raise ValueError('platforms names none. Give some, such as "cuda", or leave it out.')
    names = [name.strip().lower() for name in given.split(",")]
    for name in names:
        checks.one_of("each of platforms", name, _BY_NAME)
    return tuple(sorted({_BY_NAME[name] for name in names}))


def local_platform() -> str:
    """The name that `jax.export` has for the default device's platform. JAX calls two "gpu"."""
    device = get_default_device()
    if device.platform != "gpu":
        return str(device.platform)
    return "rocm" if "rocm" in device.client.platform_version else "cuda"


def lowered_for(platform: str, fn: Callable[..., Any], arguments: Sequence[Any]) -> Exported:
    """The program for one platform, with whatever kernels it calls. Raises LoweringError."""
    if platform == "cuda" and local_platform() != "cuda":
        fn = with_kernels(for_an_h100, fn)
    try:
        program = _with_any_custom_calls(platform, jax.jit(fn), arguments)
    except Exception as error:
        why = str(error).strip().partition("\n")[0].rstrip(".")
        raise LoweringError(f"{_failing_operation(error)} ({why})") from error
    _require_known_sizes(program)
    return program


def unstable_calls(program: Exported) -> list[str]:
    """The program's custom calls that another version of JAX may lack, or read differently."""
    targets = (check.is_custom_call() for check in program.disabled_safety_checks)
    return [target for target in targets if target]


def _with_any_custom_calls(platform: str, jitted: Any, arguments: Sequence[Any]) -> Exported:
    try:
        return jax.export.export(jitted, platforms=[platform])(*arguments)
    except ValueError as error:
        # Only this refusal tells which calls have no guarantee of compatibility.
        targets = sorted(set(_CUSTOM_CALL.findall(str(error))))
        if not targets:
            raise
    allowed = [DisabledSafetyCheck.custom_call(target) for target in targets]
    return jax.export.export(jitted, platforms=[platform], disabled_checks=allowed)(*arguments)


def _require_known_sizes(program: Exported) -> None:
    """Refuses cuDNN's attention of a free size, which JAX lowers to a call that never compiles."""
    targets = unstable_calls(program)
    if not targets:
        return
    for line in program.mlir_module().splitlines():
        call = _CUSTOM_CALL.search(line)
        has_free_result = "?" in line.rpartition("->")[2]
        is_told_sizes = "indices_of_shape_operands" in line
        if call and call[1] in targets and has_free_result and not is_told_sizes:
            raise LoweringError(f"the call of {call[1]} (it cannot take a free size)")


def _failing_operation(error: Exception) -> str:
    """Names the operation that failed to lower. JAX's message may not, but its frames hold it."""
    site = None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        for value in frame.f_locals.values():
            if isinstance(value, JaxprEqn):
                site = Site(value, site)
    if site is None:
        return "the program"
    lines = [f" at {frame.file_name}:{frame.line_num}" for frame in site.frames()[:1]]
    return "".join([site.eqn.primitive.name, *lines])

"""The names under which compiled programs are kept between processes."""

import functools
import hashlib
import io
import os
import platform
import re
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import jax
import jaxlib.version
from etils import epath
from jax.extend import source_info_util

from jaxhooks.background import in_background

# The compiler reads these from the environment.
_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "NVIDIA_TF32_OVERRIDE")
_LOGGING = re.compile("_log_|_logging_|_explain_")  # in the names of JAX's settings


def apart_from_caller() -> AbstractContextManager[object]:
    """For lowering. JAX would name the caller's lines in the program, and so in its key."""
    return source_info_util.user_context(_traceback_without_caller())


@functools.cache
def _traceback_without_caller() -> Any:
    return in_background(source_info_util.current, "jaxhooks-compile").result().traceback


def key_of_program(lowered: jax.stages.Lowered, devices: Sequence[jax.Device], rest: object) -> str:
    """A digest of all that the compiled program depends on, its source lines included.

    `rest` is what its operations do not show, such as the compiler's options.
    """
    module: Any = lowered.compiler_ir("stablehlo")
    content = io.BytesIO()
    module.operation.write_bytecode(content)
    facts = _circumstances(devices), lowered.in_tree, lowered.out_tree, rest
    content.write(repr(facts).encode(errors="replace"))
    return hashlib.sha256(content.getbuffer()).hexdigest()


def key_of_job(workdir: epath.Path, devices: Sequence[jax.Device]) -> str:
    """It too differs on other devices, since to load their program could end the process."""
    return hashlib.sha256(os.fsencode(f"{_circumstances(devices)} {workdir}")).hexdigest()


def _circumstances(devices: Sequence[jax.Device]) -> list[object]:
    return [
        (sys.version, jax.__version__, jaxlib.version.__version__),
        devices[0].client.platform_version,
        [(device, device.device_kind) for device in devices],
        (jax.process_index(), jax.process_count()),
        _processor() if devices[0].platform == "cpu" else None,
        [os.environ.get(name) for name in _VARIABLES],
        sorted(pair for pair in jax.config.values.items() if not _LOGGING.search(pair[0])),
    ]


@functools.cache
def _processor() -> list[object]:
    """A CPU's program uses its instructions, and shares out the work by its number of cores."""
    if sys.platform != "linux":
        return [platform.processor(), platform.node(), os.cpu_count()]
    lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    features = [line for line in lines if line.startswith(("model name", "flags", "Features"))]
    return [platform.machine(), features, len(os.sched_getaffinity(0))]

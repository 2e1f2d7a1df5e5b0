"""Where an operation stands in the user's source, model and derivatives."""

import functools
import re
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jax.extend.core import JaxprEqn

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "equinox", "jaxtyping", "jaxhooks")
_LAYERS = ("/flax/nnx/nn/", "/equinox/nn/")
# What transformations and einsum put among the names of modules.
_NOT_A_MODULE = re.compile(r"|checkpoint|rematted_computation|.*->.*")


@dataclass(frozen=True, slots=True)
class Site:
    """An equation, within the equation (a jit, a loop) that holds it."""

    eqn: JaxprEqn
    outer: "Site | None"

    def frames(self) -> list[Any]:
        """The user's frames, innermost first. In a step that has none, a library's will do."""
        frames = list(self._all_frames())
        users = [frame for frame in frames if _owner(frame.file_name) is None]
        others = [f for f in frames if _owner(f.file_name) not in ("jax", "jaxlib", "python")]
        return users or others[:1]

    def is_users(self) -> bool:
        return any(_owner(frame.file_name) is None for frame in self._all_frames())

    def module(self) -> str | None:
        """A path of named scopes, such as Linen's, or else of the classes being called."""
        names = re.sub(r"\w+\(|\)", "", self._name_stack()).split("/")
        scopes = [name for name in names if not _NOT_A_MODULE.fullmatch(name)]
        classes = [
            frame.function_name.split(".")[-2]
            for frame in self._all_frames()
            if frame.function_name.endswith(".__call__") and _is_model_code(frame.file_name)
        ]
        return "/".join(scopes or reversed(classes)) or None

    def is_under(self, transformation: str) -> bool:
        return f"{transformation}(" in self._name_stack()

    def _outwards(self) -> Iterator[JaxprEqn]:
        site: Site | None = self
        while site:
            yield site.eqn
            site = site.outer

    def _all_frames(self) -> Iterator[Any]:
        # Each equation's traceback ends where the tracing of the function around it began.
        for eqn in self._outwards():
            if eqn.source_info.traceback:
                yield from eqn.source_info.traceback.frames

    def _name_stack(self) -> str:
        return "/".join(reversed([str(eqn.source_info.name_stack) for eqn in self._outwards()]))


def _is_model_code(file: str) -> bool:
    return _owner(file) is None or any(folder in Path(file).as_posix() for folder in _LAYERS)


@functools.cache
def _owner(file: str) -> str | None:
    """The library that a file belongs to, "python" for the standard one, None for the user."""
    path = Path(file)
    for name in _LIBRARIES:
        if any(
            path.is_relative_to(root) for root in getattr(sys.modules.get(name), "__path__", ())
        ):
            return name
    is_standard = path.is_relative_to(sysconfig.get_path("stdlib")) or file.startswith("<frozen ")
    return "python" if is_standard and "site-packages" not in path.parts else None

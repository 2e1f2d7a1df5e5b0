"""Where an operation stands in the user's source, model and derivatives."""

import abc
import functools
import glob
import itertools
import re
import sys
import sysconfig
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from traceback import walk_stack
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from jaxhooks.jaxprs.structure import Place, bodies_of, opened

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "equinox", "jaxtyping", "jaxhooks")
_INSTALLED = "an installed package"
_DEMO = Path(__file__).parents[1] / "cli" / "demo"  # whose model stands for a user's
_PLUMBING = ("jax", "jaxlib", "python")
_LAYERS = ("/flax/nnx/nn/", "/equinox/nn/")
# What transformations and einsum put among the names of modules.
_NOT_A_MODULE = re.compile(r"|checkpoint|rematted_computation|.*->.*")


class _Located(abc.ABC):
    """An operation that has a Python stack and JAX's names of scopes."""

    __slots__ = ()

    def frames(self) -> list[Any]:
        """The user's frames, innermost first. In a step that has none, a library's will do."""
        others = [f for f in self._all_frames() if _owner(f.file_name) not in _PLUMBING]
        return self.users_frames() or self.packages_frames() or others[:1]

    def users_frames(self) -> list[Any]:
        return [frame for frame in self._all_frames() if _owner(frame.file_name) is None]

    def packages_frames(self) -> list[Any]:
        """The frames in installed packages other than JAX's own kin, as a user's model may be."""
        return [frame for frame in self._all_frames() if _owner(frame.file_name) == _INSTALLED]

    def called_package(self) -> list[Any]:
        """The innermost of `packages_frames`, if the user's innermost has called it."""
        inner = itertools.takewhile(lambda f: _owner(f.file_name), self._all_frames())
        return [frame for frame in inner if _owner(frame.file_name) == _INSTALLED][:1]

    def is_users(self) -> bool:
        return bool(self.users_frames() or self.packages_frames())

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

    def is_in_optimizer(self) -> bool:
        return any(_owner(frame.file_name) == "optax" for frame in self._all_frames())

    def is_under(self, transformation: str) -> bool:
        return f"{transformation}(" in self._name_stack()

    @abc.abstractmethod
    def _all_frames(self) -> Iterator[Any]:
        """The innermost first."""

    @abc.abstractmethod
    def _name_stack(self) -> str: ...


@dataclass(frozen=True, slots=True)
class Site(_Located):
    """An equation, within the equation (a jit, a loop) that holds it."""

    eqn: JaxprEqn
    outer: "Site | None"

    def differentiating_frames(self) -> list[Any]:
        """The user's frames from the call of `jax.grad` or its kin outwards."""
        outside = itertools.dropwhile(lambda f: not _is_jax(f, "vjp"), self._all_frames())
        return [frame for frame in outside if _owner(frame.file_name) is None]

    def is_within(self, function: str) -> bool:
        """Whether a function of JAX's with that name has made the equation."""
        inner = itertools.takewhile(lambda f: _owner(f.file_name) == "jax", self._all_frames())
        return any(_is_jax(frame, function) for frame in inner)

    def is_in_custom_vjp(self) -> bool:
        return any(_is_jax(frame, "custom_vjp.__call__") for frame in self._all_frames())

    def is_in_dropout(self) -> bool:
        return any("dropout" in frame.function_name.lower() for frame in self._all_frames())

    def functions_of_layers(self) -> set[str]:
        """The names of NNX's and Equinox's layer functions that the equation was made within."""
        return {frame.function_name for frame in self._all_frames() if _is_layer(frame.file_name)}

    def expression(self) -> Hashable:
        """The same for all equations that one operator or one call of a JAX function makes."""
        for eqn in self.outwards():
            if eqn.source_info.traceback:
                for code, offset in zip(*eqn.source_info.traceback.raw_frames(), strict=True):
                    if _owner(code.co_filename) not in _PLUMBING:
                        return code, offset
        return None

    def traced_function(self) -> Hashable:
        """The function, such as a loop's body, whose tracing made the equation."""
        traceback = self.eqn.source_info.traceback
        codes: list[Any] = traceback.raw_frames()[0] if traceback else []
        return next(
            (c for c in reversed(codes) if _owner(c.co_filename) in (None, _INSTALLED)), None
        )

    def outwards(self) -> Iterator[JaxprEqn]:
        """The equation, and then each that holds it."""
        site: Site | None = self
        while site:
            yield site.eqn
            site = site.outer

    def _all_frames(self) -> Iterator[Any]:
        # Each equation's traceback ends where the tracing of the function around it began.
        for eqn in self.outwards():
            if eqn.source_info.traceback:
                yield from eqn.source_info.traceback.frames

    def _name_stack(self) -> str:
        return "/".join(reversed([str(eqn.source_info.name_stack) for eqn in self.outwards()]))


class Line(NamedTuple):
    """A line of Python's stack, with the fields that JAX's frames have."""

    file_name: str
    line_num: int
    function_name: str


@dataclass(frozen=True, slots=True)
class CompiledSite(_Located):
    """An operation of a compiled program, with what the compiler has kept of its equation."""

    stack: tuple[Line, ...]
    scopes: str

    def _all_frames(self) -> Iterator[Any]:
        return iter(self.stack)

    def _name_stack(self) -> str:
        return self.scopes


def operations_in(
    jaxpr: Any, bodies: Callable[[JaxprEqn], Sequence[Any]] = bodies_of
) -> Iterator[tuple[Place, Site]]:
    """The equations that have no `bodies`, at any depth, in the order of the program."""

    def walk(jaxpr: Any, place: Place, outer: Site | None) -> Iterator[tuple[Place, Site]]:
        for index, eqn in enumerate(opened(jaxpr).eqns):
            site = Site(eqn, outer)
            inner = bodies(eqn)
            if not inner:
                yield (*place, index), site
            for number, body in enumerate(inner):
                yield from walk(body, (*place, index, number), site)

    return walk(jaxpr, (), None)


def a_users_line(sites: Iterable[Site]) -> list[Any]:
    """A line for an operation that has none: the step's first, or the one that began the job."""
    for site in sites:
        frames = site.users_frames()
        if frames:
            return frames[-1:]
    callers = (Line(f.f_code.co_filename, line, f.f_code.co_name) for f, line in walk_stack(None))
    return [line for line in callers if _owner(line.file_name) is None][:1]


def _is_jax(frame: Any, function: str) -> bool:
    return frame.function_name == function and _owner(frame.file_name) == "jax"


@functools.cache
def _is_layer(file: str) -> bool:
    return any(folder in Path(file).as_posix() for folder in _LAYERS)


def _is_model_code(file: str) -> bool:
    return _is_layer(file) or is_users_file(file)


def is_users_file(file: str) -> bool:
    """Whether it is the user's own, or of an installed package that is not JAX's kin or ours."""
    return _owner(file) in (None, _INSTALLED)


@functools.cache
def _owner(file: str) -> str | None:
    """The library that a file belongs to, "python" for the standard one, None for the user."""
    path = Path(file)
    if path.is_relative_to(_DEMO):
        return None
    for name in _LIBRARIES:
        if any(
            path.is_relative_to(root) for root in getattr(sys.modules.get(name), "__path__", ())
        ):
            return name
    if not {"site-packages", "dist-packages"}.isdisjoint(path.parts) or _has_metadata(path):
        return _INSTALLED
    is_standard = path.is_relative_to(sysconfig.get_path("stdlib")) or file.startswith("<frozen ")
    return "python" if is_standard else None


def _has_metadata(path: Path) -> bool:
    """Whether the file is in a package that was installed with `pip --target`."""
    roots = [Path(root) for root in sys.path if root and path.is_relative_to(root)]
    return any(
        any(r.glob(f"{glob.escape(path.relative_to(r).parts[0])}-*.dist-info")) for r in roots
    )

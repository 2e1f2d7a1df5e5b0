"""Loads the job that a command names as MODULE:FUNCTION."""

import contextlib
import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from jaxhooks.errors import ReplayError

_CONTRACT = (
    "It must take no arguments and return the keyword arguments of jh.train, such as "
    "dict(step_fn=step, state=init, batches=data)."
)


def load_job(text: str) -> dict[str, Any]:
    """The keyword arguments of `train` that the function `package.module:name` returns.

    The module is looked for in the current folder first, and may be given as `path/to/file.py`.
    Errors in the user's own code keep their tracebacks.
    """
    from jaxhooks.training import train

    function = _find_function(text)
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        raise click.UsageError(f"{text} cannot be called: {error}. {_CONTRACT}") from None
    job = function()
    if not isinstance(job, Mapping):
        raise click.UsageError(f"{text} returned a {type(job).__name__}. {_CONTRACT}")
    try:
        inspect.signature(train).bind(**job)
    except TypeError as error:
        raise click.UsageError(f"{text} returned {list(job)}: {error}. {_CONTRACT}") from None
    return dict(job)


@contextlib.contextmanager
def plain_refusals(target: str) -> Iterator[None]:
    """Shows what jaxhooks refuses in a job with no traceback, unless the user's code is in it."""
    try:
        yield
    except (TypeError, ValueError, FileNotFoundError, ReplayError) as error:
        frames = traceback.walk_tb(error.__traceback__)
        packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames}
        if error.__cause__ or packages - {"jaxhooks", "contextlib"}:
            raise
        text = "\n".join([f"{target}: {error}", *getattr(error, "__notes__", ())])
        raise click.ClickException(text) from None


@contextlib.contextmanager
def forgetting_modules(target: str, *, unless_beside: str) -> Iterator[None]:
    """Forgets what is imported from that target's folder, as another's may have the same names."""
    folder, known = Path(_place_of(target)[0]), set(sys.modules)
    yield
    if folder != Path(_place_of(unless_beside)[0]):
        sys.path.remove(str(folder))
        for name in sys.modules.keys() - known:
            file, top = getattr(sys.modules[name], "__file__", None), name.partition(".")[0]
            places = getattr(sys.modules[name], "__path__", None) if name == top else None
            path = Path(file or next(iter(places or ()), ""))
            is_own = path == folder / f"{top}.py" or path.is_relative_to(folder / top)
            if is_own and top != "jaxhooks":
                del sys.modules[name]


def _place_of(text: str) -> tuple[str, str, str]:
    """The folder to look in, and the names of the module and the function."""
    module_name, _, name = text.rpartition(":")
    folder = os.getcwd()
    if module_name.endswith(".py"):
        path = Path(module_name).expanduser().absolute()
        folder, module_name = str(path.parent), path.stem
    if not module_name or module_name.startswith(".") or not name:
        raise click.UsageError(f"Name the job as MODULE:FUNCTION, such as train:job, not {text!r}.")
    return folder, module_name, name


def _find_function(text: str) -> Any:
    folder, module_name, name = _place_of(text)
    sys.path.insert(0, folder)
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise click.UsageError(
            f"There is no module {module_name!r} in {folder} or among the installed packages. "
            "Run the command in its folder, or give its path, such as src/train.py:job."
        ) from None
    function = getattr(module, name, None)
    if not callable(function):
        own = [
            key
            for key, value in vars(module).items()
            if inspect.isfunction(value) and value.__module__ == module.__name__
        ]
        raise click.UsageError(
            f"{module_name} has no function {name!r}. It has: {', '.join(own) or 'none'}."
        )
    return function

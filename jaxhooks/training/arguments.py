"""The keywords that `train` and `Loop` share."""

import time
from collections.abc import Callable, Iterable
from typing import Any

from jaxhooks.engine.hook import Hook
from jaxhooks.engine.settings import Settings, WorkdirLike
from jaxhooks.storage.workdir import resolve_workdir
from jaxhooks.training.defaults import checked_hooks, with_defaults


def settings_from(
    *,
    workdir: WorkdirLike | None,
    hooks: Iterable[Hook],
    default_hooks: bool,
    clock: Callable[[], float] | None,
    **others: Any,
) -> Settings:
    path, listed = resolve_workdir(workdir), checked_hooks(hooks)
    if default_hooks:
        listed = with_defaults(
            listed, has_workdir=path is not None, has_writers=bool(others["writers"])
        )
    return Settings(workdir=path, hooks=listed, clock=clock or time.monotonic, **others)

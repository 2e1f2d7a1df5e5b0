"""Libraries that jaxhooks works with, and does not need."""

import importlib.util
import sys
from typing import Any


def require(module: str, extra: str, asker: str) -> None:
    """Raises unless `module` can be imported. `asker` is what needs it."""
    if importlib.util.find_spec(module) is None:
        raise ImportError(
            f"{asker} needs the {extra} extra, since {module} is not installed. "
            f'In the jaxhooks folder, run: pip install ".[{extra}]"'
        )


def loaded(module: str, *names: str) -> tuple[type[Any], ...]:
    """Classes for `isinstance`. A library that nobody has imported has no instances."""
    found = sys.modules.get(module)
    return tuple(getattr(found, name) for name in names if hasattr(found, name))

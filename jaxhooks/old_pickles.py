"""Lets a pickled `TrainState` load, though it names modules that have since moved."""

import importlib
import sys
from types import ModuleType

_OLD_MODULES = ("jaxhooks.training.train_state", "jaxhooks.training.parameters")


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name not in ("TrainState", "Roles"):
            raise AttributeError(name)
        return getattr(importlib.import_module("jaxhooks.steps.train_state"), name)


def register_old_modules() -> None:
    for name in _OLD_MODULES:
        sys.modules[name] = _MovedModule(name)

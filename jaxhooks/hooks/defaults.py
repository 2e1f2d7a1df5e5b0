"""The hooks that a job gets without asking."""

from collections.abc import Iterable

from jaxhooks.hooks.checkpoint_saver import CheckpointSaverHook
from jaxhooks.hooks.goodput import GoodputHook
from jaxhooks.hooks.nan_tensor import NanTensorHook
from jaxhooks.hooks.profiler import ProfilerHook
from jaxhooks.hooks.progress_bar import ProgressBarHook
from jaxhooks.hooks.provenance import ProvenanceHook
from jaxhooks.hooks.reporting import SummarySaverHook
from jaxhooks.hooks.step_counter import StepCounterHook
from jaxhooks.hooks.watchdog import WatchdogHook
from jaxhooks.protocol.hook import Hook


def checked_hooks(hooks: Iterable[Hook]) -> list[Hook]:
    if not isinstance(hooks, Iterable):
        raise TypeError(f"hooks must be a list, but is {hooks!r}. Write hooks=[...].")
    listed = list(hooks)
    for index, hook in enumerate(listed):
        if isinstance(hook, type) or not isinstance(hook, Hook):
            fix = "Call the class" if isinstance(hook, type) else "Wrap a function in CallbackHook"
            raise TypeError(f"hooks[{index}] is {hook!r}, but must be a Hook. {fix} to get one.")
        if any(hook is earlier for earlier in listed[:index]):
            raise ValueError(
                f"hooks[{index}] is the same {type(hook).__name__} object as an earlier one, so it "
                "would see each step twice. List it once."
            )
    return listed


def with_defaults(hooks: list[Hook], *, has_workdir: bool) -> list[Hook]:
    """Returns `hooks`, then each default for which they have no hook of its class or a subclass."""
    saver = SummarySaverHook(every_steps=100, at_end=True)
    saver.needs_workdir = False  # the result's history will do
    defaults = [NanTensorHook(), ProgressBarHook(), StepCounterHook(every_steps=100), saver]
    if has_workdir:
        defaults += [
            CheckpointSaverHook(),
            ProfilerHook.on_request(),
            GoodputHook(every_secs=60, at_end=True),
            ProvenanceHook(),
        ]
    defaults.append(WatchdogHook())  # last, so that it also watches the others close
    return _with(hooks, defaults)


def with_guard(hooks: list[Hook]) -> list[Hook]:
    """Adds a `NanTensorHook` in the place of `jax.debug_nans`, which the engine turns off."""
    return _with(hooks, [NanTensorHook()])


def _with(hooks: list[Hook], defaults: list[Hook]) -> list[Hook]:
    return hooks + [d for d in defaults if not any(isinstance(hook, type(d)) for hook in hooks)]

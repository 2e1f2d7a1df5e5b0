"""A replay under the debugger, which holds it before a step as it would a live job."""

import secrets
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

from jaxhooks.debug.past.replaying import Following
from jaxhooks.debug.past.rerunning import ReplayedJob
from jaxhooks.debug.remote.front import Front
from jaxhooks.debug.remote.grpc_hook import GrpcDebugHook
from jaxhooks.hooks.progress_bar import ProgressBarHook
from jaxhooks.protocol.hook import Context, Hook
from jaxhooks.protocol.views import Run

_NAP_SECS = 0.05


class _ProgressUpTo(ProgressBarHook):
    """Only up to the step, so that it stays clear of the prompt."""

    def __init__(self, at: int) -> None:
        super().__init__()
        self._at = at

    def after_run(self, ctx: Context, run: Run) -> None:
        if ctx.step < self._at:
            super().after_run(ctx, run)
        if ctx.step == self._at - 1:
            self.close()


class _Doubter(Hook):
    """The job's next record often lies after the step, so a difference may show only then."""

    def __init__(self, following: Following, at: int, front: Front) -> None:
        self._following = following
        self._at = at
        self._front = front
        self._has_told = False

    def after_run(self, ctx: Context, run: Run) -> None:
        if self._following.differs and not self._has_told:
            self._has_told = True
            if ctx.step >= self._at:  # else the debugger tells of it when it opens
                self._front.doubt = self._following.doubt()


class _Replayer(threading.Thread):
    def __init__(self, following: Following, hooks: list[Hook]) -> None:
        super().__init__(name="jaxhooks-replay", daemon=True)
        self.error: Exception | None = None
        self.replayed: ReplayedJob | None = None
        self._following, self._hooks = following, hooks

    def run(self) -> None:
        try:
            with self._following.started(self._hooks) as self.replayed:
                self._following.try_to_reach(self._following.last_step or sys.maxsize - 1)
        except Exception as error:
            self.error = error


def open_debugger(job: Mapping[str, Any], at: int, make_front: Callable[..., Front]) -> None:
    """Returns when the user quits."""
    if job.get("members") is not None:
        raise ValueError("The debugger shows one model. Use jh.debug.replay(..., member=i).")
    following, token = Following(job, at, None), secrets.token_hex()
    front = make_front(token=token, hold_before=at)
    with front.server as server:
        hook = GrpcDebugHook(server.address, token=token, name="the replay")
        replayer = _Replayer(following, [_ProgressUpTo(at), _Doubter(following, at, front), hook])
        replayer.start()
        try:
            while replayer.is_alive() and not front.has_held.wait(_NAP_SECS):
                pass
            if front.has_held.is_set():
                front.doubt = following.doubt()
                if not front.doubt:
                    front.say("So far it has matched what the job recorded.")
                front.run()
        finally:
            front.close()
            while replayer.is_alive():
                if replayer.replayed:
                    replayer.replayed.stop()
                replayer.join(_NAP_SECS)
    if replayer.error or not front.has_held.is_set():
        raise replayer.error or following.lack_of_batches()

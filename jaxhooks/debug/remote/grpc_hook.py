"""The hook that lets debuggers watch a job and hold it."""

import os
import socket
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from jaxhooks import checks
from jaxhooks.cluster.peers import Peers
from jaxhooks.debug.remote.debugger import Debugger, Link, parse_addresses
from jaxhooks.debug.remote.wire import token_bytes
from jaxhooks.debug.watch.choice import Form, Selection, Watchable, WatchFn
from jaxhooks.debug.watch.instrument import REDUCTIONS, Instrument
from jaxhooks.debug.watch.slices import parse_index
from jaxhooks.log import logger
from jaxhooks.programs.tracing import StepCall
from jaxhooks.protocol.hook import Context, Hook
from jaxhooks.protocol.views import Program, Run
from jaxhooks.workdir.holds import held

_FIRST_TRY_SECS = 5  # only an address that neither answers nor refuses takes this long
_LISTEN_SECS = 0.1


class GrpcDebugHook(Hook):
    """Connects the job to `DebugServer`s, which can watch its values and hold it before a step.

    While nothing is watched and no breakpoint is set, the job runs as it would without the hook.

    Each server has its own watches and breakpoints, which survive a rollback. No value is dropped,
    so a slow server slows the job, and one that stops answering is given up after about 30 s. A
    value that is too large is sent as its summary, and one that cannot be computed leaves the job
    unwatched. A held job still responds to Ctrl-C and SIGTERM.

    Args:
        addresses: `host:port` or `grpc://host:port`, or a list of them. A server may start later.
        watch: what to stream to each server without being asked; by default nothing. It is as for
            `DumpHook`, and so are `watch_fn`, `summary` and `operations`.
        every_steps: how often to stream that.
        send_source: send the tracebacks of taps and operations, and the text of the files in them.
        token: the servers' token, if they have one. A server that lacks it is sent nothing.
        name: what the servers call this job. By default its script, process id and host.
    """

    def __init__(
        self,
        addresses: str | Sequence[str],
        *,
        watch: str | None = None,
        watch_fn: WatchFn | None = None,
        summary: bool = False,
        operations: bool = False,
        every_steps: int = 1,
        send_source: bool = True,
        token: str | None = None,
        name: str | None = None,
    ) -> None:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string, but is {name!r}.")
        self._addresses = parse_addresses(addresses)
        self._selection = Selection(watch, watch_fn, summary, operations)
        self._every_steps = checks.whole_number("every_steps", every_steps)
        self._send_source, self._token, self._name = send_source, token_bytes(token), name
        self._debuggers: list[Debugger] = []  # on the chief alone
        self._peers: Peers | None = None

    def begin(self, ctx: Context) -> None:
        self._instrument, self._peers = Instrument(), Peers()
        self._programs: list[StepCall] = []
        script = os.path.basename(sys.argv[0]) or "python"
        name = self._name or f"{script}, pid {os.getpid()} on {socket.gethostname()}"
        for address in self._addresses if ctx.is_chief else ():
            link = Link(address, self._token, name, ctx.step)
            self._debuggers.append(
                Debugger(link, self._selection, self._every_steps, lambda: ctx.stop_requested)
            )
        # So that a server that is there already misses no step.
        for debugger in self._debuggers:
            debugger.link.tried.wait(_FIRST_TRY_SECS)
            if debugger.link.connection is None:
                logger.info("No debugger at %s yet. It can join later.", debugger.link.address)
        self._catch_up(ctx)

    def on_compile(self, ctx: Context, program: Program) -> None:
        if self._selection and not self._programs:
            reaches = self._selection.reaches_operations
            self._selection.check(self._instrument.watchables(program.call, operations=reaches))
        self._programs.append(program.call)
        self._listen()

    def after_run(self, ctx: Context, run: Run) -> None:
        self._catch_up(ctx)

    def before_step(self, ctx: Context, call: StepCall) -> None:
        try:
            self._stream(call)
            holders = " and ".join(each.link.address for each in self._debuggers if each.holding)
            with held(ctx.workdir if holders else None, call.step, f"the debugger at {holders}"):
                self._hold(ctx, call)
        except BaseException:
            self.close()  # or the other processes would wait for this one's next message
            raise
        self._ask_for_pause(ctx, call.step + 1)

    def after_rewind(self, ctx: Context) -> None:
        self._catch_up(ctx)  # the pauses that it had asked for may be gone

    def close(self) -> None:
        while self._debuggers:
            self._debuggers.pop().link.close()
        if self._peers:
            self._peers.close()

    def _catch_up(self, ctx: Context) -> None:
        for debugger in self._debuggers:
            debugger.link.steps_done = ctx.step
        self._listen()
        self._ask_for_pause(ctx, ctx.step + 1)

    def _stream(self, call: StepCall) -> None:
        self._listen()
        debuggers, watchables = self._debuggers, self._watchables(call)
        wanted = self._exchange([each.wanted(call.step, watchables) for each in debuggers])[0]
        results = [self._read(call, forms) for forms in wanted]
        for debugger, result in zip(debuggers, results, strict=False):
            debugger.deliver(call.step, *result)

    def _hold(self, ctx: Context, call: StepCall) -> None:
        """Serves reads until no debugger holds the job, or any process is told to stop."""
        debuggers, watchables = self._debuggers, self._watchables(call)
        while True:
            holders = [each for each in debuggers if each.holding]
            requests = [each.requested(watchables) for each in holders]
            mine = {"held": bool(holders), "requests": requests, "stop": ctx.stop_requested}
            everyone = self._exchange(mine)
            if not everyone[0]["held"] or any(process["stop"] for process in everyone):
                return
            results = [self._read(call, *request) for request in everyone[0]["requests"]]
            for debugger, result in zip(holders, results, strict=False):
                debugger.answer(call.step, *result)
                debugger.listen(_LISTEN_SECS)

    def _read(
        self, call: StepCall, forms: Mapping[str, Form], index: str = ""
    ) -> tuple[dict[str, Any], str]:
        """The values, or else why not: a look that runs out of memory must not end the job."""
        try:
            if index:
                return self._instrument.read_parts(call, forms, parse_index(index)), ""
            return self._instrument.read(call, {x: REDUCTIONS[forms[x]] for x in forms}), ""
        except Exception as error:
            return {}, f"{type(error).__name__}: {error}"

    def _watchables(self, call: StepCall) -> list[Watchable]:
        return self._instrument.watchables(call, operations=bool(self._debuggers))

    def _exchange(self, message: Any) -> list[Any]:
        assert self._peers
        return self._peers.exchange(message)

    def _listen(self) -> None:
        for debugger in self._debuggers:
            debugger.listen()
            for call in self._programs[debugger.programs_listed :] if debugger.connected else ():
                debugger.list_program(self._watchables(call), self._send_source)

    def _ask_for_pause(self, ctx: Context, first: int) -> None:
        if steps := [step for each in self._debuggers if (step := each.next_step(first))]:
            ctx.pause_before(min(steps))

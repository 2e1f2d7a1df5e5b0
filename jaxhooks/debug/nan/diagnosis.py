"""Investigates a NaN that ends a job: replays to it, keeps that step, and follows it back."""

import contextlib
import itertools
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax

from jaxhooks.checkpointing.failed_steps import keep_failed_step, keep_report
from jaxhooks.cluster.peers import Peers
from jaxhooks.debug.dataset_rows import in_dataset
from jaxhooks.debug.nan.blame import Blame
from jaxhooks.debug.nan.culprits import Clue, non_finite_culprits, zero_culprits
from jaxhooks.debug.nan.elements import NOT_FINITE, Kind, first_of_each_kind
from jaxhooks.debug.nan.origin import NoOrigin, Origin
from jaxhooks.debug.nan.tape import Given, Tape, Value
from jaxhooks.debug.nan.unrolling import lay_out
from jaxhooks.errors import ReplayError
from jaxhooks.notices import notice
from jaxhooks.programs.tracing import StepCall
from jaxhooks.protocol.hook import Context

# How far a zero is followed in search of the overflow behind it, as in log(1 / exp(1000)).
_MOST_ZEROS = 8
# The search takes this share of the step's working memory. The rest is for gaps between its arrays,
# which the step's single buffer does not have, and for the programs that read them.
_ROOM_SHARE = 0.75
_LEAST_ROOM = 32 * 2**20
_REPRODUCE = (
    "The batches or what hooks feed may have changed, a device may be faulty, or a GPU's kernels "
    "may vary: for those, pass compiler_options={'xla_gpu_deterministic_ops': True}."
)


class _StaysFinite(NoOrigin):
    pass


class Watched(NamedTuple):
    """What counts as spoiled: these metrics, and all leaves of the state but those."""

    metrics: Sequence[str]
    but_leaves: Collection[str] = ()


@dataclass(frozen=True)
class Findings:
    report: str
    origin: Origin | None = None
    is_rewound: bool = False  # whether the job's state is now the last good one


def investigate(
    ctx: Context,
    lead: str,
    watched: Watched,
    *,
    working_bytes: int,
    time_limit: float,
    limits_replay: bool,
    must_rewind: bool,
    keeps_step: bool,
) -> Findings:
    """In `on_halt`, finds out what it can. No failure here hides the NaN: the report tells of it.

    `working_bytes` is what the compiled step takes of each device, beside its arguments.
    `time_limit` is for the search, and for the replay too if it `limits_replay`. The workdir has
    room for one failed step, which is replaced if it `keeps_step`.
    """
    if time_limit == 0 and not must_rewind:
        return Findings(lead)
    is_member = ctx.halt.member is not None
    notice(
        "non-finite", f"{lead} Replaying to find where that began.", once=is_member, about="replay"
    )
    began = time.monotonic()
    try:
        call = ctx.rewind(time_limit if limits_replay else None)
    except ReplayError as error:
        return Findings(
            f"{lead}\n\nIts origin and the last good state are unknown, because {error}."
        )
    seconds = time_limit - (time.monotonic() - began) * limits_replay
    with contextlib.closing(Peers()) as peers:
        workdir = ctx.workdir if all(peers.exchange(ctx.owns_workdir)) and keeps_step else None
    kept = keep_failed_step(workdir, call, ctx.constants)  # a search may run out of memory
    origin, found = None, ""
    if time_limit != 0:
        origin, found = _search(ctx, call, watched, working_bytes, seconds)
    differs = ctx.halt.mismatch and f"The replay shows that {ctx.halt.mismatch}. {_REPRODUCE}"
    report = "\n\n".join(filter(None, [lead, found, differs, kept]))
    keep_report(workdir, report)
    return Findings(report, origin, is_rewound=True)


def _search(
    ctx: Context, call: StepCall, watched: Watched, working_bytes: int, seconds: float
) -> tuple[Origin | None, str]:
    was_stopping = ctx.stop_requested
    try:
        origin = find_origin(
            call,
            watched.metrics,
            working_bytes,
            seconds,
            lambda: ctx.stop_requested > was_stopping,
            watched.but_leaves,
        )
        if origin.rows and (origin.leaf or "").startswith("batch"):
            rows = in_dataset(ctx, call.step, origin.rows, ctx.halt.member)
            origin = replace(origin, dataset_rows=rows)
    except _StaysFinite as error:
        reason = f"step {call.step} stays finite this time" if ctx.halt.mismatch else str(error)
    except NoOrigin as error:
        reason = str(error)
    except Exception as error:
        reason = f"the search failed with {type(error).__name__}: {error}"
    else:
        return origin, str(origin)
    return (
        None,
        f"Step {call.step} was the first to go bad. The origin is unknown, because {reason}.",
    )


def find_origin(
    call: StepCall,
    metrics: Sequence[str],
    working_bytes: int,
    time_limit: float,
    is_interrupted: Callable[[], bool] = lambda: False,
    ignored: Collection[str] = (),
) -> Origin:
    """The origin of what spoils one of `metrics` in that step, or else a leaf of the state.

    Every process must call it, and gets the same answer. Raises `NoOrigin` if there is none.
    """
    with (
        contextlib.closing(Peers()) as peers,
        jax.set_mesh(call.mesh),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),
    ):
        room = max(int(_ROOM_SHARE * min(peers.exchange(working_bytes))), _LEAST_ROOM)
        tape = Tape(_deadline(peers, time_limit, is_interrupted), room)
        inputs, outputs = lay_out(call, tape)
        watched = (f"the metric {metric!r}" for metric in metrics)
        leaves = (x for x in inputs if x.name in outputs and x.name not in ignored)
        were_finite = (x.name for x in leaves if x.name and not _first_bad(x, tape))
        for name in itertools.chain(watched, were_finite):
            if clue := _first_bad(outputs[name], tape):
                return _follow(clue, tape, Blame(tape, list(outputs.values()), call.step, name))
    raise _StaysFinite(
        f"step {call.step} stays finite when it is run one operation at a time; the compiled step "
        "rounds differently, so look for a value at the edge of its range"
    )


def _first_bad(value: Value, tape: Tape) -> Clue | None:
    held = first_of_each_kind(tape.read([value])[0])
    return next((Clue(value, held[kind], kind) for kind in NOT_FINITE if kind in held), None)


def _follow(start: Clue, tape: Tape, blame: Blame) -> Origin:
    pending = [start]
    made: Clue | None = None  # the earliest element so far that came of finite inputs
    meant: list[Clue] = []  # masks and the like, at which the search ended
    zeros = 0
    while pending:
        clue = pending.pop()
        if isinstance(clue.value, Given):
            if _is_bad_argument(clue, after_zeros=made is not None):
                return blame.argument(clue)
            meant.append(clue)
        elif clue.kind == Kind.ZERO:
            zeros += 1
            pending += zero_culprits(tape, clue) if zeros < _MOST_ZEROS else []
        elif culprits := non_finite_culprits(tape, clue):
            pending += reversed(culprits)
        else:
            made, pending = clue, zero_culprits(tape, clue)
    origin = blame.operation(made) if made else blame.use(meant[0])
    if origin is None:
        raise NoOrigin(f"the step returns a constant that is not finite as {blame.spoiled}")
    return origin


def _is_bad_argument(clue: Clue, after_zeros: bool) -> bool:
    """An infinity is taken for a mask in the state and the keywords, but not in the batch."""
    assert isinstance(clue.value, Given)
    if clue.value.name is None or clue.kind == Kind.ZERO:
        return False
    is_mask = not clue.value.name.startswith("batch") or (after_zeros and clue.kind == Kind.NEG_INF)
    return clue.kind == Kind.NAN or not is_mask


def _deadline(
    peers: Peers, seconds: float, is_interrupted: Callable[[], bool]
) -> Callable[[], None]:
    """A function that raises when the search must end, at the same call on every process."""
    end = time.monotonic() + seconds
    calls = itertools.count()

    def tick() -> None:
        if peers.count > 1 and next(calls) % 16:
            return
        everyones = peers.exchange([time.monotonic() > end, is_interrupted()])
        is_late, is_stopped = map(any, zip(*everyones, strict=True))
        if is_stopped:
            raise NoOrigin("the job was told to stop")
        if is_late:
            raise NoOrigin("the search ran out of time; give NanTensorHook a larger time_limit")

    return tick

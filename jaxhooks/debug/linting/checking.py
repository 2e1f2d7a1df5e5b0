"""Runs the checks on a traced step."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jaxhooks.debug.linting import indices, integers, units, updates
from jaxhooks.debug.linting.broadcasts import outer_broadcasts
from jaxhooks.debug.linting.constant_keys import constant_keys
from jaxhooks.debug.linting.findings import Fault, Findings, findings_of
from jaxhooks.debug.linting.gradients import missing_gradients
from jaxhooks.debug.linting.optimizers import unchanged_optimizers
from jaxhooks.debug.linting.probabilities import double_softmaxes
from jaxhooks.debug.linting.replicas import unreduced_gradients
from jaxhooks.debug.linting.reshapes import note_unfollowed_rows, scrambled_rows
from jaxhooks.debug.linting.reused_keys import reused_keys
from jaxhooks.debug.linting.subject import Subject
from jaxhooks.debug.linting.trial import Material, Watch, run_trial
from jaxhooks.devices.isolation import without_garbage_collection
from jaxhooks.programs.tracing import TracedStep

_Watcher = Callable[[Subject], Iterable[Watch]]
_Judge = Callable[[Subject, Any], Iterable[Fault]]

_OF_PROGRAM: dict[str, Callable[[Subject], Iterable[Fault]]] = {
    "no-gradient": missing_gradients,
    "unchanged-state": unchanged_optimizers,
    "constant-key": constant_keys,
    "reused-key": reused_keys,
    "outer-broadcast": outer_broadcasts,
    "scrambled-rows": scrambled_rows,
    "double-softmax": double_softmaxes,
    "unreduced-gradient": unreduced_gradients,
}
_OF_STEPS: dict[str, tuple[_Watcher, _Judge]] = {
    "index-out-of-range": (indices.index_watches, indices.indices_out_of_range),
    "integer-wrap": (integers.wrap_watches, integers.integer_wraps),
    "lost-update": (updates.update_watches, updates.lost_updates),
    "dead-units": (units.unit_watches, units.dead_units),
}


def check(traced: TracedStep, material: Material | None = None) -> Findings:
    """With `material` it also takes a few steps. A check that fails is passed over."""
    passed_over: list[str] = []
    findings = Findings()
    with _passing_over("Every check", passed_over), without_garbage_collection():
        findings = findings_of(_faults(Subject(traced, passed_over), material))
    findings.passed_over = list(dict.fromkeys(passed_over))
    return findings


def _faults(step: Subject, material: Material | None) -> list[Fault]:
    faults: list[Fault] = []
    with contextlib.closing(step.graph):
        for node in step.graph.unfollowed:
            step.pass_over("The checks of the program", node, "a loop writes to a ref")
        for code, find in () if step.graph.unfollowed else _OF_PROGRAM.items():
            with _passing_over(code, step.passed_over):
                faults += find(step)
        if material:
            note_unfollowed_rows(step)
            faults += _faults_in_steps(step, material)
    return faults


def _faults_in_steps(step: Subject, material: Material) -> list[Fault]:
    codes = "The checks that take steps"
    for node in step.graph.named("io_callback"):
        if node.outputs:
            step.pass_over(codes, node, "a step would call this io_callback")
            return []
    watches: dict[str, Sequence[Watch]] = {}
    for code, (watcher, _) in _OF_STEPS.items():
        with _passing_over(code, step.passed_over):
            watches[code] = list(watcher(step))
    if any(watches.values()):
        with _passing_over(codes, step.passed_over):
            run_trial(step, [watch for own in watches.values() for watch in own], material)
    faults: list[Fault] = []
    for code, own in watches.items():
        with _passing_over(code, step.passed_over):
            faults += _OF_STEPS[code][1](step, own)
    return faults


@contextlib.contextmanager
def _passing_over(what: str, passed_over: list[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        passed_over.append(f"{what}: it failed with {type(error).__name__}: {reason}")

"""Copies of a step that return chosen values in place of the new state."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxhooks.debug.summary import numeric_summary
from jaxhooks.debug.watch.choice import OPS, Form, Frame, Watchable, matches
from jaxhooks.debug.watch.extraction import extract_taps, find_operations, find_taps
from jaxhooks.debug.watch.slices import Index
from jaxhooks.debug.watch.taps import TapRecorder, leaf_name
from jaxhooks.jaxprs.control_flow import Collected
from jaxhooks.jaxprs.sites import Site, a_users_line, operations_in
from jaxhooks.jaxprs.structure import Place
from jaxhooks.programs.metrics import flatten_metrics
from jaxhooks.programs.tracing import StepCall
from jaxhooks.trees import PyTree, Skeleton, as_numbers, spec_of

Reduction = Callable[[jax.Array], Any] | None  # None: the whole value
REDUCTIONS: dict[Form, Reduction] = {"value": None, "summary": numeric_summary}
# Gives the values that are ready, and those that are still to be reduced.
_Copy = Callable[[list[Any]], tuple[dict[str, Collected], dict[str, Collected]]]
_COPIES_KEPT = 16  # compiled choices of one step

# XLA would take minutes over a reduction for each of a thousand operations. So beyond a few, they
# come out whole, some at a time, and those of one shape share a compiled reduction.
_MOST_REDUCED_INSIDE = 32
_BYTES_AT_ONCE = 256 << 20


class Instrument:
    """Looks inside the steps of one job, and keeps what it has traced and compiled for that."""

    def __init__(self) -> None:
        self._recorder = TapRecorder()
        self._traced: list[tuple[Any, _TracedStep]] = []

    def watchables(self, call: StepCall, *, operations: bool = False) -> list[Watchable]:
        """All that `read` can return. It runs nothing, so the call's arrays may be abstract."""
        step = self._trace(call)[0]
        return step.watchables + step.operations if operations else step.watchables

    def gradients(self, call: StepCall) -> list[Watchable]:
        """The floats that are tapped as `grads`, as they are by `make_step`."""
        taps = (item for item in self.watchables(call) if matches("grads", item.name))
        return [tap for tap in taps if jax.numpy.issubdtype(tap.dtype, jax.numpy.inexact)]

    def read(
        self, call: StepCall, choice: Mapping[str, Reduction], *, in_one_program: bool = False
    ) -> dict[str, Any]:
        """The chosen values of this step, each reduced on the device, as host arrays by name.

        Taps that the step passes by are left out. All processes must make the same call.
        `in_one_program` is for reductions that are quick to compile, even for many operations.
        """
        if not choice:
            return {}
        step, arrays = self._trace(call)
        results = {}
        for copy in step.copies(tuple(choice.items()), in_one_program):
            with jax.set_mesh(call.mesh):
                tapped, whole = copy(arrays)
                for name in [*whole]:
                    value, reached = whole.pop(name)
                    reduced = jax.block_until_ready(_reduced(value, choice[name]))
                    tapped[name] = Collected(reduced, reached)
            for name, (value, reached) in jax.device_get(tapped).items():
                if np.ndim(reached) and reached.any():
                    results[name] = jax.device_get(_reduced(value[reached], choice[name]))
                elif reached is None or reached.any():
                    results[name] = value
        return {name: results[name] for name in choice if name in results}

    def read_parts(self, call: StepCall, forms: Mapping[str, Form], index: Index) -> dict[str, Any]:
        """That part of each value. It is cut on the host, so that all parts share one program."""
        parts = {}
        for name, whole in self.read(call, dict.fromkeys(forms)).items():
            with jax.set_mesh(call.mesh):
                part = _reduced(np.array(whole[index]), REDUCTIONS[forms[name]])
            parts[name] = jax.device_get(part)
        return parts

    def _trace(self, call: StepCall) -> tuple["_TracedStep", list[Any]]:
        skeleton, arrays = Skeleton.split((call.state, call.batch, call.keywords))
        types = [(spec.shape, spec.dtype) for spec in map(spec_of, arrays)]
        key = call.fn, skeleton, types  # static leaves need not be hashable
        step = next((step for known, step in self._traced if known == key), None)
        if step is None:
            with self._recorder.recording():
                step = _TracedStep(call, skeleton, arrays)
            self._traced.append((key, step))
        return step, arrays


class _TracedStep:
    """The step's jaxpr for one type of batch. Its outputs are the state, batch and metrics."""

    def __init__(self, call: StepCall, skeleton: Skeleton, arrays: list[Any]) -> None:
        labels: list[tuple[str, str]] = []

        def step(traced: list[Any]) -> list[jax.Array]:
            state, batch, keywords = skeleton.fill(traced)
            # Before the step, which may change them in place.
            named = _leaves("state", state) + _leaves("batch", batch)
            _, metrics = call.fn(state, batch, **keywords)
            named += [("metric", *item) for item in flatten_metrics(metrics, "metrics/").items()]
            labels.extend((name, kind) for kind, name, _ in named)
            return [as_numbers(leaf) for _, _, leaf in named]

        with jax.set_mesh(call.mesh):
            self._jaxpr = jax.make_jaxpr(step)(arrays)
        self._everywhere = jax.NamedSharding(call.mesh, jax.P())
        self._sources: dict[str, int | Place] = {}  # an output's position, or a tap's place
        self._uses: Counter[str] = Counter()
        self.watchables = [
            self._add(position, name, aval, kind=kind)
            for position, ((name, kind), aval) in enumerate(
                zip(labels, self._jaxpr.out_avals, strict=True)
            )
        ]
        self.watchables += [
            self._add(place, site.eqn.params["name"], spec, kind="tap", traceback=self._calls(site))
            for place, site, spec in find_taps(self._jaxpr)
        ]
        self.copies = functools.lru_cache(_COPIES_KEPT)(self._copies)

    @functools.cached_property
    def operations(self) -> list[Watchable]:
        found, has_gradient = [], False
        for place, site, spec in find_operations(self._jaxpr):
            operation, is_backward = site.eqn.primitive.name, site.is_under("transpose")
            has_gradient |= is_backward
            is_update = has_gradient and not site.is_under("jvp")
            phase = "backward" if is_backward else "update" if is_update else "forward"
            result = [str(place[-1])] if len(site.eqn.outvars) > 1 else []
            name = "/".join(filter(None, [OPS, site.module(), operation, *result]))
            facts = {"operation": operation, "phase": phase, "traceback": _frames(site.frames())}
            found.append(self._add(place, name, spec, kind="operation", **facts))
        return found

    def _calls(self, site: Site) -> tuple[Frame, ...]:
        return _frames(site.frames() if site.is_users() else self._elsewhere)

    @functools.cached_property
    def _elsewhere(self) -> list[Any]:
        """For a tap that has no line of the user's, as make_step's have not."""
        return a_users_line(site for _, site in operations_in(self._jaxpr))

    def _add(self, source: int | Place, name: str, spec: Any, **facts: Any) -> Watchable:
        unique = name
        while unique in self._sources:
            self._uses[name] += 1
            unique = f"{name}#{self._uses[name] + 1}"
        self._sources[unique] = source
        return Watchable(name=unique, dtype=spec.dtype, shape=spec.shape, **facts)

    def _copies(self, choice: tuple[tuple[str, Reduction], ...], is_one: bool) -> list[_Copy]:
        wanted = dict(choice)
        are_listed = wanted.keys() <= {item.name for item in self.watchables}
        many = [] if are_listed else [item for item in self.operations if wanted.get(item.name)]
        groups: list[dict[str, Reduction]] = []
        room = -1
        for item in many if len(many) > _MOST_REDUCED_INSIDE and not is_one else ():
            if item.nbytes > room:
                groups.append({})
                room = _BYTES_AT_ONCE
            groups[-1][item.name], room = wanted.pop(item.name), room - item.nbytes
        copies = [self._copy(group, reduces=False) for group in groups]
        return [*copies, self._copy(wanted, reduces=True)] if wanted else copies

    def _copy(self, choice: Mapping[str, Reduction], *, reduces: bool) -> _Copy:
        sources = {name: self._sources[name] for name in choice}
        taps = {place: name for name, place in sources.items() if isinstance(place, tuple)}

        def watched_step(arrays: list[Any]) -> tuple[dict[str, Collected], dict[str, Collected]]:
            outputs, tapped = extract_taps(self._jaxpr, taps, *arrays)
            gathered, in_place = {}, {}
            for name, reduce in choice.items():
                source = sources[name]
                value, reached = (
                    Collected(outputs[source], None) if type(source) is int else tapped[name]
                )
                # How many iterations reached the tap is known only afterwards: `read` goes on.
                if reached is not None and reached.ndim:
                    gathered[name] = Collected(value, reached)
                elif reduces:
                    gathered[name] = Collected(_reduced(value, reduce), reached)
                else:
                    in_place[name] = Collected(value, reached)
            return gathered, in_place

        return jax.jit(watched_step, out_shardings=(self._everywhere, None))


def _frames(innermost_first: Sequence[Any]) -> tuple[Frame, ...]:
    return tuple(Frame(at.file_name, at.line_num, at.function_name) for at in innermost_first[::-1])


def _leaves(kind: str, tree: PyTree) -> list[tuple[str, str, Any]]:
    skeleton, leaves = Skeleton.split(tree)
    pairs = zip(skeleton.traced_paths, leaves, strict=True)
    return [(kind, leaf_name(kind, path), leaf) for path, leaf in pairs]


def _reduced(value: Any, reduce: Reduction) -> Any:
    return value if reduce is None else reduce(jax.numpy.asarray(value))

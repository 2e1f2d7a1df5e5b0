"""A job's form, which needs no device."""

from dataclasses import dataclass, replace
from typing import Any, Self

from jaxhooks import checks
from jaxhooks.data.epochs import Epochs
from jaxhooks.data.gathering import Gatherer
from jaxhooks.data.layouts import Layout, Layouts
from jaxhooks.data.row_axes import telling_of_rows
from jaxhooks.data.sources import Source
from jaxhooks.data.splitting import Splitting
from jaxhooks.engine.hook_set import merged_feed
from jaxhooks.members import Population
from jaxhooks.programs.member_settings import require_exact_settings, settings_of
from jaxhooks.programs.metrics import ExposingTables, MemberTabling, Tables, Tabling
from jaxhooks.programs.program import Feeds, StepProgram
from jaxhooks.programs.seats import SEATS, Seats, mesh_for_members
from jaxhooks.programs.state import Constants, InitialState
from jaxhooks.programs.strategies import Guards, Strategy, choose_strategy
from jaxhooks.programs.tracing import StepSignature, TracedStep
from jaxhooks.programs.unsaved import refuse_stale_refs
from jaxhooks.programs.vectorised import MembersBuilder, MembersStep, step_number
from jaxhooks.protocol.hook import Settings
from jaxhooks.refs import RefPlaces, Refs, refuse_outside_writes
from jaxhooks.trees import PyTree, bytes_a_device

PUSHED = object()  # in the place of `batches`: the caller pushes them one at a time


@dataclass(frozen=True)
class Blueprint:
    """All that a job's programs are made from. `jaxhooks check` needs no more.

    Attributes:
        seats: those of a population at its start.
        built_from: the members' settings on which the initial state depends, with their leaves.
    """

    settings: Settings
    signature: StepSignature
    constants: Constants
    source: Source | None
    layouts: Layouts
    gatherer: Gatherer | None
    feeds: Feeds
    seats: Seats | None
    built_from: dict[str, set[int]]

    @classmethod
    def of(cls, settings: Settings, state: PyTree, batches: Any) -> tuple[Self, InitialState]:
        """The initial state comes apart, so that it can be let go of."""
        mesh = mesh_for_members(settings.mesh) if settings.members else settings.mesh
        splitting = Splitting(mesh, settings.batch_sharding)
        source = None if batches is PUSHED else Source(batches, splitting)
        layouts = Layouts(splitting, fixed_run(settings), stack=source is not None)
        seats = None
        built_from: dict[str, set[int]] = {}
        if settings.members:
            seats = Seats(Population(settings.members), mesh)
            initial = InitialState.of(build := MembersBuilder(state, seats), seats.whole_spec, mesh)
            constants = Constants({**(settings.constants or {}), SEATS: seats.arrays()}, mesh)
            built_from = build.used
        else:
            initial = InitialState.of(state, settings.sharding, mesh)
            constants = Constants(settings.constants, mesh)
        forms = initial.skeleton, initial.specs, constants.skeleton, constants.specs
        refs = Refs(initial.refs, RefPlaces.of(dict(settings.constants or {})))
        step_fn = telling_of_rows(refs.stepping(settings.step_fn), splitting)
        signature = StepSignature(
            step_fn, *forms, settings.seed, mesh, refs=refs, overflows=constants.overflows
        )
        signature = _of_members(signature, seats) if seats else signature
        feeds = Feeds(merged_feed(settings.hooks))
        gatherer = None
        if isinstance(batches, Epochs) and Gatherer.can_serve(batches, splitting):
            taken = bytes_a_device([*signature.specs, *constants.specs])
            gatherer = Gatherer(batches, layouts, taken)
        parts = signature, constants, source, layouts, gatherer, feeds, seats, built_from
        return cls(settings, *parts), initial

    @property
    def is_pushed(self) -> bool:
        return self.source is None

    @property
    def saved_signature(self) -> StepSignature:
        """With the state as a checkpoint has it."""
        signature, seats = self.signature, self.seats
        return replace(signature, specs=seats.whole_specs(signature.specs)) if seats else signature

    def trace(self, layout: Layout, step: int) -> tuple[TracedStep, Strategy]:
        fed = self.feeds.specs(step, self.signature.replicated)
        traced = TracedStep(self.signature, layout, fed)
        refuse_stale_refs(traced.jaxpr, self.signature.refs.state, "The step")
        refuse_outside_writes(traced.jaxpr)
        if self.seats:
            require_exact_settings(traced.jaxpr, settings_of(traced), self.seats)
        return traced, choose_strategy(traced, self.settings.fuse, fixed_run(self.settings))

    def program(self, traced: TracedStep, strategy: Strategy, guards: Guards) -> StepProgram:
        tables: Tabling = ExposingTables if self.is_pushed else Tables
        if seats := self.seats:  # the host watches each member, and nothing halts them all
            tables = MemberTabling(len(seats.population), seats.mesh, exposes=self.is_pushed)
            guards = Guards()
        return StepProgram(traced, strategy, tables, guards, self.settings.compiler_options)


def _of_members(one: StepSignature, seats: Seats) -> StepSignature:
    has_own_seeds = "seed" in seats.columns and checks.takes(one.fn, "key")
    step = MembersStep(one.fn, seats, has_own_seeds)
    signature = replace(one, fn=step, specs=seats.seated_specs(one.specs))
    return replace(signature, seed=0, key_of=step_number) if has_own_seeds else signature


def fixed_run(settings: Settings) -> int | None:
    return None if settings.steps_per_run == "auto" else int(settings.steps_per_run)

"""A job's form, which needs no device."""

import functools
from dataclasses import dataclass, replace
from typing import Any, Self

from jaxhooks import checks
from jaxhooks.data.epochs import Epochs
from jaxhooks.data.gathering import Gatherer
from jaxhooks.data.layouts import Layout, Layouts
from jaxhooks.data.member_orders import MemberOrders, seeds_of
from jaxhooks.data.row_axes import telling_of_rows
from jaxhooks.data.sources import Source
from jaxhooks.data.splitting import Splitting
from jaxhooks.engine.hook_set import merged_feed
from jaxhooks.population.layout import MEMBER_ARRAYS, MemberLayout, mesh_for_members
from jaxhooks.population.members import Population
from jaxhooks.population.runner import PopulationRunner
from jaxhooks.population.settings import require_exact_settings, settings_of
from jaxhooks.population.tables import MemberTabling
from jaxhooks.population.vectorised import (
    BuiltScalars,
    MembersBuilder,
    MembersStep,
    step_number,
    with_users_step,
)
from jaxhooks.programs.chosen_parts import Choice, choosing
from jaxhooks.programs.metrics import ExposingTables, Tables, Tabling
from jaxhooks.programs.program import Feeds, ProgramCache, StepProgram
from jaxhooks.programs.runner import Runner
from jaxhooks.programs.state import Constants, InitialState
from jaxhooks.programs.strategies import Guards, Strategy, choose_strategy
from jaxhooks.programs.tracing import StepSignature, TracedStep
from jaxhooks.programs.unsaved import refuse_stale_refs
from jaxhooks.protocol.hook import Settings
from jaxhooks.refs import RefPlaces, Refs, refuse_outside_writes
from jaxhooks.trees import PyTree, bytes_a_device

PUSHED = object()  # in the place of `batches`: the caller pushes them one at a time


@dataclass(frozen=True)
class Blueprint:
    """All that a job's programs are made from. `jaxhooks check` needs no more.

    Attributes:
        member_layout: those of a population at its start.
        built_from: the members' settings on which the initial state depends, with their leaves.
        member_orders: if each member has its own order of the data.
        built_scalars: those of the leaves that can follow a change of their settings.
    """

    settings: Settings
    signature: StepSignature
    constants: Constants
    source: Source | None
    layouts: Layouts
    gatherer: Gatherer | None
    feeds: Feeds
    member_layout: MemberLayout | None
    built_from: dict[str, set[int]]
    member_orders: MemberOrders | None
    built_scalars: BuiltScalars | None

    @classmethod
    def of(cls, settings: Settings, state: PyTree, batches: Any) -> tuple[Self, InitialState]:
        """The initial state comes apart, so that it can be let go of."""
        mesh = mesh_for_members(settings.mesh) if settings.members else settings.mesh
        splitting = Splitting(mesh, settings.batch_sharding)
        member_layout = None
        if settings.members:
            member_layout = MemberLayout(Population(settings.members), mesh)
        member_orders = None
        placing = splitting  # of the batches as they lie on the devices
        if isinstance(batches, Epochs) and batches.is_by_member:
            seeds = seeds_of(settings.members)
            assert member_layout is not None
            member_orders = MemberOrders(seeds, member_layout.members_in_slots)
            batches = batches.for_members(member_orders)
            placing = Splitting(mesh, member_layout.spec)
        has_slots = member_orders is not None
        source = None if batches is PUSHED else Source(batches, placing)
        stack = source is not None
        layouts = Layouts(placing, fixed_run(settings), stack=stack, has_slots=has_slots)
        built_from: dict[str, set[int]] = {}
        built_scalars = None
        if member_layout:
            build = MembersBuilder(state, member_layout)
            initial = InitialState.of(build, member_layout.whole_spec, mesh)
            own = {MEMBER_ARRAYS: member_layout.arrays()}
            constants = Constants({**(settings.constants or {}), **own}, mesh)
            built_from = build.used
            built_scalars = build.scalars()
        else:
            initial = InitialState.of(state, settings.sharding, mesh)
            constants = Constants(settings.constants, mesh)
        forms = initial.skeleton, initial.specs, constants.skeleton, constants.specs
        refs = Refs(initial.refs, RefPlaces.of(dict(settings.constants or {})))
        step_fn = telling_of_rows(refs.stepping(settings.step_fn), splitting)
        signature = StepSignature(
            step_fn, *forms, settings.seed, mesh, refs=refs, overflows=constants.overflows
        )
        if member_layout:
            signature = _of_members(signature, member_layout, has_own_batches=has_slots)
        feeds = Feeds(merged_feed(settings.hooks))
        gatherer = None
        if isinstance(batches, Epochs) and Gatherer.can_serve(batches, placing):
            taken = bytes_a_device([*signature.specs, *constants.specs])
            gatherer = Gatherer(batches, layouts, taken)
        blueprint = cls(
            settings=settings,
            signature=signature,
            constants=constants,
            source=source,
            layouts=layouts,
            gatherer=gatherer,
            feeds=feeds,
            member_layout=member_layout,
            built_from=built_from,
            member_orders=member_orders,
            built_scalars=built_scalars,
        )
        return blueprint, initial

    @property
    def is_pushed(self) -> bool:
        return self.source is None

    @property
    def saved_signature(self) -> StepSignature:
        """With the state as a checkpoint has it."""
        if self.member_layout is None:
            return self.signature
        return replace(self.signature, specs=self.member_layout.whole_specs(self.signature.specs))

    def runner(self, signature: StepSignature) -> Runner:
        """It has the constants on the devices, and no state yet."""
        constants = self.constants.place()
        if self.member_layout is None:
            return Runner(signature, constants, ProgramCache())
        return PopulationRunner(signature, constants, ProgramCache(), self.member_layout)

    def have_batches_follow(self, runner: Runner) -> None:
        """A slot's own batches are those of the member that the runner has in it at the time."""
        if self.member_orders and isinstance(runner, PopulationRunner):
            self.member_orders.follow(lambda: runner.member_layout.members_in_slots())

    def trace(self, layout: Layout, step: int) -> tuple[TracedStep, Strategy]:
        fed = self.feeds.specs(step, self.signature.replicated)
        traced = TracedStep(self.signature, layout, fed)
        refuse_stale_refs(traced.jaxpr, self.signature.refs.state, "The step")
        refuse_outside_writes(traced.jaxpr)
        if self.member_layout:
            require_exact_settings(traced.jaxpr, settings_of(traced), self.member_layout)
        return traced, choose_strategy(traced, self.settings.fuse, fixed_run(self.settings))

    def program(self, traced: TracedStep, strategy: Strategy, guards: Guards) -> StepProgram:
        tables: Tabling = ExposingTables if self.is_pushed else Tables
        if self.member_layout:
            members = len(self.member_layout.population)
            tables = MemberTabling(members, self.member_layout.mesh, exposes=self.is_pushed)
            guards = Guards()  # the host watches each member, and nothing halts them all
        return StepProgram(traced, strategy, tables, guards, self.settings.compiler_options)


def _of_members(
    one: StepSignature, member_layout: MemberLayout, *, has_own_batches: bool
) -> StepSignature:
    has_own_seeds = "seed" in member_layout.columns and checks.takes(one.fn, "key")
    step = MembersStep(one.fn, member_layout, has_own_seeds, has_own_batches)
    signature = replace(one, fn=step, specs=member_layout.slot_specs(one.specs))
    return replace(signature, seed=0, key_of=step_number) if has_own_seeds else signature


def with_choice(signature: StepSignature, choice: Choice) -> StepSignature:
    """With a step that is told its number of micro-batches."""
    return with_users_step(signature, functools.partial(choosing, choice))


def fixed_run(settings: Settings) -> int | None:
    return None if settings.steps_per_run == "auto" else int(settings.steps_per_run)

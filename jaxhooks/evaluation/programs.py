"""The programs of one evaluation function. They hold neither a state nor batches."""

import functools
from dataclasses import replace
from typing import Any

from jaxhooks.data.layouts import MOST_BATCHES, Layout, Layouts
from jaxhooks.data.splitting import Splitting
from jaxhooks.evaluation import keys
from jaxhooks.evaluation.dispatching import Dispatcher
from jaxhooks.evaluation.scoring import RowWeighting, Scoring
from jaxhooks.evaluation.totals import EvalFunction, Reduce, plain_rules
from jaxhooks.population.layout import MemberLayout
from jaxhooks.population.settings import require_exact_settings, settings_of
from jaxhooks.population.tables import MemberTabling
from jaxhooks.programs.metrics import Tables, Tabling
from jaxhooks.programs.program import ProgramCache, StepProgram
from jaxhooks.programs.state import Constants
from jaxhooks.programs.strategies import choose_strategy
from jaxhooks.programs.tracing import StepSignature, TracedStep

_SHARED_BLOCK = 64  # batches: several processes dispatch only whole blocks


class EvalPrograms:
    """A program for each layout of batch, for states of one form.

    Attributes:
        member_layout: that of a population, whose members it then scores.
        by_rows: `Scoring.by_rows` for each layout that was traced.
    """

    def __init__(
        self,
        eval_fn: EvalFunction,
        splitting: Splitting,
        reduce: Reduce,
        weight: str | None,
        *,
        requires_key: bool,
    ) -> None:
        self.splitting = splitting
        self.scoring = Scoring(eval_fn, splitting, plain_rules(reduce), weight)
        block = _SHARED_BLOCK if splitting.mesh.is_multi_process else MOST_BATCHES
        self.layouts = Layouts(splitting, any_size=True, most_batches=block)
        self.cache = ProgramCache()
        self.dispatcher = Dispatcher()
        self.member_layout: MemberLayout | None = None
        self.by_rows: dict[Layout, RowWeighting | None] = {}
        self._requires_key = requires_key
        self._dtypes: list[Any] = []

    def signature(self, given: Constants) -> StepSignature:
        dtypes = [spec.dtype for spec in given.specs]
        if dtypes != self._dtypes:  # the job's first step may have promoted a leaf
            self.cache = ProgramCache()
            self._dtypes = dtypes
        step = functools.partial(self.scoring.step, self.member_layout)
        signature = StepSignature.stateless(step, given, self.splitting.mesh)
        if self._requires_key and "key" not in given.skeleton.fill(given.specs)["constants"]:
            return replace(signature, seed=keys.SEED)
        return signature

    def traced(self, signature: StepSignature, layout: Layout) -> StepProgram:
        """Traces the function for that layout, and does not compile it."""
        traced = TracedStep(signature, layout, {})
        self.by_rows[layout] = self.scoring.by_rows
        tables: Tabling = Tables
        members = self.member_layout
        if members:
            require_exact_settings(traced.jaxpr, settings_of(traced, "member_arrays"), members)
            tables = MemberTabling(len(members.population), members.mesh)
        return StepProgram(traced, choose_strategy(traced), tables)

    def compiled(self, signature: StepSignature, layout: Layout) -> StepProgram:
        if layout not in self.cache.ready:
            self.cache.compile(self.traced(signature, layout))
        return self.cache.ready[layout]

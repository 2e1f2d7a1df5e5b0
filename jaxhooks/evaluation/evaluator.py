"""`evaluate`: runs an evaluation function as training runs a step, and reads it a run late."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh

from jaxhooks import checks
from jaxhooks.cluster.peers import Peers, joined
from jaxhooks.data.layouts import Layout
from jaxhooks.data.share_checks import FEWEST_ROWS_IN_COMMON, ShareCheck
from jaxhooks.data.sources import Batches, Source
from jaxhooks.data.splitting import Splitting
from jaxhooks.data.stream import PrefetchedStream
from jaxhooks.data.uneven import shares
from jaxhooks.devices.mesh import choose_mesh
from jaxhooks.errors import Interrupted
from jaxhooks.escaping import printable
from jaxhooks.evaluation.held_out import HeldOut
from jaxhooks.evaluation.keys import requires_key
from jaxhooks.evaluation.programs import EvalPrograms
from jaxhooks.evaluation.scoring import ROWS
from jaxhooks.evaluation.totals import (
    EvalFunction,
    MemberTotals,
    Reduce,
    Scores,
    Totals,
    check_reduce,
    plain_rules,
)
from jaxhooks.log import logger
from jaxhooks.notices import notice
from jaxhooks.population.groups import members_in_words
from jaxhooks.population.layout import MemberLayout
from jaxhooks.population.members import MEDIAN, by_member, curve_name
from jaxhooks.programs.jitted import built_for
from jaxhooks.programs.program import StepProgram
from jaxhooks.programs.runner import Runner
from jaxhooks.programs.state import Constants
from jaxhooks.programs.tracing import StepSignature
from jaxhooks.programs.unsaved import refuse_stale_refs
from jaxhooks.refs import RefPlaces, Refs
from jaxhooks.summaries.curves import write_metrics
from jaxhooks.summaries.fan_out import check_log_name
from jaxhooks.summaries.writer import Writer
from jaxhooks.trees import PyTree, Skeleton


def evaluate(
    eval_fn: EvalFunction,
    state: PyTree,
    batches: Batches,
    *,
    steps: int | None = None,
    reduce: Reduce = "mean",
    weight: str | None = None,
    batch_sharding: Any = None,
    mesh: Mesh | None = None,
    constants: Mapping[str, Any] | None = None,
) -> Scores:
    """The metrics of `eval_fn(state, batch)` over all batches: floats, or arrays of float64.

    Batches may have any number of rows, and `eval_fn` never sees padding. With several processes
    each gives its own share, however long, and all get the same result. `state` is left as it is.

    If `eval_fn` has a parameter `key` with no default, it gets a random key. Each batch has its
    own, which is the same in every evaluation. If it needs no data, give None and `steps`.

    A metric may be an object that is made from the batch: one of `nnx.metrics`, or any with
    `merge(other)` and `compute()`. Those of all batches are merged and computed on the host.

    Floats are added up on the host in float64, and integers exactly. A `weight` is required if a
    batch's arrays have unequal rows that vary in different proportions, as a graph's nodes and
    edges do, unless all means are masked. Rows must divide over the mesh only if `eval_fn` uses
    `jax.shard_map`. The rows with which a `DistributedSampler` pads a share are left out. A share
    may be empty, but if batches hold other containers than dicts, lists and tuples, it must yield
    one batch of no rows.

    Keys depend only on a batch's place, and not on the job's seed. A default such as `key=None`
    stands, and so does a key from `constants`, a partial or a decorator.

    Metric objects are merged as 64-bit NumPy arrays, and each entry of a dict or a dataclass that
    `compute` returns is a score. Of NNX's, an `Average`, an `Accuracy`, a `Welford` and a
    `MultiMetric` of those can be merged, and any other needs a `merge`.

    Models in the state and the constants are as after `model.eval()` or `eqx.nn.inference_mode`,
    which `eval_fn` may undo. One that it closes over keeps its mode.

    Each call traces `eval_fn` again, and reuses the program if that is the same. A function from
    `jax.jit` is not traced again, here or in `predict`, so a change to what it closes over may go
    unseen until its `clear_cache()`. Other wrappers count as plain functions.

    Args:
        steps: evaluate at most this many batches.
        reduce: "mean", "sum", "min" or "max"; a function from the dict of all metrics' sums to the
            result; or a dict from a metric's name to one of the four, or to a function from those
            sums to its value. Metrics not named get "mean".
        weight: a metric by which to weight each batch's means, and which is itself summed. By
            default a mean is weighted by what it divides by, such as its tokens, or else by rows.
        batch_sharding: as for `train`. A batch's rows are the dimension that is split over "data".
        mesh: as for `train`.
        constants: further keywords for `eval_fn`.

    Examples:
        >>> def eval_fn(threshold, batch):
        ...     return {"above": (batch > threshold).mean()}
        >>> jh.evaluate(eval_fn, 0.5, [np.ones(3), np.zeros(1)])
        {'above': 0.75}
    """
    held_out = HeldOut(batches, steps, recurs=False)
    evaluation = Evaluation(eval_fn, held_out, reduce, weight, batch_sharding)
    checks.constants(constants, "eval_fn")
    mesh = choose_mesh(mesh, (state, dict(constants or {})), batch_sharding, may_be_local=True)
    refs = Refs.of(state, constants)
    given = Constants({"state": state, "constants": dict(constants or {})}, mesh)

    def build(wrapped: EvalFunction, splitting: Splitting) -> EvalPrograms:
        return EvalPrograms(wrapped, splitting, reduce, weight, requires_key=requires_key(eval_fn))

    kind = "evaluate", repr(plain_rules(reduce)), weight
    splitting = Splitting(mesh, batch_sharding)
    with built_for(
        eval_fn, build, kind=kind, refs=refs, constants=given, splitting=splitting
    ) as programs:
        totals = Evaluator(evaluation, programs).run_on(given)
    return totals.scores()


@dataclass(frozen=True, eq=False)
class Evaluation:
    """What to evaluate: the arguments of `evaluate`, checked."""

    eval_fn: EvalFunction
    held_out: HeldOut
    reduce: Reduce
    weight: str | None
    batch_sharding: Any
    stale: RefPlaces = field(default_factory=RefPlaces)  # those of a job's initial state

    def __post_init__(self) -> None:
        checks.function("eval_fn", self.eval_fn)
        check_reduce(self.reduce)
        if not isinstance(self.weight, str | None):
            raise TypeError(f"weight must be the name of a metric, but is {self.weight!r}.")

    def with_refs(self, refs: Refs, *, in_job: bool = False) -> "Evaluation":
        """The same with an `eval_fn` that takes values, and gives the user's those as refs."""
        stale = refs.state if in_job else self.stale
        return replace(self, eval_fn=refs.reading(self.eval_fn), stale=stale)


def check_series_name(name: str) -> None:
    """Checks the name of evaluations that write to logs/`name`."""
    check_log_name(name)
    if name == "train":
        raise ValueError(
            "name is 'train', so the scores would mix with the step's metrics in logs/train. "
            "Use another, such as 'eval_train'."
        )


def report(
    writer: Writer, name: str, step: int, scores: Scores, alive: np.ndarray | None = None
) -> None:
    """Writes the scores as the step's metrics are written, and logs a line with the scalars.

    For a population the line has the medians of the members that are `alive`.
    """
    written = scores if alive is None else by_member(scores, alive)
    write_metrics(writer, step, written)
    names = scores if alive is None else [curve_name(metric, MEDIAN) for metric in scores]
    scalars = {each: written[each] for each in names if np.ndim(written.get(each, [])) == 0}
    listed = ", ".join(f"{name}/{metric} = {value:.6g}" for metric, value in scalars.items())
    logger.info("step %d: %s", step, printable(listed) or f"evaluated {name}")


class Evaluator:
    """Evaluates states of one form on one source, and compiles once for each layout of batch.

    After `set_members` it takes a population's state, and scores each member that is alive.
    """

    def __init__(self, evaluation: Evaluation, programs: EvalPrograms) -> None:
        self._programs = programs
        self._splitting = splitting = programs.splitting
        self._held_out, self._steps = evaluation.held_out, evaluation.held_out.steps
        self._source = Source(self._held_out.batches, splitting)
        if self._steps is None and self._held_out.batches is None:
            raise ValueError(
                "`batches` is None, so nothing would end the evaluation. Say how often to call "
                "eval_fn, as with steps=1. If it takes `key`, each call gets another."
            )
        if self._steps is None and self._source.endless:
            raise ValueError(
                "`batches` never ends, so neither would the evaluation. Give steps=, or batches "
                "that end, such as jh.epochs(arrays, batch_size, epochs=1)."
            )
        rules = evaluation.reduce, evaluation.weight
        self._totals_of_one = functools.partial(Totals, *rules, programs.scoring.forms)
        self._weight = evaluation.weight
        self._mesh = splitting.mesh
        self._stale = evaluation.stale
        self._first_rows: dict[str, int] | None = None
        self._fewest_batches = 0

    @classmethod
    def of(cls, evaluation: Evaluation, mesh: Mesh, jobs_batch_sharding: Any = None) -> Self:
        """With new programs. An evaluation that has no `batch_sharding` takes its job's."""
        own = evaluation.batch_sharding
        splitting = Splitting(mesh, jobs_batch_sharding if own is None else own)
        programs = EvalPrograms(
            evaluation.eval_fn,
            splitting,
            evaluation.reduce,
            evaluation.weight,
            requires_key=requires_key(evaluation.eval_fn),
        )
        return cls(evaluation, programs)

    def set_members(self, member_layout: MemberLayout | None) -> None:
        self._programs.member_layout = member_layout

    def rehearse(self, state: PyTree, constants: Mapping[str, PyTree]) -> None:
        """Compiles for the first batch, if a look at it is free, so that mistakes show now."""
        with joined(self._mesh) as peers:
            if all(peers.exchange(self._source.in_memory or self._held_out.batches is None)):
                signature = self._programs.signature(self._given(state, constants))
                first = self._first_layout(peers)
                self._prepare(signature, self._new_totals(), first)
                if first.unequal_rows:  # only another shape shows whether that matters
                    other = self._first_layout(peers, other_than=first)
                    self._programs.traced(signature, other)
                    self._require_one_weight(other)

    def first_program(self, state: PyTree, constants: Mapping[str, PyTree]) -> StepProgram:
        """For the first batch, not compiled. It needs only the shapes of the state."""
        with joined(self._mesh) as peers:
            signature = self._programs.signature(self._given(state, constants))
            return self._programs.traced(signature, self._first_layout(peers))

    def run(
        self,
        state: PyTree,
        constants: Mapping[str, PyTree],
        is_interrupted: Callable[[], bool] = lambda: False,
    ) -> Totals | MemberTotals:
        """Raises `Interrupted` on every process soon after `is_interrupted()` is true on any."""
        return self.run_on(self._given(state, constants), is_interrupted)

    def run_on(
        self, given: Constants, is_interrupted: Callable[[], bool] = lambda: False
    ) -> Totals | MemberTotals:
        """As `run`. `given` has the "state" and the "constants"."""
        programs = self._programs
        totals = self._new_totals()
        # The processes' reading threads meet apart from their main threads.
        with contextlib.closing(Peers(self._mesh)) as readers, joined(self._mesh) as peers:
            signature = programs.signature(given)
            runner = Runner(signature, given.as_arguments(), programs.cache)
            if signature.seed is not None:
                runner.load([], 0)  # it counts the batches, for their keys
            batches = _Iterable(functools.partial(self._batches, readers))
            stream = PrefetchedStream(Source(batches, self._splitting), programs.layouts)
            prepare = functools.partial(self._prepare, signature, totals)
            try:
                for run in programs.dispatcher.runs(runner, stream, prepare, peers, is_interrupted):
                    rows = run.metrics.pop(ROWS)
                    totals.add(run.metrics, rows)
            except Interrupted:
                stream.close(patience=0)
                raise
            finally:
                stream.close(patience=1)
        if totals.batches < self._fewest_batches:
            raise ValueError(
                f"`batches` gave {self._steps} batches before and {totals.batches} now, so it is "
                "used up. Pass a list, a dataset, or a function that makes a new iterator."
            )
        if totals.batches == self._steps:
            self._fewest_batches = totals.batches
        self._tell_of_zero_weight(totals)
        return totals

    def _tell_of_zero_weight(self, totals: Totals | MemberTotals) -> None:
        whose = ""
        if isinstance(totals, MemberTotals):
            members = totals.lacking_weight
            if not members:
                return
            whose = f" of {members_in_words(members)}"
        elif not totals.lacks_weight:
            return
        notice(
            "zero-weight",
            f"The weight {self._weight!r}{whose} adds up to 0 over the evaluation's "
            f"{totals.batches} batches, so the means are NaN. It must count a batch's examples: "
            "check the data and its mask.",
            once=bool(whose),
            about=self._weight,
            on_every_process=not self._mesh.is_multi_process,
        )

    def _new_totals(self) -> Totals | MemberTotals:
        member_layout = self._programs.member_layout
        if member_layout:
            return MemberTotals(self._totals_of_one, member_layout.population.alive)
        return self._totals_of_one()

    def _batches(self, peers: Peers) -> Generator[PyTree]:
        """This process's share of each batch, as `Ragged` where the devices cannot share it."""
        is_empty = True
        with contextlib.closing(self._held_out.read(self._source)) as own:
            check = ShareCheck(self._source.identify, FEWEST_ROWS_IN_COMMON)
            for batch in shares(own, self._splitting, peers, check):
                is_empty = False
                yield batch
        if is_empty:
            raise ValueError(
                "`batches` is empty, so there is nothing to evaluate. If it is an iterator or "
                "a generator, or reads from one, it may be used up: pass a list, a dataset, or "
                "a function that makes a new one, such as lambda done: make_batches()."
            )

    def _first_layout(self, peers: Peers, other_than: Layout | None = None) -> Layout:
        """That of the first batch with another, or of the last if none has."""
        with contextlib.closing(self._batches(peers)) as batches:
            for batch in batches:
                if (layout := self._programs.layouts.inspect(batch)[1]) is not other_than:
                    break
        return layout

    def _given(self, state: PyTree, constants: Mapping[str, PyTree]) -> Constants:
        keywords: dict[str, PyTree] = {"state": state, "constants": dict(constants)}
        if member_layout := self._programs.member_layout:
            skeleton, leaves = Skeleton.split(state)
            is_real = all(isinstance(leaf, jax.Array) for leaf in leaves)
            rows = member_layout.in_slots(leaves) if is_real else member_layout.slot_specs(leaves)
            keywords |= {"state": skeleton.fill(rows), "member_arrays": member_layout.arrays()}
        return Constants(keywords, self._mesh)

    def _prepare(
        self, signature: StepSignature, totals: Totals | MemberTotals, layout: Layout
    ) -> StepProgram:
        program = self._programs.compiled(signature, layout)
        self._require_one_weight(layout)
        refuse_stale_refs(program.traced.jaxpr, self._stale, "eval_fn")
        metrics = program.traced.metrics
        totals.expect({name: spec.shape for name, spec in metrics.items() if name != ROWS})
        return program

    def _require_one_weight(self, layout: Layout) -> None:
        by_rows = self._programs.by_rows[layout]
        if by_rows is not None:
            self._first_rows = self._first_rows or by_rows.rows
            by_rows.require_in_proportion(self._first_rows)


@dataclass(frozen=True)
class _Iterable:
    """Unlike an iterator, its iterators are closed by the thread that reads them."""

    make: Callable[[], Iterator[PyTree]]

    def __iter__(self) -> Iterator[PyTree]:
        return self.make()

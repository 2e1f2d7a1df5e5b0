"""`start_from`: a job that goes on from where another was."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, replace
from typing import Any, Literal

import jax
from etils import epath

from jaxhooks import checks, exact_json
from jaxhooks.checkpointing.adopting import as_parent, steps_done, stored_by_others
from jaxhooks.checkpointing.filling import Request, Stored
from jaxhooks.checkpointing.foreign_folders import ForeignCheckpoint, foreign_checkpoint
from jaxhooks.checkpointing.inheriting import CountHistory, Heir
from jaxhooks.checkpointing.loading import leaf_name
from jaxhooks.checkpointing.manifest import Address, Manifest, addresses, outline_of, read_record
from jaxhooks.checkpointing.reading import latest_checkpoint, read_newest
from jaxhooks.checkpointing.restoring import stored_in
from jaxhooks.cluster.peers import Peers
from jaxhooks.data.positions import Position, Sizes
from jaxhooks.devices.transfers import to_devices
from jaxhooks.engine.journal import Journal
from jaxhooks.engine.result import Result
from jaxhooks.log import logger
from jaxhooks.notices import notice
from jaxhooks.patterns import LeafChoice, Patterns
from jaxhooks.population.forking import (
    for_members,
    refuse_young_members,
    rows_in,
    with_changed_settings,
    with_fresh_members,
)
from jaxhooks.population.members import MemberConfig, Population, population_in
from jaxhooks.population.parentage import Parentage, checked_parents
from jaxhooks.programs.snapshots import Record, Snapshot
from jaxhooks.programs.state import InitialState
from jaxhooks.protocol.hook import Settings
from jaxhooks.refs import values_of
from jaxhooks.trees import PyTree, Skeleton, spec_of
from jaxhooks.workdir.paths import PathLike, resolve_file


@dataclass(frozen=True)
class Fork:
    """For `start_from`: a step of another job, whose files are only read.

    The fork's history begins where it was forked. It is refused if `steps` is below that, or if it
    has other batches that end by the parent's place. With `data="restart"`, its epochs and the
    number that a function of the batches done gets count from the fork. A rollback may return to a
    recovery save that it began from, where its parent would go further back.

    In the optimizer's state:

    - A hyperparameter of `optax.inject_hyperparams` takes the fork's initial value, if that differs
      from the parent's initial value.
    - A new schedule's count starts at the number of updates done, without skipped and accumulating
      steps, or at 0 if `reset` names it. A learning rate schedule that is already 0 for good is an
      error.
    - Under Adam and its kin, `make_step` updates a new, unfrozen or reset weight as if its
      optimizer had begun at the fork. Your own step gets an error with the `reset` to write, also
      at a later start within about 3,300 updates. The age of such late moments is not in the state,
      so go on from the result, and not its `state`.
    - Adam's count starts at 0 if all its moments are new. If it is reset, so are they.
    - A new copy of the weights, such as `ema`, starts from the fork's weights. In a state of your
      own that is a tree that starts equal to `params` or `model`, and if it is all zeros has a name
      such as `ema`, `average` or `target`. Without such names, it is a new top-level part that
      equals one inherited part, and holds more than scalars, zeros and ones.

    A member gets its parent's state, scores and early-stopping record, and the fork's settings. A
    failed parent is an error. A fresh member gets what the builder makes, with counts at 0, and the
    batches of the fork's step. A parent's leaf replaces what the builder makes of a setting, unless
    it is an injected hyperparameter or `reset` names it. A fork is refused if two members of one
    parent differ and yet would train alike, if a member has counted fewer updates than when late
    moments began, or if members change places and a hook of yours has saved an entry for each.

    Without `members`, those with new settings take the parents that are left: by the settings that
    are still the same, and then in order. A doubtful match, as of `rate=[1, 10, 100]` with `[0.1,
    1, 10]`, is refused. Those that had failed or stopped stay so. A setting that is given as the
    parent's was keeps what the parent has made of it.

    Args:
        source: that job's workdir, or its result. Or what another program has saved: a checkpoint
            of Orbax's, a file of `flax.serialization`, or a folder of steps of either.
        step: one of the source's. By default the newest. For another program's single checkpoint,
            the number of steps done, which is needed unless its name gives that.
        reset: leaves that keep their initial values: regular expressions, searched for in names
            such as `opt_state/0/mu/w`, or a function from a name to a bool. A weight's moments
            and average are reset with it.
        data: "continue" goes on at the parent's place in the data. "restart" keeps the step, and
            reads this job's batches from their beginning.
        members: for each of this job's members, the index of its parent, or None for a fresh one.
            One that had stopped trains on. A lone job counts as the one member 0. By default,
            members are matched by their settings, or else by position.

    Examples:
        >>> def adding(amount):
        ...     return lambda total, batch: (total + amount, {"loss": 0.0})
        >>> parent = jh.train(adding(1), 0, None, steps=5, workdir="parent")
        >>> int(jh.train(adding(10), 0, None, steps=7, start_from=jh.Fork("parent")).state)
        25
    """

    source: PathLike | Result
    step: int | None = None
    reset: Patterns = ()
    _: KW_ONLY
    data: Literal["continue", "restart"] = "continue"
    members: Sequence[int | None] | None = None

    def __post_init__(self) -> None:
        LeafChoice("reset", self.reset)
        checks.one_of("data", self.data, ("continue", "restart"))
        if self.members is not None:
            object.__setattr__(self, "members", checked_parents(self.members))
        if self.step is not None:
            object.__setattr__(self, "step", checks.whole_number("step", self.step, minimum=0))
        if not isinstance(self.source, Result):
            resolve_file(self.source, "source")
        elif self.step not in (None, self.source.step):
            raise ValueError(
                f"step is {self.step}, but the result has only step {self.source.step}. "
                "For an earlier one, fork its workdir."
            )


def fork_of(start_from: object, workdir: epath.Path | None) -> Fork | None:
    """From `train`'s argument, for the job in `workdir`."""
    fork = Fork(start_from) if isinstance(start_from, Result) else start_from
    if not isinstance(fork, Fork | None):
        raise TypeError(
            f"start_from must be a job's result or a jh.Fork, but is {start_from!r:.80}. For a "
            "workdir, write jh.Fork(workdir). To start from weights alone, give them as the state."
        )
    if fork is None or isinstance(fork.source, Result):
        return fork
    if resolve_file(fork.source, "source") == workdir:
        is_resume = fork.step is None or fork.step == latest_checkpoint(fork.source)
        if not is_resume or fork.reset or fork.data != "continue" or fork.members:
            raise ValueError(
                f"start_from forks {workdir}, which is this job's own workdir. The job would "
                "resume there, and ignore the fork's step, reset, data and members. Give it a new "
                "workdir, or to resume it, leave start_from out."
            )
        notice(
            "fork-of-itself",
            f"start_from forks {workdir}, which is this job's own workdir, so the job resumes "
            "there as usual. To fork it, give this job a new workdir.",
        )
        return None
    return fork


def read_parent(fork: Fork, initial: InitialState, peers: Peers, settings: Settings) -> Snapshot:
    """The parent's step, with leaves in the form and the places of `initial`."""
    parent, step = fork.source, fork.step

    def inherit(snapshot: Snapshot, arrays: Stored) -> Snapshot:
        if fork.data == "restart":
            beginning = asdict(Position(first_step=snapshot.step))
            snapshot = replace(snapshot, record=snapshot.record | {"data": [beginning]})
        with jax.transfer_guard("allow"):
            return _inherited(snapshot, arrays, initial, fork, settings)

    def load(folder: epath.Path, manifest: Manifest) -> Snapshot:
        record = read_record(folder, manifest.names.record)
        arrays = replace(stored_in(folder, manifest), name=f"step {manifest.step} of {parent}")
        return inherit(Snapshot.of_checkpoint(manifest.step, [], record), arrays)

    if isinstance(parent, Result):
        return inherit(*_of_result(parent, peers.count))
    found = foreign_checkpoint(resolve_file(parent, "source"), step)
    if found:
        like = initial.skeleton.fill(initial.specs)
        return inherit(*_of_other_program(found, step, like, peers))
    if step is None and peers.count > 1:  # the parent may be saving meanwhile
        step = peers.exchange(latest_checkpoint(parent) if peers.is_chief else None)[0]
    try:
        return read_newest(parent, step, load)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"start_from: {error}".replace(", or give wait_secs", "")) from None


def _of_other_program(
    found: ForeignCheckpoint, step: int | None, like: PyTree, peers: Peers
) -> tuple[Snapshot, Stored]:
    """The snapshot has no leaves. It is that of a job with no hooks, and a batch for each step."""
    if peers.count > 1:  # the program may be saving meanwhile
        path, named = peers.exchange([str(found.path), found.step])[0]
        found = found._replace(path=epath.Path(path), step=named)
    stored = stored_by_others(found.path)
    step = steps_done(found, stored, step)
    positions = [asdict(Position(step, sizes=Sizes()))] * peers.count
    record: Record = {"data": positions, "hooks": {}, "pauses": {}, "metrics": {}, "unwatched": []}
    snapshot = replace(Snapshot.of_checkpoint(step, [], record), is_adopted=True)
    return snapshot, as_parent(stored, like)


def _of_result(result: Result, processes: int) -> tuple[Snapshot, Stored]:
    """The snapshot has no leaves."""
    record = result._record
    if isinstance(record, str):
        raise ValueError(f"start_from cannot go on from this result: {record}")
    state = values_of(result.state)
    leaves = Skeleton.split(state)[1]
    arrays = {at: leaves[index] for at, index in addresses(outline_of(state)).items()}
    if any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in leaves):
        raise ValueError(
            "The state of start_from's result was deleted, as an array is when it is donated. "
            "Give a jitted function a copy of it, or fork the job's workdir."
        )

    def read(request: Request) -> Iterator[tuple[Address, Any]]:
        for at, sharding in request.items():
            if sharding is None:  # only to be compared
                yield at, arrays[at]
            else:
                yield at, to_devices(arrays[at], spec_of(arrays[at], sharding), copy=True)

    specs = {address: spec_of(array) for address, array in arrays.items()}
    stored = Stored(f"step {result.step} of a result", "parent", specs, read, holds_keys=True)
    record = record | {"data": record["data"] * processes}  # each has its own position
    snapshot = Snapshot.of_checkpoint(result.step, [], record)
    return replace(snapshot, metrics=dict(result.metrics)), stored


def _inherited(
    parent: Snapshot, arrays: Stored, initial: InitialState, fork: Fork, settings: Settings
) -> Snapshot:
    """The fork's first snapshot. `arrays` has the parent's leaves."""
    population = population_in(parent.record)
    members = settings.members or ()
    parentage = Parentage.of(members, population, fork.members)
    if parentage.is_chosen or not parentage.keeps_places:
        parent = for_members(parent, parentage, settings.hooks)
    if not parentage.keeps_places:
        arrays = rows_in(arrays, parentage, settings.mesh)
    if members and population and population.lineages:
        parent = with_changed_settings(parent, population, members, parentage)
    record = parent.record
    # An older record lacks the initial values, which the members' settings may have made.
    is_retuned = _is_retuned(members, population, parentage)
    has_new_settings = is_retuned and record["hyperparameters"] is None

    like, journal = initial.skeleton.fill(initial.specs), Journal.from_json(record["course"])
    heir = Heir(like, initial.build_only, arrays, fork.reset, has_new_settings=has_new_settings)
    if parent.is_adopted:
        heir.require_all_leaves()
    updates = parent.step - _skipped_updates(record["hooks"])
    found = heir.take(CountHistory(updates, journal.uncounted, journal.born_at))
    leaves = with_fresh_members(found.leaves, parentage, initial)
    if found.history.born_at and (members or parentage.is_chosen):
        named = {leaf_name(at): leaves[index] for at, index in addresses(outline_of(like)).items()}
        refuse_young_members(found.history.born_at, named, record["members"], parentage)
    if jax.process_index() == 0:
        logger.info("%s", found.summary)

    ages = {"uncounted": found.history.uncounted, "born_at": found.history.born_at}
    record = record | {"course": {"forked_at": parent.step, **ages}}
    if not found.has_same_model:
        record["metrics"] = {}
    if members and found.has_reset_model:  # or a stopped member would keep its score for good
        record["members"] = record["members"] | {"latest": {}}
    return Snapshot(
        parent.step,
        lambda: leaves,
        parent.metrics if found.has_same_model else {},
        record=record,
        new_schedules=found.new_schedules,
        is_adopted=parent.is_adopted,
        parents=parentage.parents,
        overwritten=found.overwritten,
        settings_to_set=parent.settings_to_set,
    )


def _is_retuned(
    members: Sequence[MemberConfig], parent: Population | None, parentage: Parentage
) -> bool:
    """Whether some member has other settings than its parent. A lone job has none."""
    own = members or [{}]
    theirs = parentage.by_heir(dict(enumerate(parent.configs if parent else [{}])))
    return any(own[heir] != config for heir, config in theirs.items())


def _skipped_updates(hook_states: Mapping[str, exact_json.Json]) -> int:
    """As the hook that has had them skipped has counted them."""
    states = [state for state in hook_states.values() if isinstance(state, dict)]
    return max((state["skips"] for state in states if "skips_in_a_row" in state), default=0)

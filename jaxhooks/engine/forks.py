"""`start_from`: a job that goes on from where another was."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, replace
from typing import Any, Literal

import jax
import numpy as np
from etils import epath
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxhooks import checks, exact_json
from jaxhooks.checkpointing.filling import Request, Stored
from jaxhooks.checkpointing.inheriting import CountHistory, Heir
from jaxhooks.checkpointing.manifest import Address, Manifest, addresses, outline_of, read_record
from jaxhooks.checkpointing.reading import latest_checkpoint, read_newest
from jaxhooks.checkpointing.restoring import stored_in
from jaxhooks.checkpointing.scores import ExtremeScores
from jaxhooks.cluster.peers import Peers
from jaxhooks.data.positions import Position
from jaxhooks.devices.transfers import moving_data, to_devices
from jaxhooks.engine.course import Course
from jaxhooks.engine.fates import Fates
from jaxhooks.engine.hook_set import states_for_members
from jaxhooks.engine.records import Record, Snapshot
from jaxhooks.engine.result import Result
from jaxhooks.lineage import parents_of, rows_of
from jaxhooks.log import logger
from jaxhooks.members import Population, is_per_member, population_in
from jaxhooks.patterns import LeafChoice, Patterns
from jaxhooks.programs import hyperparameters
from jaxhooks.programs.state import InitialState
from jaxhooks.protocol.hook import Settings
from jaxhooks.refs import values_of
from jaxhooks.trees import Skeleton, spec_of
from jaxhooks.workdir.paths import PathLike, resolve_path


@dataclass(frozen=True)
class Fork:
    """For `start_from`: a step of another job, whose workdir is only read.

    Args:
        workdir: that job's, or its result.
        step: one of `jh.checkpoints(workdir)`. By default the newest.
        reset: leaves that keep their initial values: regular expressions, searched for in names
            such as `opt_state/0/mu/w`, or a function from a name to a bool. A weight's moments
            and average are reset with it.
        data: "continue" goes on at the parent's place in the data. "restart" keeps the step, and
            reads this job's batches from their beginning.

    Examples:
        >>> def adding(amount):
        ...     return lambda total, batch: (total + amount, {"loss": 0.0})
        >>> parent = jh.train(adding(1), 0, None, steps=5, workdir="parent")
        >>> int(jh.train(adding(10), 0, None, steps=7, start_from=jh.Fork("parent")).state)
        25
    """

    workdir: PathLike | Result
    step: int | None = None
    reset: Patterns = ()
    _: KW_ONLY
    data: Literal["continue", "restart"] = "continue"

    def __post_init__(self) -> None:
        LeafChoice("reset", self.reset)
        checks.one_of("data", self.data, ("continue", "restart"))
        if self.step is not None:
            checks.whole_number("step", self.step, minimum=0)
        if not isinstance(self.workdir, Result):
            resolve_path(self.workdir)
        elif self.step not in (None, self.workdir.step):
            raise ValueError(
                f"step is {self.step}, but the result has only step {self.workdir.step}. "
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
    if fork and not isinstance(fork.workdir, Result) and resolve_path(fork.workdir) == workdir:
        is_resume = fork.step is None or fork.step == latest_checkpoint(fork.workdir)
        if not is_resume or fork.reset or fork.data != "continue":
            raise ValueError(
                f"start_from forks {workdir}, which is this job's own workdir. The job would "
                "resume there, and ignore the fork's step, reset and data. Give it a new "
                "workdir, or to resume it, leave start_from out."
            )
        logger.warning(
            "start_from forks %s, which is this job's own workdir, so the job resumes there as "
            "usual. To fork it, give this job a new workdir.",
            workdir,
        )
        return None
    return fork


def take_over(fork: Fork, initial: InitialState, peers: Peers, settings: Settings) -> Snapshot:
    """The parent's step, with leaves in the form and the places of `initial`."""
    parent, step = fork.workdir, fork.step

    def inherit(snapshot: Snapshot, arrays: Stored) -> Snapshot:
        if fork.data == "restart":
            beginning = asdict(Position(first_step=snapshot.step))
            snapshot = replace(snapshot, record=replace(snapshot.record, data=[beginning]))
        with jax.transfer_guard("allow"):
            return _inherited(snapshot, arrays, initial, fork.reset, settings)

    def load(folder: epath.Path, manifest: Manifest) -> Snapshot:
        record = Record(**read_record(folder, manifest.names.record))
        arrays = replace(stored_in(folder, manifest), name=f"step {manifest.step} of {parent}")
        return inherit(Snapshot.of(manifest.step, [], record), arrays)

    if isinstance(parent, Result):
        return inherit(*_of_result(parent, peers.count))
    if step is None and peers.count > 1:  # the parent may be saving meanwhile
        step = peers.exchange(latest_checkpoint(parent) if peers.is_chief else None)[0]
    try:
        return read_newest(parent, step, load)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"start_from: {error}".replace(", or give wait_secs", "")) from None


def _of_result(result: Result, processes: int) -> tuple[Snapshot, Stored]:
    """The snapshot has no leaves."""
    record = result._ending.record if result._ending else "no job has returned it"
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
    record = replace(record, data=record.data * processes)  # each has its own position
    return Snapshot(result.step, [], dict(result.metrics), record), stored


def _inherited(
    parent: Snapshot, arrays: Stored, initial: InitialState, reset: Patterns, settings: Settings
) -> Snapshot:
    """The fork's first snapshot. `arrays` has the parent's leaves."""
    population, members = population_in(vars(parent.record)), settings.members or ()
    configs = population.configs if population else ()
    parents = parents_of(members, configs)
    if population and parents != [*range(len(population))]:
        parent = _for_members(parent, population, parents, settings)
        arrays = _rows_in(arrays, parents, len(population), initial.specs[0].sharding.mesh)
    record = parent.record
    # An older record lacks the initial values, which the members' settings may have made.
    is_retuned = any(members[heir] != configs[place] for heir, place in enumerate(parents))
    has_new_settings = is_retuned and record.hyperparameters is None

    like, course = initial.skeleton.fill(initial.specs), Course.from_json(record.course)
    heir = Heir(like, initial.build_only, arrays, reset, has_new_settings=has_new_settings)
    updates = parent.step - _skipped_updates(record.hooks)
    found = heir.take(CountHistory(updates, course.uncounted, course.born_at))
    if jax.process_index() == 0:
        logger.info("%s", found.summary)

    course = Course(parent.step, uncounted=found.history.uncounted, born_at=found.history.born_at)
    record, metrics = replace(record, course=course.to_json()), parent.metrics
    if not found.has_same_model:
        record, metrics = replace(record, metrics={}), {}
    if population and found.has_reset_model:  # or a stopped member would keep its score for good
        record = replace(record, members=record.members | {"latest": {}})
    return Snapshot(parent.step, found.leaves, metrics, record, found.new_schedules)


def _skipped_updates(hook_states: Mapping[str, exact_json.Json]) -> int:
    """As the hook that has had them skipped has counted them."""
    states = [state for state in hook_states.values() if isinstance(state, dict)]
    return max((state["skips"] for state in states if "skips_in_a_row" in state), default=0)


def _for_members(
    parent: Snapshot, population: Population, parents: Sequence[int], settings: Settings
) -> Snapshot:
    """All that the parent knows of its members, but for their leaves, in the fork's order."""
    if population.failed_at.keys() >= {*parents}:
        raise ValueError(
            f"The fork's members have the settings of the parent's members {sorted(parents)}, "
            "which have all failed. Fork an earlier step, or other members."
        )
    record, count = parent.record, len(population)
    scores = ExtremeScores.from_json(record.scores)
    scores.keep_members(parents)
    record = replace(
        record,
        hooks=states_for_members(settings.hooks, record.hooks, parents, count),
        members=Fates.for_members(record.members, parents),
        scores=scores.to_json(),
        hyperparameters=hyperparameters.for_members(record.hyperparameters, parents),
    )
    metrics = {
        name: rows_of(value, parents) if is_per_member(value, count) else value
        for name, value in parent.metrics.items()
    }
    return replace(parent, metrics=metrics, record=record)


def _rows_in(arrays: Stored, parents: Sequence[int], count: int, mesh: Mesh) -> Stored:
    """Those rows of arrays that have one for each of `count` members."""
    split = PartitionSpec() if count % mesh.size else PartitionSpec(mesh.axis_names)

    def read(request: Request) -> Iterator[tuple[Address, Any]]:
        for address, leaf in arrays.read(dict.fromkeys(request, NamedSharding(mesh, split))):
            with moving_data():
                rows = jax.jit(_take, out_shardings=request[address])(leaf, np.array(parents))
            yield address, rows

    def resized(spec: Any) -> Any:
        shape = (len(parents), *spec.shape[1:])
        is_struct = isinstance(spec, jax.ShapeDtypeStruct)
        return spec.update(shape=shape) if is_struct else replace(spec, shape=shape)

    return replace(arrays, specs={at: resized(x) for at, x in arrays.specs.items()}, read=read)


def _take(leaf: jax.Array, rows: jax.Array) -> jax.Array:
    return leaf[rows]

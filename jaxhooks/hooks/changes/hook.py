"""Tells a resumed job what has changed, and refuses a finished one with another program.

The notice gives up to 50 settings of a config, and the first four scalars. Of an array over 4 MiB,
256 sampled pieces are read. Weights that are drawn anew for each start are reported once. Other
values in the data do not make a checkpoint one to keep. A checkpoint with no description gives no
notice, and a finished job's program is not compared if a loader gives it batches of the user's
class.
"""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxhooks import exact_json
from jaxhooks.config import flattened
from jaxhooks.data.blocks import Block
from jaxhooks.data.epochs import Epochs
from jaxhooks.data.layouts import Layout
from jaxhooks.devices.mesh import data_axis
from jaxhooks.engine.job import InternalHook, Job
from jaxhooks.escaping import printable
from jaxhooks.hooks.changes import differences
from jaxhooks.hooks.changes.description import (
    BatchForm,
    Description,
    StateDigests,
    StepDigest,
    describe_constants,
    describe_data,
    given_constants,
    settings_of,
)
from jaxhooks.hooks.changes.differences import NoticeLine
from jaxhooks.jaxprs.fingerprints import is_number
from jaxhooks.notices import notice
from jaxhooks.programs.digests import LeafDigests
from jaxhooks.programs.runner import Runner
from jaxhooks.programs.snapshots import Snapshot
from jaxhooks.programs.state import InitialState
from jaxhooks.programs.tracing import TracedStep
from jaxhooks.trees import Skeleton, TreeDef

_KEPT_CHANGES = 5


class ChangesHook(InternalHook):
    """Describes a job for its checkpoints, and gives one notice of how the last start differed.

    The notice waits for the step's first trace, or for the stop if there is none. Until then
    checkpoints get the last start's description.
    """

    def __init__(self) -> None:
        self._comparison: _Comparison | None = None

    def after_load(self, job: Job, initial: InitialState, snapshot: Snapshot | None) -> None:
        if job.settings.workdir is None:
            return
        saved = snapshot.record["job"] if snapshot and not job.is_fork else None
        self._comparison = _Comparison(job, initial, Description.from_json(saved))
        job.describe(saved)
        job.checkpointer.protect(self._comparison.changed_at)

    def while_compiling(self, job: Job, traced: TracedStep, block: Block) -> None:
        if self._comparison:
            description = self._comparison.on_trace(traced, block)
            job.describe(description.to_json())
            job.checkpointer.protect(description.changed_at)

    def on_idle_start(self, job: Job) -> None:
        if self._comparison and not job.is_fork:
            self._comparison.on_idle_start(job.last_step)

    def close(self) -> None:
        self._comparison = None


class _Comparison:
    """This start against the `last`, which a fresh job, a fork and an old checkpoint lack.

    Every process does the same work on the devices, all of it when this is made.
    """

    def __init__(self, job: Job, initial: InitialState, last: Description | None) -> None:
        runner = job.runner
        self._blueprint = job.stepper.blueprint
        self._signature = job.initial_signature
        self._hyperparameters = job.hyperparameters
        self._peers = job.peers
        self._batches = self._blueprint.source and self._blueprint.source.given
        self._last = last
        self._differing: set[str] = set()  # the parts of the initial state
        self._waiting: tuple[Runner, LeafDigests] | None = None  # until the comparison
        is_built = not job.is_resumed
        with _undisturbed():
            data = describe_data(self._batches, self._peers.count)
            config = self._blueprint.settings.config
            last_config = self._last.config if self._last else None
            config = last_config if config is None else flattened(config)
            now = Description(self._blueprint.settings.seed, {}, data, config=config)
            now = replace(now, has_one_program=not job.has_checkpoint)
            if is_built and isinstance(initial.origin, list):
                self._now = replace(
                    now, initial=StateDigests.of_leaves(runner.leaves, self._signature)
                )
            else:
                self._now = self._with_state(now, initial, runner)
            constants = Skeleton.split(runner.constants())[1]
            specs = [*given_constants(self._signature).values()]
            self._waiting = runner, LeafDigests(constants, specs)

    @property
    def changed_at(self) -> list[int]:
        return self._last.changed_at if self._last else []

    def on_trace(self, traced: TracedStep, block: Block) -> Description:
        """The step was traced for the batches of `block`. Returns this start's description."""
        if self._waiting:
            self._compare(traced, block)
        else:
            self._now = replace(self._now, has_many_forms=True)
        return self._now

    def on_idle_start(self, last_step: int | None) -> None:
        """The job has no step left to take. Raises if its model is not what this program trains.

        The description that a checkpoint gets stays that of the start that has trained it.
        """
        last = self._last
        if not (self._waiting and last):
            return
        runner, now = self._finish_description(None)
        traced = self._traced_for(last.batch, None, runner.step) if last.batch else None
        with _undisturbed():
            now = replace(now, step=StepDigest.of(traced) if traced else None)
            found = self._differences(last, now, runner, differences.of_data(last.data, now.data))
            if not (found and self._peers.is_chief):  # the description is the chief's
                return
            is_another = self._trains_another_model(last, now, traced)
        facts = "\n".join(f"  {printable(difference.fact)}" for difference in found)
        if is_another and not _may_be_an_earlier_stage(last, runner.step, last_step):
            raise ValueError(
                f"The job in {self._blueprint.settings.workdir} has already stopped at step "
                f"{runner.step}, so this start would take no step and return a model that another "
                f"program has trained:\n{facts}\nTo train this program, use a new workdir. To go "
                "on from that model, give the job more steps. To read it, use jh.restore."
            )
        notice(
            "changed-job",
            f"This job takes no step after step {runner.step}, but differs from its last start:\n"
            f"{facts}\nThe workdir records none of that. To train it from the beginning, use a "
            "new workdir.",
        )

    # The initial state

    def _with_state(self, now: Description, initial: InitialState, runner: Runner) -> Description:
        signature, last = self._signature, self._last
        given = StateDigests.of_initial(initial, signature)
        if last:
            now = replace(now, initial=last.initial, handed_back=last.handed_back)
        if given is None:
            return now
        is_known = given in (now.initial, now.handed_back)
        restored = None
        # Processes may have been given different values, and none may skip a collective.
        if isinstance(initial.origin, list) and (not is_known or self._peers.count > 1):
            restored = StateDigests.of_leaves(runner.leaves, signature)
        if is_known:
            return now
        if given == restored:
            return replace(now, handed_back=given)
        if last and last.initial:
            self._differing = given.differing(last.initial)
            if restored:
                self._differing &= given.differing(restored)
        self._differing = {name for name in self._differing if not self._hyperparameters.has(name)}
        is_redrawn = not self._differing.isdisjoint(given.arrays)
        if last and last.is_redrawn:  # twice in a row: they are drawn at random for each start
            self._differing -= given.arrays.keys()
        return replace(now, initial=given, handed_back=None, is_redrawn=is_redrawn)

    def _state_lines(
        self, last: Description, now: Description, runner: Runner
    ) -> Iterator[NoticeLine]:
        if self._differing and last.initial and now.initial:
            # Read only now, as a hook may have set them meanwhile.
            indices = settings_of(self._signature)
            leaves = [runner.leaves[index] for index in indices.values()]
            specs = [self._signature.specs[index] for index in indices.values()]
            in_use = dict(zip(indices, LeafDigests(leaves, specs).result(), strict=True))
            yield from differences.of_state(last.initial, now.initial, self._differing, in_use)

    # The comparison

    def _finish_description(self, traced: TracedStep | None) -> tuple[Runner, Description]:
        assert self._waiting
        runner, constants = self._waiting
        self._waiting = None
        with _undisturbed():
            digests = describe_constants(constants.result(), self._signature)
            now = replace(self._now, constants=digests)
            if traced:
                now = replace(now, batch=BatchForm.of(traced.layout), step=StepDigest.of(traced))
        return runner, now

    def _compare(self, traced: TracedStep, block: Block) -> None:
        runner, now = self._finish_description(traced)
        if self._last:
            now = self._tell(self._last, now, runner, block)
        self._now = now

    def _tell(
        self, last: Description, now: Description, runner: Runner, block: Block
    ) -> Description:
        """Gives the notice. Returns `now`, with what still holds of `last`."""
        assert now.batch
        data = [*differences.of_data(last.data, now.data)]
        step = now.step
        has_many_forms = last.has_many_forms
        if last.batch and not now.batch.equals(last.batch):
            traced = self._traced_for(last.batch, block, runner.step)
            with _undisturbed():
                step = StepDigest.of(traced) if traced else None
            if not data and _is_other_data(last, now, block):
                data = [*differences.of_batches(last.batch, now.batch)]
            has_many_forms = not data
        with _undisturbed():
            found = self._differences(last, replace(now, step=step), runner, data)
        if found:
            lines = "\n".join(printable(f"  {each.fact} {each.outcome}") for each in found)
            notice(
                "changed-job",
                f"This job resumes from step {runner.step}, but differs from its last start:\n"
                f"{lines}\nTo train it from the beginning, use a new workdir.",
            )
        changed_at = last.changed_at
        is_known_alike = bool(last.step and step and last.step.is_comparable(step))
        if any(each.changes_training for each in found):
            changed_at = [*(old for old in changed_at if old < runner.step), runner.step]
            is_known_alike = False
        return replace(
            now,
            has_many_forms=has_many_forms,
            changed_at=changed_at[-_KEPT_CHANGES:],
            has_one_program=last.has_one_program and is_known_alike,
        )

    def _differences(
        self, last: Description, now: Description, runner: Runner, data: Iterable[NoticeLine]
    ) -> list[NoticeLine]:
        return [
            *differences.of_config(last.config, now.config),
            *(differences.of_step(last.step, now.step) if last.step and now.step else ()),
            *differences.of_seed(last.seed, now.seed),
            *differences.of_hyperparameters(self._hyperparameters.changed),
            *self._state_lines(last, now, runner),
            *differences.of_constants(last.constants, now.constants),
            *data,
        ]

    def _trains_another_model(
        self, last: Description, now: Description, traced: TracedStep | None
    ) -> bool:
        """Only if that is certain: a restart of an unchanged program must never be refused."""
        if last.seed != now.seed:
            return True
        if not (traced and last.step and now.step and last.step.is_traced_like(now.step)):
            return False
        if any(last.data.get(part) != now.data.get(part) for part in ("arrays", "first")):
            return False  # the data may be drawn anew, and the step may close over its statistics
        has_own_sharding = self._blueprint.settings.batch_sharding is not None
        if has_own_sharding and self._signature.mesh.explicit_axes:
            return False  # `_traced_for` has given the step batches of the default sharding
        if last.step.trains_unlike(now.step) or self._hyperparameters.changed:
            return True
        # An array may have been drawn or computed anew, but a number is a setting.
        numbers = [
            name
            for name, value in now.constants.items()
            if is_number(value) and last.constants.get(name, value) != value
        ]
        return bool(numbers) and StepDigest.of(traced, numbers).state != now.step.state

    def _traced_for(self, form: BatchForm, block: Block | None, step: int) -> TracedStep | None:
        """Today's program for the last start's batches, since it depends on their shapes."""
        mesh = self._signature.mesh
        axis = data_axis(mesh)
        split = PartitionSpec(axis) if axis in mesh.explicit_axes else PartitionSpec()
        # The step may well refuse batches that it is no longer given.
        with contextlib.suppress(Exception):
            treedef = self._structure_of(form, block)
            if treedef is not None and form.leaves is not None:
                specs = tuple(
                    jax.ShapeDtypeStruct(
                        shape,
                        jnp.dtype(dtype),
                        sharding=NamedSharding(mesh, split if shape else PartitionSpec()),
                    )
                    for dtype, shape in form.leaves
                )
                layout = Layout(form.text, treedef, specs, 1, 0, 0, not mesh.is_multi_process)
                if BatchForm.of(layout).equals(form):
                    traced, _ = self._blueprint.trace(layout, step + (block is not None))
                    return traced
        return None

    def _structure_of(self, form: BatchForm, block: Block | None) -> TreeDef | None:
        if form.structure is not None:
            return jax.tree.structure(exact_json.decode(form.structure)[0])
        if block is not None:
            return block.layout.treedef
        if isinstance(self._batches, list | tuple):
            return jax.tree.structure(self._batches[0])
        return self._batches.treedef if isinstance(self._batches, Epochs) else None


def _may_be_an_earlier_stage(last: Description, step: int, last_step: int | None) -> bool:
    """Whether a start that takes no step at `step` may be one that the job has gone on from.

    A script may train one workdir in stages, each with its own program. When it is restarted, the
    stages that are done must return, though the newest checkpoint describes a later one.
    """
    if last.has_one_program:
        return False
    return last_step != step or step in last.changed_at


def _is_other_data(last: Description, now: Description, block: Block) -> bool:
    """Whether a new form of batch is a change, and not the next of a loader that has many."""
    assert last.batch and now.batch
    if last.data and last.data.keys() == now.data.keys():  # they were compared themselves
        return False
    if last.has_many_forms or block.start < 2:
        return False
    if last.batch.kind != now.batch.kind or not (last.batch.leaves and now.batch.leaves):
        return True
    pairs = zip(last.batch.leaves, now.batch.leaves, strict=True)
    is_short = all(new[:1] <= old[:1] and new[1:] == old[1:] for (_, old), (_, new) in pairs)
    return not is_short or block.end - block.start > 1  # an epoch's last batch comes alone


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """By the caller's mesh and transfer guard."""
    with jax.set_mesh(None), jax.transfer_guard("allow"):
        yield

"""Has a resumed job compile its step while a large checkpoint is read.

That is done if each process reads 512 MiB or more, and the step is then traced twice. It is not if
hooks feed the step, if batches have classes of the user's, or on the GPUs of several processes.
"""

import contextlib

import jax

from jaxhooks.engine.hook_set import guards_of
from jaxhooks.engine.job import InternalHook, Job
from jaxhooks.hooks.changes.description import Description
from jaxhooks.programs.snapshots import Record
from jaxhooks.trees import total_bytes

LEAST_BYTES = 512 << 20  # of each process. A shorter read would not repay the further trace.


class CompileAheadHook(InternalHook):
    """Guesses that the first batch has the form of the last start's.

    No hook may begin, and no batch be read, until the checkpoint is known to be sound. So the step
    is traced again afterwards, and the program is used only if that trace is the same.
    """

    def before_read(self, job: Job, record: Record) -> None:
        blueprint, signature = job.stepper.blueprint, job.runner.signature
        is_large = total_bytes(signature.specs) >= LEAST_BYTES * job.peers.count
        # GPUs share the work of a compilation, so their processes must first agree to make one.
        needs_agreement = job.peers.count > 1 and jax.default_backend() == "gpu"
        if not is_large or needs_agreement or job.stepper.has_head_start:
            return
        if job.hooks.overriding["feed"] or record["unwatched"]:
            return
        with contextlib.suppress(Exception):  # if it is the step's own, the real trace raises it
            last = Description.from_json(record.get("job"))
            layout = last and last.batch and last.batch.layout_on(signature.mesh)
            if layout:
                traced, strategy = blueprint.trace(layout, step=1)
                guards = guards_of(job.settings.hooks, traced.metrics, ())
                job.stepper.compile_ahead(blueprint.program(traced, strategy, guards))

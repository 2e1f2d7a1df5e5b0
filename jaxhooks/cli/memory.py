"""What a job takes of each device's memory at its peak, from its compiled programs."""

from collections.abc import Mapping
from typing import Any

import jax

from jaxhooks.cli.dry_run import CheckedJob
from jaxhooks.engine.timeline import bytes_of_copies
from jaxhooks.jaxprs.cost import working_bytes
from jaxhooks.programs.program import StepProgram
from jaxhooks.trees import bytes_a_device, total_bytes


def peak_parts(
    job: CheckedJob, compiled: Mapping[StepProgram, jax.stages.Compiled]
) -> dict[str, int]:
    """In bytes, by what they are for. Programs take turns, so only the hungriest counts."""
    analyses: dict[StepProgram, Any] = {p: c.memory_analysis() for p, c in compiled.items()}
    signature, gatherer = job.blueprint.signature, job.blueprint.gatherer

    def working(program: StepProgram) -> int:
        batches = 0 if program is job.step else bytes_a_device(program.layout.block_specs)
        return batches + working_bytes(compiled[program])

    # The compiler knows how arrays are padded, but leaves out those that the step does not use.
    held = bytes_a_device(
        [*signature.specs, *signature.constant_specs, *job.step.layout.block_specs]
    )
    held = max(held, analyses[job.step].argument_size_in_bytes)
    programs = {"step": job.step, **job.evaluations}
    hungriest = max(programs, key=lambda name: working(programs[name]))
    parts = {
        "the state, the constants and a block of batches": held,
        f"the working memory of the {hungriest}": working(programs[hungriest]),
        "code": sum(memory.generated_code_size_in_bytes for memory in analyses.values()),
        "the state as you gave it, on the first device, if you keep it": total_bytes(job.given),
        "copies of the state to replay from": bytes_of_copies(
            looks_back=job.looks_back, signature=signature
        )
        * job.may_replay,
        "the arrays of jh.epochs": gatherer.device_bytes if gatherer else 0,
    }
    return {purpose: count for purpose, count in parts.items() if count}

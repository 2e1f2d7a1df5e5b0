"""Jobs from tiny to large, and a script that says what an accelerator's compiler makes of them."""

import functools
import json
import re
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec as P

import jaxhooks as jh
from benchmarks.accelerator import LOOPS_IN_GRAPHS
from benchmarks.restarts import ORDERED_SCATTERS
from benchmarks.workloads import WORKLOADS
from jaxhooks.cli.dry_run import CheckedJob
from jaxhooks.cli.memory import peak_parts
from jaxhooks.devices.assignment import imagined_devices
from jaxhooks.devices.gpus import GPUS
from jaxhooks.devices.topology import Topology
from jaxhooks.programs.reuse import compile_with
from tests.debug.costing import planted

WIDTH, HIDDEN, ROWS = 4096, 16384, 2048  # a layer has 134 million weights


def workload(name, **settings):
    work = WORKLOADS[name]
    return {"step_fn": work.step, "state": work.state, "batches": work.batches, **settings}


def tiny():
    return workload("tiny")


def of(update, **settings):
    def step(w, x, **_):
        return update(w, x), {"loss": w.sum()}

    square = np.ones((64, 64), np.float32)
    return {"step_fn": step, "state": square, "batches": [square], **settings}


SMALL = {
    "tiny": tiny,
    "one a run": lambda: workload("tiny", steps_per_run=1),
    "guarded": lambda: workload("tiny", hooks=[jh.NanTensorHook(action="skip")]),
    "unfused": lambda: workload("tiny", fuse=False),
    "one kernel": lambda: of(jnp.add, seed=0),
    "branch": lambda: of(lambda w, x: jax.lax.cond(x.sum() > 0, lambda: w @ x, lambda: w)),
    "large": lambda: of(lambda w, x: w * x[0, 0], state=np.ones((8192, 8192), np.float32)),
    "no small graphs": lambda: of(jnp.add, compiler_options={"xla_gpu_graph_min_graph_size": 50}),
    "forced": lambda: workload("conv", fuse=True),
    "loop in a graph": lambda: of(
        lambda w, x: jax.lax.fori_loop(0, 3, lambda _, w: w * x, w),
        fuse=True,
        compiler_options=LOOPS_IN_GRAPHS | ORDERED_SCATTERS,
    ),
    "convolution": lambda: workload("conv"),
    "scan": lambda: of(lambda w, x: jax.lax.scan(lambda w, row: (w * row, None), w, x)[0]),
    "cholesky": lambda: of(lambda w, x: jnp.linalg.cholesky(w + x)),
}


def layers(count):
    return [(jnp.ones((WIDTH, HIDDEN)), jnp.ones((HIDDEN, WIDTH))) for _ in range(count)]


def layer(x, weights, adapter=None):
    up, down = (w.astype(jnp.bfloat16) for w in weights)
    out = x + jax.nn.gelu(x @ up) @ down
    if adapter is not None:
        out += x @ adapter[0].astype(x.dtype) @ adapter[1].astype(x.dtype)
    return jax.lax.with_sharding_constraint(out, P("data"))


def embedded(tokens):
    return jax.nn.one_hot(tokens, WIDTH, dtype=jnp.bfloat16)


def unrolled_loss(params, tokens):
    return functools.reduce(layer, params, embedded(tokens)).astype(float).var()


def scanned_loss(params, tokens):
    x, _ = jax.lax.scan(lambda x, weights: (layer(x, weights), None), embedded(tokens), params)
    return x.astype(float).var()


def adapted_loss(adapters, tokens, base):
    x = embedded(tokens)
    for weights, adapter in zip(base, adapters, strict=True):
        x = layer(x, weights, adapter)
    return x.astype(float).var()


def tokens():
    return [np.zeros(ROWS // jh.data_shard().count, np.int32)]


def training(loss_fn, make_params, **settings):
    optimizer = optax.adam(1e-3)

    def step(state, batch, **constants):
        loss, grads = jax.value_and_grad(loss_fn)(state[0], batch, **constants)
        updates, moments = optimizer.update(grads, state[1])
        return (optax.apply_updates(state[0], updates), moments), {"loss": loss}

    def init():
        return (params := make_params()), optimizer.init(params)

    return {"step_fn": step, "state": init, "batches": tokens(), "sharding": "fsdp", **settings}


def scanned():
    return training(scanned_loss, lambda: jax.tree.map(lambda *w: jnp.stack(w), *layers(8)))


def unrolled():
    return training(unrolled_loss, lambda: layers(11))


def adapters():
    split = NamedSharding(jh.make_mesh(), P("data"))
    base = jax.tree.map(lambda w: w.update(sharding=split), jax.eval_shape(lambda: layers(11)))
    return training(
        adapted_loss,
        lambda: [(jnp.ones((WIDTH, 16)), jnp.ones((16, WIDTH)))] * 11,
        constants={"base": base},
    )


def evaluated():
    """Its step takes next to nothing, so the evaluation decides the peak."""
    hook = jh.EvalHook(lambda w, x: {"loss": unrolled_loss(w, x)}, tokens(), every_steps=10)
    job = {"step_fn": lambda w, x: (jax.tree.map(jnp.negative, w), {"loss": x.sum()})}
    state = functools.partial(layers, 11)
    return job | {"state": state, "batches": tokens(), "sharding": "fsdp", "hooks": [hook]}


LARGE = {job.__name__: job for job in (scanned, unrolled, adapters, evaluated)}


def given_as_arrays():
    return of(jnp.add) | {"step_fn": lambda w, x: (w + 1, {}), "state": jnp.ones((4096, 4096))}


def given_as_a_function():
    return given_as_arrays() | {"state": lambda: jnp.ones((4096, 4096))}


def data_on_a_device():
    return of(jnp.add, batches=jh.epochs(jnp.ones((2 << 20, 64)), 64))


def too_large_for_a_gpu():
    return given_as_arrays() | {"state": lambda: jnp.ones((5 << 16, 1 << 16))}


def quadratic():
    return planted.job(planted.nnx_model, planted.quadratic, rows=64)


def layer_in_a_scan():
    return planted.job(planted.equinox_model, planted.scan, rows=64)


def many_wide_rows(micro_batches=1):
    """Each row has intermediates of 1 GiB."""

    def loss_fn(w, batch):
        pairs = jnp.sin(batch[:, :, None] * batch[:, None] * w)
        return jnp.sin(pairs @ pairs).mean()

    sgd = optax.sgd(0.1)
    step = jh.make_step(loss_fn, sgd, micro_batches=micro_batches)
    batches = [np.ones((256, 1 << 14), np.float32)]
    return {"step_fn": step, "state": jh.make_state(jnp.ones(1 << 14), sgd), "batches": batches}


def many_wide_rows_in_parts():
    return many_wide_rows("auto")


def wrong_option():
    return of(jnp.add, compiler_options={"xla_gpu_determinstic_ops": True})


def deterministic():
    return workload("tiny", compiler_options={"xla_gpu_deterministic_ops": True})


def printing():
    return of(lambda w, x: (jax.debug.print("{}", x[0, 0]), w + x)[1])


def outside_graphs(thunks, wanted):
    """How many thunks of that kind no CUDA graph holds. At a branch, the host then waits."""
    count, graphs = 0, []
    for indent, kind in re.findall(r"^( *)\d+: (k\w+)", thunks, re.MULTILINE):
        graphs = [outer for outer in graphs if outer < len(indent)]
        graphs += [len(indent)] * (kind == "kCommandBuffer")
        count += kind == wanted and not graphs
    return count


def inspect_small(job, devices):
    program = CheckedJob(job, devices).step
    with tempfile.TemporaryDirectory() as folder:
        compiled = compile_with(program.lower(), program.options | {"xla_dump_to": folder})
        dumps = sorted(Path(folder).glob("*thunk_sequence*.txt"))  # the last is after all passes
        thunks = dumps[-1].read_text() if dumps else ""
    loops = [line for line in compiled.as_text().splitlines() if re.search(r"\bwhile\(", line)]
    return {
        "strategy": program.strategy.name,
        "most_steps": program.most_steps,
        "has_thunks": bool(thunks),
        "copies": len(re.findall(r": kCopy", thunks)),
        "host_waits": outside_graphs(thunks, "kConditional"),
        "host_loops": outside_graphs(thunks, "kWhile"),
        "loops_of_unknown_length": sum("known_trip_count" not in line for line in loops),
    }


def inspect_large(job, devices):
    dry = CheckedJob(job, devices)
    programs = [dry.step, *dry.evaluations.values()]
    ours = peak_parts(dry, {p: compile_with(p.lower(), p.options) for p in programs})
    call = dry.step.traced.abstract_call()
    shardings = jax.tree.map(lambda spec: spec.sharding, call.state)
    plain = jax.jit(job["step_fn"], donate_argnums=0, out_shardings=(shardings, None))
    with jax.set_mesh(call.mesh):
        plain = jax.jit(unrolled_loss) if dry.evaluations else plain
        memory = plain.lower(call.state, call.batch, **call.keywords).compile().memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    own = memory.temp_size_in_bytes + memory.generated_code_size_in_bytes
    return {
        "strategies": [program.strategy.name for program in programs],
        "ours": sum(ours.values()),
        "plain": memory.argument_size_in_bytes + results + own,
    }


if __name__ == "__main__":
    machine, size = sys.argv[1:]
    is_gpu = machine.isdigit()
    devices = GPUS["h100"].devices(int(machine)) if is_gpu else Topology.parse(machine).devices()
    imagined_devices.set(devices)
    jobs, inspect = (SMALL, inspect_small) if size == "small" else (LARGE, inspect_large)
    jobs = {name: job for name, job in jobs.items() if is_gpu or "graph" not in name}
    print(json.dumps({name: inspect(job(), devices) for name, job in jobs.items()}))

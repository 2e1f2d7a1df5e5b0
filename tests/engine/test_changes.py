"""One notice names what differs from a job's last start. An unchanged job gives none."""

import dataclasses
import itertools
import json
import shutil
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, PartitionSpec

import jaxhooks as jh
from jaxhooks.engine.job import Job
from tests.cluster.processes import run_cluster
from tests.engine import changing_jobs
from tests.engine.changing_jobs import ARRAYS, BASE, Notices, flax_job, notice

X = ARRAYS["x"]
ROWS = [{"x": rows} for rows in X.reshape(12, 8, 4)]


def descend(rate=0.1, activation=jnp.tanh):
    def step(state, batch, **keywords):
        loss, grad = jax.value_and_grad(lambda w: activation(batch["x"] @ w).mean())(state["w"])
        return state | {"w": state["w"] - rate * grad}, {"loss": loss}

    return step


@pytest.fixture
def start(tmp_path, mesh_of):
    """Starts a small job for two more steps, or for `more`, and returns its notice."""

    def start(step=None, state=None, batches=ROWS, *, more=2, **keywords):
        steps = (jh.latest_checkpoint(tmp_path) or 0) + more
        state = {"w": np.ones(4)} if state is None else state
        keywords = {"mesh": mesh_of(1), "workdir": tmp_path, "steps": steps, **keywords}
        saver = jh.CheckpointSaverHook(every_steps=1000, keep=None)
        keywords["hooks"] = [saver, *keywords.get("hooks", ())]
        return notice(step or descend(), state, batches, default_hooks=False, **keywords)

    return start


@pytest.fixture
def refusal(start):
    """Calls the finished job again, and returns why that is refused."""

    def refusal(*arguments, **keywords):
        with pytest.raises(ValueError, match="would take no step") as raised:
            start(*arguments, more=0, **keywords)
        return str(raised.value)

    return refusal


def lines(text):
    """What a notice lists."""
    return [line.strip() for line in text.splitlines()[1:-1]]


def record_of(workdir):
    return workdir / "checkpoints" / str(jh.latest_checkpoint(workdir)) / "record.json"


def from_function(batches):
    return lambda done: iter(batches[done:])


# A real model


@pytest.fixture(scope="module")
def trained(tmp_path_factory, mesh_of):
    folder = tmp_path_factory.mktemp("flax") / "job"
    assert flax_job(folder, 4, mesh=mesh_of(1)) is None
    return folder


@pytest.fixture
def workdir(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "job")


@pytest.mark.slow
def test_one_notice_names_all_that_differs_and_what_wins(workdir, mesh_of):
    changed = {"rate": 0.001, "activation": jnp.tanh, "base": -BASE, "key": 1, "seed": 7}
    program, *others = lines(flax_job(workdir, 5, mesh=mesh_of(1), **changed))
    assert program.startswith("The step's program differs (")
    assert "tanh" in program.partition("new: ")[2]
    assert others == [
        "The seed was 0 and is 7. The new seed is used.",
        "Hyperparameters differ: state.opt_state.hyperparams['learning_rate'] was 0.01 and is "
        "0.001. The new values are used.",
        "The initial values in state.params['params'] differ. The checkpoint's values win.",
        "The constants differ: constants['base'] has changed. The new constants are used.",
    ]
    assert jh.restore(workdir)["opt_state"]["hyperparams"]["learning_rate"] == np.float32(0.001)
    assert flax_job(workdir, 5, mesh=mesh_of(1), **changed) is None


def test_another_mesh_and_sharding_are_no_change(workdir, mesh_of):
    assert flax_job(workdir, 4, mesh=mesh_of(4), sharding="fsdp") is None


@pytest.mark.slow
def test_a_new_process_on_other_devices_finds_no_change(workdir, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "12345")
    job = changing_jobs.resume_flax_job
    (outcome,) = run_cluster(job, workdir.parent, processes=1, devices=2)
    assert (outcome.status, outcome.notes) == (0, {"notice": None})
    assert jh.latest_checkpoint(workdir) == 6


@pytest.mark.slow
def test_of_two_processes_the_chief_speaks_and_neither_waits_for_ever(tmp_path):
    assert changing_jobs.sharded_job(tmp_path, 1) is None
    chief, peer = run_cluster(changing_jobs.resume_sharded_job, tmp_path, devices=2)
    assert (chief.status, peer.status) == (0, 0)
    assert peer.notes == {"unchanged": None, "unlike": None, "changed": None}
    assert chief.notes["unchanged"] is None
    assert "constants['base'] has changed" in chief.notes["changed"]


def test_nnx_and_equinox_models_that_are_made_anew_are_no_change(start, tmp_path):
    optimizer = optax.sgd(optax.cosine_decay_schedule(0.1, 100), momentum=0.9)

    def job(key):
        def loss_fn(models, batch):
            x = eqx.error_if(batch["x"], jnp.isnan(batch["x"]).any(), "a NaN")
            return jax.vmap(models[1])(models[0](x)).mean()

        def build():
            first = nnx.Linear(4, 4, rngs=nnx.Rngs(key))
            return jh.make_state((first, eqx.nn.Linear(4, 1, key=jax.random.key(0))), optimizer)

        return jh.make_step(loss_fn, optimizer), build

    assert start(*job(0)) is None
    assert start(*job(0), more=0) is None
    assert "The initial values in state.params[0] differ." in start(*job(1), more=0)


# The program


def test_a_rate_in_the_program_is_shown_once_and_is_used(start, tmp_path):
    start()
    assert start(descend(0.0), more=1) == (
        "This job resumes from step 2, but differs from its last start:\n"
        "  The step's program differs (gone: 0.1; new: 0.0). The new program is used.\n"
        "To train it from the beginning, use a new workdir."
    )
    np.testing.assert_array_equal(jh.restore(tmp_path)["w"], jh.restore(tmp_path, step=2)["w"])
    assert start(descend(0.0)) is None


def scanned(length):
    return lambda x: jax.lax.scan(lambda x, _: (jnp.sin(x), None), x, length=length)[0]


def through_a_reference(factor):
    def activation(x):
        return x * jax.lax.stop_gradient(filled())

    @jax.jit
    def filled():
        reference = jax.new_ref(jnp.zeros(8))
        reference[0] = float(factor)
        return reference[...]

    return activation


def scaled_gradient(factor):
    activation = jax.custom_vjp(lambda x: x)
    activation.defvjp(lambda x: (x, None), lambda _, grad: (grad * factor,))
    return activation


def closing_over(array):
    return lambda x: x * jnp.sum(array)


PROGRAMS = {
    "a closed-over array": lambda n: closing_over(np.full(4, n, "f4")),
    "a large one": lambda n: closing_over(jnp.asarray(BASE).at[3, 3].set(n)),
    "a power": lambda n: lambda x: x ** (n + 1),
    "the order of operands": lambda n: lambda x: 1 - x if n == 1 else x - 1,
    "a scan's length": scanned,
    "a branch": lambda n: lambda x: jax.lax.cond(x[0] > 0, lambda: x, lambda: x * n),
    "a precision": lambda n: lambda x: x.astype([jnp.bfloat16, jnp.float16][n - 1]),
    "a custom gradient": scaled_gradient,
    "a reference": through_a_reference,
}


@pytest.mark.parametrize("kind", PROGRAMS)
def test_a_program_is_known_by_what_it_computes(start, refusal, kind):
    start(descend(activation=PROGRAMS[kind](1)))
    assert start(descend(activation=PROGRAMS[kind](1)), more=0) is None
    assert "program differs" in refusal(descend(activation=PROGRAMS[kind](2)))


def test_names_prints_taps_and_unused_values_are_no_change(start):
    def activation(x):
        jax.debug.callback(lambda _: None, x.sum())
        return jax.jit(lambda y: jnp.tanh(y))(jh.debug.tap("hidden", x))

    start(descend(activation=jax.jit(jnp.tanh)))
    assert start(descend(activation=activation), more=0) is None


def test_a_change_to_the_metrics_alone_gets_no_notice(start):
    start()
    other = start(lambda state, batch: (descend()(state, batch)[0], {"loss": 0}), more=0)
    assert other is None


def test_hooks_and_ways_of_dispatching_are_no_change(start):
    start()
    hooks = [jh.NanTensorHook(action="skip"), jh.LoggingTensorHook(every_steps=1)]
    assert start(hooks=hooks, steps_per_run=2, fuse=False) is None


@pytest.mark.devices(8)
def test_explicit_axes_and_shard_map_on_another_mesh_are_no_change(start):
    def mesh(count):
        devices = jax.devices()[:count]
        return jax.make_mesh((count,), ("data",), (AxisType.Explicit,), devices=devices)

    def mapped(state, batch):
        def mean(x):
            return jax.lax.pmean(x.mean(0), "data")

        shift = jax.shard_map(mean, in_specs=PartitionSpec("data"), out_specs=PartitionSpec())
        return {"w": state["w"] + shift(batch["x"])}, {}

    start()
    assert start(mesh=mesh(2), more=0) is None
    assert "program differs" in start(descend(0.2), mesh=mesh(2), more=0)
    assert "program differs" in start(mapped, mesh=mesh(2))
    assert start(mapped, mesh=mesh(1), more=0) is None


def test_another_version_of_jax_is_named_only_if_the_program_differs(start, monkeypatch):
    start()
    old = jax.__version__
    monkeypatch.setattr(jax, "__version__", "9.0")
    assert start(state={"w": np.ones(4) + 1e-6}, more=0) is None
    assert f"perhaps only because JAX was {old} and is 9.0" in start(descend(0.2), more=0)


# A finished job


def test_a_finished_job_refuses_another_seed_or_a_setting_that_the_step_reads(start, refusal):
    def step(state, batch, key, rate, label, table):
        return descend(rate * table.sum())(state, batch)[0], {"loss": label}

    given = {"rate": 0.1, "label": 1.0, "table": X}
    start(step, seed=0, constants=given)
    assert "The seed was 0 and is 1." in refusal(step, seed=1, constants=given)
    assert "['rate'] was 0.1 and is 100" in refusal(step, seed=0, constants=given | {"rate": 100.0})
    # One is only reported, and the other may have been computed with other rounding.
    other = given | {"label": 2.0, "table": X + 1e-6}
    assert "The constants differ" in start(step, seed=0, constants=other, more=0)


def test_a_finished_job_refuses_another_injected_rate(workdir, mesh_of):
    with pytest.raises(ValueError, match=r"\['learning_rate'\] was 0.01 and is 100"):
        flax_job(workdir, 4, mesh=mesh_of(1), rate=100.0)


@pytest.mark.parametrize("library", [optax, eqx], ids=lambda library: library.__name__)
def test_a_program_that_a_newer_library_may_have_changed_is_not_refused(
    start, monkeypatch, library
):
    start()
    monkeypatch.setattr(library, "__version__", "99")
    assert "takes no step" in start(descend(activation=jax.nn.sigmoid), more=0)


def test_a_program_that_a_newer_jaxhooks_may_have_changed_is_not_refused(start, monkeypatch):
    start()
    monkeypatch.setattr("jaxhooks.programs.circumstances._own_digest", lambda: "another")
    assert "takes no step" in start(descend(activation=jax.nn.sigmoid), more=0)


def test_a_program_that_depends_on_the_mesh_is_not_refused_on_another(start, mesh_of):
    def step(state, batch):
        return descend(0.1 * jax.sharding.get_abstract_mesh().size)(state, batch)

    start(step)
    assert "takes no step" in start(step, mesh=mesh_of(2), more=0)


@pytest.mark.heavy
def test_the_order_of_a_set_neither_refuses_a_job_nor_keeps_its_checkpoints(tmp_path, monkeypatch):
    orders = set()
    for hash_seed in ("1", "2", "3"):
        monkeypatch.setenv("PYTHONHASHSEED", hash_seed)
        (outcome,) = run_cluster(changing_jobs.summing_over_a_set, tmp_path, processes=1, devices=1)
        assert outcome.status == 0
        orders.add(outcome.notes["order"])
    assert len(orders) == 3
    assert jh.checkpoints(tmp_path / "job") == [3]


@pytest.mark.slow
def test_both_processes_of_a_finished_job_refuse_another_program_and_no_other(tmp_path):
    chief, peer = run_cluster(changing_jobs.finished_job_again, tmp_path, devices=1)
    assert (chief.status, peer.status) == (0, 0)
    assert "gone: 1.5; new: 100.0" in chief.notes["error"]
    assert chief.notes["error"] in peer.notes["error"]


# The state


def with_rate(rate, w=1.0):
    return {"w": np.full(4, w, "f4"), "rate": rate}


def at_the_states_rate(state, batch):
    return descend(state["rate"])(state, batch)


@pytest.mark.parametrize("forms", [*itertools.product(["given", "built"], repeat=2)], ids="-".join)
def test_a_scalar_of_the_state_is_shown_with_the_value_that_wins(start, forms):
    def state(rate, form):
        return with_rate(rate) if form == "given" else lambda: with_rate(jnp.float32(rate))

    start(at_the_states_rate, state(0.1, forms[0]))
    assert start(at_the_states_rate, state(0.1, forms[1]), more=0) is None
    (line,) = lines(start(at_the_states_rate, state(0.3, forms[1]), more=0))
    assert "state['rate'] was 0.1 and is 0.3 (the checkpoint has 0.1)" in line


def test_a_setting_that_a_hook_has_put_into_effect_needs_no_notice(start):
    class SetRate(jh.Hook):
        def begin(self, ctx):
            ctx.replace_state(ctx.state | {"rate": 0.3})

    start(at_the_states_rate, with_rate(0.1))
    assert start(at_the_states_rate, with_rate(0.3), hooks=[SetRate()]) is None


def test_a_state_that_the_job_returned_is_no_change_unless_it_was_edited(start, tmp_path):
    def again(state, **keywords):
        return start(at_the_states_rate, state, **keywords)

    again(with_rate(0.1))
    returned = jh.restore(tmp_path)
    assert again(returned) is None
    assert again(returned) is None  # though the checkpoint has moved on
    assert again(jax.device_get(jh.restore(tmp_path))) is None
    assert again(jax.eval_shape(lambda: with_rate(0.1))) is None
    assert again(with_rate(0.1), more=0) is None
    (line,) = lines(again(jh.restore(tmp_path) | {"rate": 0.3}, more=0))
    assert "state['rate'] was 0.1 and is 0.3" in line


def test_weights_that_are_drawn_anew_at_each_start_are_named_once(start):
    found = [start(state={"w": w}, more=1) for w in X[:4]]
    assert found[0] is found[2] is found[3] is None
    assert lines(found[1]) == [
        "The initial values in state['w'] differ. The checkpoint's values win."
    ]


def test_one_changed_value_in_a_large_state_is_seen_on_any_mesh(start, mesh_of):
    def state(base):
        return {"w": np.ones(4), "base": base, "key": jax.random.key(0)}

    start(state=state(BASE))
    keywords = {"mesh": mesh_of(2), "sharding": "fsdp", "more": 0}
    assert start(state=state(jnp.asarray(BASE)), **keywords) is None
    other = state(jnp.asarray(BASE).at[5, 5].add(1))
    assert "initial values in state['base'] differ" in start(state=other, **keywords)


def test_a_resume_does_not_run_the_builder(start, compilations):
    calls = []

    def build():
        jax.debug.callback(lambda: calls.append(1))
        return {"w": jnp.arange(4.0)}

    start(state=build)
    compilations.clear()
    assert start(state=build) is None
    assert (calls, compilations) == ([1], [])


# The constants


def test_each_constant_that_differs_is_named(start):
    start(constants={"scale": 2.0, "base": {"w": BASE}, "same": X, "old": 1})
    other = BASE.copy()
    other[7, 4095] += 1
    assert lines(start(constants={"scale": 3.0, "base": {"w": other}, "same": X, "new": 1})) == [
        "The constants differ: constants['old'] is gone, constants['base'] has changed, "
        "constants['new'] is new, constants['scale'] was 2.0 and is 3.0. "
        "The new constants are used."
    ]


def test_the_description_of_a_job_with_many_leaves_is_small(start, tmp_path):
    def constants(last):
        return {"base": [np.full(2, i) for i in (*range(1000), last)]}

    state = {"w": np.ones(4), "counts": list(range(100))}
    start(state=state, constants=constants(0), more=1)
    assert len(json.dumps(json.loads(record_of(tmp_path).read_text())["job"])) < 4000
    state["counts"][-1] = 0
    assert len(lines(start(state=state, constants=constants(1), more=0))) == 2


# The data


@pytest.mark.parametrize(
    ("batches", "difference"),
    [
        (jh.epochs({"x": X}, 8, seed=1), "seed was 0 and is 1"),
        (jh.epochs({"x": X}, 8, shuffle=False), "shuffle was True and is False"),
        (jh.epochs({"x": X}, 16), "batch_size was 8 and is 16"),
        (jh.epochs({"x": np.concatenate([X, X])}, 8), "rows was 96 and is 192"),
        (jh.epochs({"x": X[::-1]}, 8), "the contents of arrays['x'] differ"),
    ],
    ids=["seed", "shuffle", "batch size", "rows", "contents"],
)
def test_what_differs_in_epochs_is_named_and_is_not_taken_for_the_program(
    start, batches, difference
):
    start(batches=jh.epochs({"x": X}, 8))
    assert start(batches=jh.epochs({"x": jnp.asarray(X)}, 8, epochs=5), more=0) is None
    assert lines(start(batches=batches, more=1)) == [
        f"The data differ: {difference}. The new data are used, from the saved position."
    ]
    assert start(batches=batches, more=0) is None


def test_of_a_large_dataset_only_samples_are_read(start, tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "x"
    rows = np.memmap(path, "f4", "w+", shape=(1 << 18, 8))[:, :4]
    wide = np.memmap(path.with_name("wide"), "f4", "w+", shape=(1 << 18, 8))
    start(batches=jh.epochs({"x": rows, "wide": wide}, 8))
    wide[200] = 1
    assert start(batches=jh.epochs({"x": rows, "wide": wide}, 8), more=0) is None
    wide[-1] = 1
    assert "arrays['wide']" in start(batches=jh.epochs({"x": rows, "wide": wide}, 8), more=0)


def test_a_list_may_grow_but_its_first_batch_is_compared(start):
    start(batches=ROWS[:2])
    assert start(batches=ROWS) is None
    assert "the first of the batches is another" in start(batches=ROWS[::-1])


def test_a_program_that_differs_is_seen_through_another_batch_size(start):
    start(batches=from_function(ROWS))
    larger = from_function([{"x": X[:16]}] * 9)
    assert lines(start(descend(0.2), batches=larger)) == [
        "The step's program differs (gone: 0.1; new: 0.2). The new program is used.",
        "The data differ: a batch was (batch['x']: float32[8,4]) and is "
        "(batch['x']: float32[16,4]). The new data are used, from the saved position.",
    ]


def test_a_step_may_refuse_the_batches_that_it_no_longer_gets(start):
    start(batches=from_function(ROWS))
    step = descend(activation=lambda x: x.reshape(16, 1))
    (line,) = lines(start(step, batches=from_function([{"x": X[:16]}] * 9)))
    assert line.startswith("The data differ")


@pytest.mark.parametrize("sizes", [[8, 8, 8, 8, 4], [8, 4, 16, 16, 8, 4]], ids=["short", "mixed"])
def test_a_random_loader_with_several_shapes_is_no_change(start, sizes):
    def batches(done):
        return ({"x": np.random.default_rng().normal(size=(rows, 4))} for rows in sizes[done:])

    assert [start(batches=batches) for _ in range(3)] == [None] * 3


class Pair(NamedTuple):
    x: jax.Array
    y: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Checked:
    x: jax.Array

    def __post_init__(self):
        assert self.x.ndim == 2


@pytest.mark.parametrize("batches", [jh.epochs(Pair(X, X), 8), [Checked(X)] * 2], ids=type)
def test_a_finished_job_with_a_class_of_batches_is_compared(start, refusal, batches):
    def step(rate):
        return lambda state, batch: descend(rate)(state, {"x": batch.x})

    start(step(0.1), batches=batches)
    assert start(step(0.1), batches=batches, more=0) is None
    assert "program differs" in refusal(step(0.2), batches=batches)


# Other starts


def test_a_loop_is_told_at_its_first_step_and_an_earlier_save_hides_nothing(start, tmp_path):
    start()
    with Notices() as found, jh.Loop(descend(0.2), {"w": np.ones(4)}, workdir=tmp_path) as loop:
        before = json.loads(record_of(tmp_path).read_text())["job"]
        loop.save()
        assert (found, json.loads(record_of(tmp_path).read_text())["job"]) == ([], before)
        loop.advance(ROWS[2])
        assert len(found) == 1
        loop.advance(ROWS[3])
    assert lines(*found)[0].startswith("The step's program differs")


@pytest.mark.parametrize("stored", [None, {"format": 99}], ids=["none", "a later format"])
def test_a_checkpoint_without_a_description_gives_no_notice_and_gets_one(
    start, tmp_path, monkeypatch, stored
):
    with monkeypatch.context() as patch:
        patch.setattr(Job, "describe", lambda job, _: setattr(job, "description", stored))
        start()
    assert start(descend(0.2), jh.restore(tmp_path), seed=1) is None
    assert lines(start(descend(0.2), seed=2)) == ["The seed was 1 and is 2. The new seed is used."]


def test_a_transfer_guard_does_not_object(start):
    keywords = {"state": {"w": np.ones(4), "rate": 0.1}, "constants": {"base": BASE}}
    start(**keywords)
    keywords["state"]["rate"] = 0.2
    with jax.transfer_guard("disallow"):
        assert "state['rate']" in start(**keywords)

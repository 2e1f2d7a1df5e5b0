"""Jobs in a bucket of any kind, one after the other. Each case returns what became of it."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from click.testing import CliRunner
from etils import epath

import jaxhooks as jh
from jaxhooks.cli import main
from jaxhooks.workdir import claims, files
from tests import probe
from tests.cluster import jobs
from tests.cluster.processes import ROOT, note, run_cluster
from tests.storage import gateway
from tests.summaries.test_history import evaluation, spoiled_at_7


def address(name):
    return epath.Path(f"{'s3' if gateway.kind() == 's3' else 'gs'}://bucket/{name}")


def workdir():
    return address("runs/a" if gateway.kind() == "zonal" else "runs/a[1]")


def train(steps, *hooks, at=None, keep=2):
    at = at or workdir()
    saver = jh.CheckpointSaverHook(every_steps=2, keep=keep)
    hooks = [*hooks, saver, jh.SummarySaverHook(every_steps=1)]
    with warnings.catch_warnings(record=True) as warned:
        result = probe.train(steps=steps, workdir=at, hooks=hooks, default_hooks=False)
    ours = [str(warning.message) for warning in warned if warning.category is UserWarning]
    return {"hash": int(result.state["hash"]), "folders": folders(at)} | (
        {"warning": "\n".join(ours)} if ours else {}
    )


def folders(at=None):
    return sorted(files.subfolders((at or workdir()) / "checkpoints"))


@contextlib.contextmanager
def failing(fault, patience=0):
    gateway.faults.append(fault)
    try:
        with mock.patch("jaxhooks.checkpointing.outage.MOST_PATIENCE_SECS", patience):
            yield
    finally:
        gateway.faults.remove(fault)


def is_a_change(request):
    return not request.startswith(("GET", "HEAD")) and "checkpoints" in request


class Again(jh.Hook):
    """Saves the step that it resumes from once more, with another count."""

    def __init__(self, count):
        self.count = count

    def begin(self, ctx):
        ctx.replace_state(ctx.state | {"count": self.count})
        ctx.request_save()


def resumed():
    train(8)
    return train(12) | {"copies": gateway.copies[:]}


def replaced():
    found = []
    for count in (98, 99):
        train(12, Again(count))
        names = files.sizes(workdir() / "checkpoints/12")
        found.append(
            [int(jh.restore(workdir())["count"]), sorted({n.split("/")[0] for n in names})]
        )
    return {"found": found, "folders": folders(), "copies": gateway.copies[:]}


def released():
    at = address("released")
    fixture = ROOT / "tests/fixtures/jobs-2/saved_twice_in_a_bucket"
    for path in fixture.rglob("*"):
        if path.is_file():
            files.write(at / path.relative_to(fixture), path.read_bytes())
    outcome = train(8, at=at, keep=1)
    return outcome | {"count": int(jh.restore(at)["count"])}


def torn():
    # As after a kill, nothing is committed and nothing is cleared away.
    def fault(request):
        is_last = "manifest.json" in request or request.startswith("DELETE")
        return is_a_change(request) and is_last and 403

    with contextlib.suppress(jh.CheckpointError), failing(fault):
        train(14)
    return {"latest": jh.latest_checkpoint(workdir())} | train(14) | {"copies": gateway.copies[:]}


def damaged():
    folder = workdir() / "checkpoints/14"
    (index,) = (name for name in files.sizes(folder) if name.startswith("state/d/"))
    content = bytearray(files.read(folder / index))
    content[len(content) // 2] ^= 1
    files.write(folder / index, bytes(content))
    return train(14)


def refused():
    try:
        with failing(lambda request: is_a_change(request) and "ocdbt" in request and 403):
            train(16)
    except jh.CheckpointError as error:
        return {"error": str(error), "folders": folders()}


def status():
    arguments = ["status", str(workdir()), "--verify", "--json"]
    return json.loads(CliRunner().invoke(main, arguments).stdout)


def compared():
    """A job that rolls back and resumes, and a fork of it."""
    first, second = address("compared/a"), address("compared/b")

    def job(at, steps, rate, **settings):
        hooks = [jh.NanTensorHook(action="rollback"), jh.CheckpointSaverHook(every_steps=4)]
        hooks += [jh.SummarySaverHook(every_steps=1), evaluation(4)]
        settings |= {"step_fn": spoiled_at_7, "config": {"rate": rate}, "hooks": hooks}
        return probe.train(steps=steps, workdir=at, default_hooks=False, **settings)

    job(first, 8, 0.5)
    job(first, 10, 0.5)
    fork = job(second, 12, 0.25, start_from=jh.Fork(first, 8))
    report = CliRunner().invoke(main, ["compare", str(first), str(second), "--json"]).stdout
    return {
        "losses": [each["loss"].values.tolist() for each in (jh.history(first), fork.history)],
        "checkpoints": jh.checkpoints(second),
        "jobs": [
            [job["settings"], job["metrics"]["eval/loss"]["best"]]
            for job in json.loads(report)["jobs"]
        ],
    }


def exported():
    target = address("exports/1")
    jh.export(lambda w, x: x * w, 2.0, np.ones(3, "f4"), target, assets={"job.py": __file__})
    model = jh.load_export(target)
    try:
        jh.export(lambda w, x: x, 0.0, np.ones(3, "f4"), target)
    except FileExistsError:
        asset = model.assets["job.py"].read_text()[:9]
        return {"result": model([1.0, 2.0]).tolist(), "asset": asset}


def second_trainer():
    def start_another(ctx):
        try:
            train(9, at=at)
        except RuntimeError as error:
            said.append(str(error))
        said.append(claims.trainer_is_live(at))

    said, at = [], address("shared")
    with mock.patch.object(claims, "RENEWAL_SECS", 0.2):
        outcome = train(4, jh.CallbackHook(start_another, every_steps=3), at=at)
    return {"said": said, "hash": outcome["hash"], "then live": claims.trainer_is_live(at)}


def race():
    def take():
        start.wait()
        with contextlib.suppress(RuntimeError):
            leases.append(claims.Lease(address("raced")))

    leases, start = [], threading.Barrier(6)
    threads = [threading.Thread(target=take) for _ in range(6)]
    with (
        mock.patch.object(claims, "TERM_SECS", 0),
        mock.patch.object(claims.Lease, "_wait_for_expiry", lambda *_: None),
    ):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    return len(leases)


def basic_cases():
    cases = (resumed, replaced, torn, damaged, refused, status, exported, second_trainer, race)
    return {case.__name__: case() for case in (*cases, compared, released)}


# Those that take longer


def cut_at_every_request():
    """Storage refuses all changes from one of them on, which leaves what a kill would."""

    def outcome(at, cut, steps, *hooks):
        changes = itertools.count()
        with (
            contextlib.suppress(jh.CheckpointError, OSError),
            failing(lambda request: is_a_change(request) and next(changes) >= cut and 403),
        ):
            train(steps, *hooks, at=at, keep=1)
        state = jh.restore(at)
        return next(changes) <= cut, [int(state["count"]), int(state["hash"])]

    found, at = [], address("cut")
    train(2, at=at, keep=1)
    for steps, cut in zip(itertools.count(4, 2), itertools.count(1, 7)):
        is_whole, seen = outcome(at, cut, steps)
        assert seen in ([n, probe.hash_after(n)] for n in (steps - 2, steps)), (cut, seen)
        train(steps, at=at, keep=1)
        seen = outcome(at, cut, steps, Again(-1))[1]
        assert seen in ([count, probe.hash_after(steps)] for count in (steps, -1)), (cut, seen)
        found.append(train(steps, Again(steps), at=at, keep=1))
        if is_whole:
            return {"cuts": len(found), "steps": steps, **found[-1]}


def throttled():
    """Each kind of request meets a 429 and a 503, and a delete loses its answer."""

    def fault(request):
        kind = request.split()[0], "ocdbt" in request
        seen.append(kind)
        if kind[0] == "DELETE":
            return ("after", 503) if seen.count(kind) == 1 else None
        return {3: 429, 6: 503}.get(seen.count(kind))

    seen = []
    with failing(fault):
        return train(8, at=address("throttled"))


def outage():
    """Three seconds of 503s, which the clients wait out, and then refusals, which the job does."""

    def fault(request):
        if began and (secs := time.monotonic() - began[0]) < 9:
            return 503 if secs < 3 else 403
        return None

    began = []
    start = jh.CallbackHook(
        lambda ctx: began.append(time.monotonic()), first_step=3, every_steps=99
    )
    with (
        failing(fault, patience=600),
        mock.patch("jaxhooks.checkpointing.outage.LEAST_PATIENCE_SECS", 600),
    ):
        return train(8, start, at=address("outage"))["hash"]


def die_in_a_save():
    gateway.stand_in_for_folders()
    train(None, at=address("killed"))


def killed():
    def kill(request):
        if is_a_change(request) and "checkpoints/6/" in request and "ocdbt" in request:
            os.kill(child.pid, signal.SIGKILL)

    with failing(kill):
        child = subprocess.Popen(
            [sys.executable, "-c", f"import {__name__} as m; m.die_in_a_save()"]
        )
        child.wait()
    with mock.patch.object(claims, "TERM_SECS", 1):
        return {"was live": claims.trainer_is_live(address("killed"))} | train(
            8, at=address("killed")
        )


def in_two_processes(_):
    gateway.stand_in_for_folders()
    jh.initialize()
    mesh = jh.make_mesh(data=-1)
    for steps in (6, 12):
        hooks = [jh.NanTensorHook(action="rollback"), jh.CheckpointSaverHook(every_steps=4, keep=2)]
        data = lambda done: jobs.batches(done, bad={10})  # noqa: E731
        settings = {
            "steps": steps,
            "hooks": hooks,
            "mesh": mesh,
            "sharding": {"w": jax.P("data"), "hash": jax.P()},
        }
        note(**jobs.train(address("two"), data, **settings))


def two_processes():
    outcomes = run_cluster(in_two_processes, Path.home())
    return [[outcome.status, outcome.notes] for outcome in outcomes], folders(address("two"))


def adopted():
    """Checkpoints that other programs have saved on a disk, and that were then uploaded."""
    import orbax.checkpoint as ocp
    from flax.serialization import to_bytes

    local = Path.home() / "theirs"
    with ocp.CheckpointManager(local / "manager") as manager:
        for step in (3, 4):
            manager.save(step, args=ocp.args.StandardSave({"w": np.full(2, step, "f4")}))
    state = {"w": np.full(2, 3, "f4")}
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)).save(local / "step_3", state)
    (local / "flax").mkdir()
    (local / "flax/checkpoint_3").write_bytes(to_bytes(state))
    for name in ("commit_success.txt", "_CHECKPOINT_METADATA"):  # so that it is unfinished
        (local / "manager/4" / name).unlink()
    for path in filter(Path.is_file, local.rglob("*")):
        files.write(address(f"theirs/{path.relative_to(local)}"), path.read_bytes())

    def step(state, batch):
        return {"w": state["w"] + 1}, {"loss": 0.0}

    forks = [jh.Fork(address(f"theirs/{name}")) for name in ("manager", "step_3", "flax")]
    zeros = {"w": np.zeros(2, "f4")}
    results = [jh.train(step, zeros, None, steps=5, start_from=fork) for fork in forks]
    return [result.state["w"].tolist() for result in results]


def steered():
    from tests.cli.test_steer import Operator, step_in, total_of, train

    operator = Operator((1, "set", "rate=7"), (0, "stop"))
    with mock.patch.object(type(files.system_of(address(""))), "poll_secs", 0.1):
        result = train(address("steered"), operator)
        set_at, stopped_at = map(step_in, operator.wait())
    return [result.step, int(result.state["total"])], [
        stopped_at,
        int(total_of(stopped_at, {set_at: 7})),
    ]


def thinned():
    from tests.checkpointing.test_thinning import PEAKS, assert_bests, train

    at = address("thinned")
    train(at, steps=14, width=2)
    train(at, steps=16, width=2)
    assert_bests(at, PEAKS, width=2)
    return {"whole": jh.checkpoints(at), "files": len(files.sizes(at / "checkpoints/thinned"))}


def slow_cases():
    cases = [cut_at_every_request, throttled, outage, killed, two_processes]
    cases += [adopted, steered, thinned]
    return {case.__name__: case() for case in cases if os.environ.get("ONLY", "") in case.__name__}

"""What the real GPU and TPU compilers make of a job's programs. Nothing runs on a device."""

import functools
import json
import re

import pytest

from tests.cli import compilers
from tests.debug.costing import planted

pytestmark = pytest.mark.alone

JOBS = "tests.cli.accelerator_jobs"
MACHINES = {"gpu": ["--gpu", "h100", "--devices", "8"], "tpu": ["--tpu", "v5e-16"]}


@functools.cache
def inspected(machine, size):
    done = compilers.python("gpu" if machine.isdigit() else "tpu", "-m", JOBS, machine, size)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def check(job, *options):
    options = options or ("--gpu", "h100")
    target = job if ":" in job else f"{JOBS}:{job}"
    return compilers.python(options[0][2:], "-m", "jaxhooks", "check", target, *options)


def mebibytes(pattern, done):
    assert done.returncode == 0, done.stderr
    number, unit = re.search(pattern.format(r"([\d.]+) (.)iB"), done.stdout).groups()
    return float(number) * {"K": 2**-10, "M": 1, "G": 2**10}[unit]


@pytest.mark.parametrize("gpus", ["1", "8"])
def test_by_default_the_host_drives_no_loop_or_branch_of_ours_on_a_gpu(gpus):
    programs = inspected(gpus, "small")
    for name in programs.keys() - {"forced", "loop in a graph", "no small graphs", "branch"}:
        assert programs[name]["has_thunks"], name
        assert programs[name]["host_waits"] == programs[name]["loops_of_unknown_length"] == 0, name


def test_the_inspection_sees_what_the_host_drives():
    programs = inspected("1", "small")
    assert programs["forced"]["loops_of_unknown_length"] == 1
    assert programs["no small graphs"]["host_waits"] == 1


def test_the_benchmarks_loop_in_a_cuda_graph_gets_one():
    programs = inspected("1", "small")
    assert programs["loop in a graph"]["strategy"] == "dynamic loop"
    assert (programs["forced"]["host_loops"], programs["loop in a graph"]["host_loops"]) == (1, 0)


def test_tiny_steps_share_a_dispatch_on_one_gpu_if_a_graph_can_hold_them():
    programs = inspected("1", "small")
    masked = {name for name in programs if programs[name]["strategy"] == "masked fixed count"}
    assert masked == {"tiny", "one a run", "guarded", "one kernel", "branch", "no small graphs"}
    assert (programs["tiny"]["most_steps"], programs["one a run"]["most_steps"]) == (32, 1)
    assert programs["branch"]["host_waits"] == 0
    assert programs["tiny"]["copies"] < 13  # the state's leaves


def test_on_several_gpus_steps_go_singly_unless_the_job_says_otherwise():
    strategies = {name: each["strategy"] for name, each in inspected("8", "small").items()}
    assert strategies.pop("forced") == strategies.pop("loop in a graph") == "dynamic loop"
    assert set(strategies.values()) == {"single steps"}


def test_on_a_tpu_only_small_steps_share_a_loop():
    programs = inspected("v5e-1", "small")
    singles = {name for name in programs if programs[name]["strategy"] != "dynamic loop"}
    assert singles == {"large", "unfused"}


@pytest.mark.parametrize("machine", ["8", "v5e-16"], ids=["8 H100s", "v5e-16"])
@pytest.mark.parametrize("job", ["scanned", "unrolled", "adapters", "evaluated"])
def test_a_large_step_takes_the_memory_of_plain_jit(machine, job):
    found = inspected(machine, "large")[job]
    assert set(found["strategies"]) == {"single steps"}
    assert found["ours"] == pytest.approx(found["plain"], rel=0.03)


@pytest.mark.parametrize("platform", MACHINES)
def test_the_report_has_the_strategies_and_counts_the_evaluation(platform):
    done = check("evaluated", *MACHINES[platform])
    total = mebibytes("Memory +{} of", done)
    assert "Strategy single steps; for the evaluation 'eval': single steps" in done.stdout
    working = mebibytes("{} +the working memory of the evaluation 'eval'", done)
    state = mebibytes("State +{}", done)
    assert total > state + working > state


@pytest.mark.parametrize("platform", MACHINES)
def test_a_state_that_is_given_as_arrays_counts_twice(platform):
    arrays, built = (
        mebibytes("Memory +{} of", check(job, *MACHINES[platform]))
        for job in ("given_as_arrays", "given_as_a_function")
    )
    assert arrays - built == pytest.approx(64, abs=0.2)


def test_data_that_is_given_as_jax_arrays_counts_whatever_its_size():
    assert mebibytes("{} +the arrays of jh.epochs", check("data_on_a_device")) == 512


def test_the_copies_of_a_small_state_and_the_arrays_of_epochs_count():
    done = check("jaxhooks.cli.demo.job:job")
    state = mebibytes("State +{}", done)
    assert mebibytes("{} +copies of the state", done) == pytest.approx(2 * state, rel=0.05)
    assert mebibytes("Memory +{} of", done) > 3 * state + mebibytes("{} +the arrays of jh", done)
    assert "Strategy masked fixed count, fused up to 32 steps a dispatch" in done.stdout
    assert re.search(r"FLOPs +8\.\d+e\+08 a step", done.stdout)


@pytest.mark.parametrize("gpus", ["1", "8"])
@pytest.mark.parametrize(
    ("job", "fault"), [("quadratic", planted.quadratic), ("layer_in_a_scan", planted.scan)]
)
def test_the_line_that_takes_a_gpus_memory_comes_first_of_all_lines(job, fault, gpus):
    done = check(job, "--gpu", "h100", "--devices", gpus)
    held = mebibytes("{} +the state, the", done) + mebibytes("{} +the working memory", done)
    assert mebibytes("The step holds {}", done) == pytest.approx(held, rel=0.05)
    assert re.search(r"planted.py:(\d+) +Net/Mixer ", done.stdout)[1] == str(planted.line_of(fault))
    assert int(re.search(r"other (\d+)%|$", done.stdout)[1] or 0) < 25


def test_a_job_that_does_not_fit_a_gpu_is_told_the_micro_batches_that_auto_takes():
    done = check("many_wide_rows")
    assert done.returncode == 1 and "float32[256,16384,16384]" in done.stdout
    count = re.search(r"With make_step\(\.\.\., micro_batches=(\d+)\) it would fit", done.stderr)[1]
    assert f"[{256 // int(count)},16384,16384]" in check("many_wide_rows_in_parts").stdout


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("too_large_for_a_gpu", "does not fit"),
        ("wrong_option", "xla_gpu_determinstic_ops"),
        ("printing", "JAX needs a real GPU to compile those"),
    ],
)
def test_a_job_that_fails_on_a_gpu_says_why(job, message):
    done = check(job)
    assert done.returncode == 1
    assert message in done.stderr


def test_a_job_with_deterministic_kernels_is_checked_without_xlas_logs():
    done = check("deterministic")
    assert "The job compiles and fits." in done.stdout
    # JAX's CUDA plugin says that there is no driver, whatever the level of logging.
    no_driver = r".*before absl::InitializeLog.*\n.*Could not find cuda drivers.*\n"
    assert re.sub(no_driver, "", done.stderr) == ""


def test_jax_still_has_the_versions_of_cuda_where_they_are_read():
    code = "from jax._src.lib import cuda_versions as v; print(*dir(v))"
    names = compilers.python("gpu", "-c", code).stdout.split()
    assert {"cuda_driver_get_version", "cuda_runtime_get_version"} <= set(names)

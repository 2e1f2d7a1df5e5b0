"""`jaxhooks launch`: rehearses a job of several hosts on this machine."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from typing import IO

import click
from click.core import ParameterSource

from jaxhooks.cli.option_types import WholeNumber

GRACE_SECS = 60.0  # for the others to save and exit after one process has failed

_printing = threading.Lock()


@click.command("launch", context_settings={"allow_interspersed_args": False})
@click.option("-n", "--processes", type=WholeNumber(min=1), default=2, help="One for each host.")
@click.option("--devices", type=WholeNumber(min=1), default=1, help="CPU devices in each process.")
@click.option(
    "--gpus", is_flag=True, help="Give each process its own GPUs, or an equal share of one."
)
@click.argument("arguments", nargs=-1, required=True, metavar="-- COMMAND...")
def command(processes: int, devices: int, gpus: bool, arguments: tuple[str, ...]) -> None:
    """Rehearse several hosts on this machine.

    Runs COMMAND once for each host, on CPU devices or with --gpus, connected over loopback. The
    script calls jh.initialize() first. The exit status is that of the first process to fail.

    \b
    jaxhooks launch -n 2 -- python train.py
    """
    shares = _shares(processes, devices, gpus)
    cluster = _cluster_environment(processes)
    children: list[subprocess.Popen[bytes]] = []

    def pass_on(number: int, _: object) -> None:
        for child in children:
            child.send_signal(number)

    signal.signal(signal.SIGINT, pass_on)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda _, frame: pass_on(signal.SIGTERM, frame))
    copiers = []
    try:
        for index, share in enumerate(shares):
            child = _start(arguments, cluster | share | {"JAX_PROCESS_ID": str(index)})
            children.append(child)
            for streams in ((child.stdout, sys.stdout.buffer), (child.stderr, sys.stderr.buffer)):
                copiers.append(threading.Thread(target=_copy, args=(index, *streams), daemon=True))
                copiers[-1].start()
        status = _wait(children)
    finally:
        for child in children:
            # The whole group: a loader's workers or a shell's children must not stay behind.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
        for copier in copiers:
            copier.join(timeout=5)
    sys.exit(status)


def _shares(processes: int, devices: int, gpus: bool) -> list[dict[str, str]]:
    """For each process, the variables that choose its devices."""
    if not gpus:
        return [{"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}] * processes
    if click.get_current_context().get_parameter_source("devices") != ParameterSource.DEFAULT:
        raise click.UsageError(
            "--devices counts CPU devices, so it cannot go with --gpus. "
            "Choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    from jaxhooks.cli.gpu_shares import gpu_shares

    return gpu_shares(processes, os.environ)


def _cluster_environment(processes: int) -> dict[str, str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    return {
        **os.environ,
        "JAX_COORDINATOR_ADDRESS": address,
        "JAX_COORDINATOR_BIND_ADDRESS": address,  # or JAX listens on every interface
        "JAX_NUM_PROCESSES": str(processes),
        "PYTHONUNBUFFERED": "1",
    }


def _start(arguments: tuple[str, ...], env: dict[str, str]) -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(
            arguments,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # or one Ctrl-C arrives twice, which stops a job unsaved
        )
    except OSError as error:
        raise click.ClickException(
            f"Cannot run {arguments[0]!r}: {error.strerror}. "
            "Give a whole command, such as: jaxhooks launch -n 2 -- python train.py"
        ) from None


def _copy(index: int, source: IO[bytes], target: IO[bytes]) -> None:
    with source:
        for line in source:
            # A progress bar redraws itself after each carriage return: keep its last drawing.
            text = line.rstrip(b"\r\n").rpartition(b"\r")[2]
            with _printing, contextlib.suppress(OSError):  # a closed pipe must not block the job
                target.write(b"[%d] %s\n" % (index, text))
                target.flush()


def _wait(children: "list[subprocess.Popen[bytes]]") -> int:
    """Returns the first failure's status, once all have exited or the rest have had their time."""
    from jaxhooks.background import wait_until

    running = dict(enumerate(children))
    failures: list[int] = []

    def have_all_exited() -> bool:
        for index, child in list(running.items()):
            code = child.poll()
            if code is None:
                continue
            del running[index]
            if code < 0:
                _say(f"Process {index} was ended by signal {-code}.")
                failures.append(128 - code)
            elif code > 0:
                _say(f"Process {index} exited with status {code}.")
                failures.append(code)
        return not running

    wait_until(lambda: have_all_exited() or bool(failures), every_secs=0.05)
    wait_until(have_all_exited, every_secs=0.05, time_limit=GRACE_SECS)
    for index in running:
        _say(f"Killing process {index}, which still runs {GRACE_SECS:g} s after the first failure.")
    return failures[0] if failures else 0


def _say(text: str) -> None:
    with _printing:
        click.echo(text, err=True)

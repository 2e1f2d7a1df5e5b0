"""`jaxhooks doctor`: what is wrong with this machine, and how to fix it."""

import os
import sys
from collections.abc import Iterator

import click

from jaxhooks.cli import doctor_findings
from jaxhooks.cli.doctor_findings import Finding
from jaxhooks.cli.doctor_machine import Machine, inspect_machine
from jaxhooks.cli.doctor_probe import probe
from jaxhooks.cli.option_types import WholeNumber

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}


@click.command("doctor")
@click.option(
    "--workdir", metavar="DIR", help="Also check that this folder or gs:// address can be written."
)
@click.option(
    "--timeout",
    type=WholeNumber(min=1),
    default=120,
    show_default=True,
    metavar="SECS",
    help="How long JAX and the workdir each get to answer.",
)
def command(workdir: str | None, timeout: int) -> None:
    """Check the devices, the JAX installation and a workdir. Exits 1 on a problem."""
    levels = set()
    for finding in _examine(inspect_machine(), workdir, timeout):
        levels.add(finding.level)
        label = click.style(f"{finding.level:8}", fg=_COLOURS[finding.level])
        text = finding.text + (f"\nFix: {finding.fix}" if finding.fix else "")
        click.echo(f"{label} " + text.replace("\n", "\n" + " " * 9))
    sys.exit(1 if "problem" in levels else 0)


def _examine(machine: Machine, workdir: str | None, timeout: int) -> Iterator[Finding]:
    yield from doctor_findings.versions(machine)
    yield from doctor_findings.tpu_access(machine)
    has_tpu, hosts = bool(machine.tpu_files), 1
    if not machine.tpu_users:  # JAX could only fail, or wait for peers that are busy too
        devices = probe("devices", has_tpu=has_tpu, timeout=timeout)
        hosts = devices.found.get("hosts", 1)
        yield from doctor_findings.devices(machine, devices)
    if workdir is not None or "JAXHOOKS_WORKDIR" in os.environ:
        written = probe("workdir", workdir, has_tpu=has_tpu, timeout=timeout)
        yield from doctor_findings.workdir(machine, written, hosts)

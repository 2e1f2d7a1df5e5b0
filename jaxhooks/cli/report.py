"""`jaxhooks report`: one HTML file with a job's story, or a comparison of jobs."""

import os

import click

from jaxhooks.cli.workdirs import at_once, readers_of
from jaxhooks.escaping import presentable, printable

_HEAD_BYTES = 1000


@click.command("report")
@click.argument("workdirs", metavar="WORKDIR...", nargs=-1, required=True)
@click.option(
    "--output",
    "-o",
    metavar="FILE",
    default="report.html",
    show_default=True,
    help="Where to write it, on a disk or in a bucket. Only an earlier report is replaced.",
)
def command(workdirs: tuple[str, ...], output: str) -> None:
    """Write a job's story as one HTML file.

    It shows how the job in WORKDIR has ended or where it is, its curves, and what happened to it.
    Several workdirs give a comparison. The page needs no server and makes no request, so it can be
    mailed. It has lines of your source. The workdirs are only read, so jobs may be running.
    """
    from jaxhooks.reports.facts import Facts
    from jaxhooks.reports.page import GENERATOR, page_of
    from jaxhooks.workdir import files
    from jaxhooks.workdir.paths import resolve_file

    try:
        path = resolve_file(output, "--output")
        if path.is_dir():
            raise ValueError(f"{path} is a folder. Give --output a file, such as report.html.")
        if os.path.islink(path) or (os.path.exists(path) and not os.path.isfile(path)):
            raise ValueError(
                f"{path} is a link, a pipe or a device, which the page would replace. Give "
                "--output a file, such as report.html."
            )
        is_taken = files.exists(path) and path.stat().length > 0
        if is_taken and GENERATOR.encode() not in files.first_bytes(path, _HEAD_BYTES):
            raise ValueError(
                f"{path} exists, and is no report of jaxhooks'. Name another file with --output."
            )
        readers = readers_of(workdirs)
        jobs = at_once(lambda workdir: Facts.read(workdir, readers[workdir]), readers)
        files.write(path, page_of(jobs).encode())
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        raise click.ClickException(presentable(str(error))) from None
    click.echo(printable(str(path)))

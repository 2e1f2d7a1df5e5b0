"""`jaxhooks profile`: asks a running job for a trace."""

import shlex

import click

from jaxhooks.cli.option_types import Seconds
from jaxhooks.escaping import presentable


@click.command("profile")
@click.argument("workdir")
@click.option("--timeout", type=Seconds(), default=120, help="How long to wait for the trace.")
def command(workdir: str, timeout: float) -> None:
    """Ask a running job for a profiler trace.

    The job in WORKDIR traces its next few steps and trains on. Prints the path of the timeline,
    and on stderr which lines took the time.
    """
    from jaxhooks.background import wait_until
    from jaxhooks.workdir import files, traces
    from jaxhooks.workdir.claims import trainer_is_live
    from jaxhooks.workdir.paths import resolve_path

    try:
        folder = resolve_path(workdir, "WORKDIR")
        if not files.exists(folder) or trainer_is_live(folder) is False:
            raise click.ClickException(f"No job is running in {folder}. Name a live job's workdir.")
        earlier = traces.timelines(folder)
        with traces.request(folder) as accepted:

            def has_traced() -> bool:
                # Asked first, so that the trace of a job that then ends is not missed.
                has_stopped = trainer_is_live(folder) is False
                if accepted() and traces.timelines(folder) - earlier:
                    return True
                if has_stopped:
                    raise click.ClickException(f"The job in {folder} ended before it traced.")
                return False

            if not wait_until(has_traced, every_secs=0.25, time_limit=timeout):
                raise click.ClickException(_why_late(accepted(), timeout))
        timeline, _ = max(traces.timelines(folder) - earlier)
        costs = traces.read_costs(folder, timeline)
    except (ValueError, OSError, ImportError) as error:
        raise click.ClickException(str(error)) from error
    if costs:
        click.echo(presentable(costs.time.text), err=True)
    click.echo(timeline)
    click.echo(f"To see it in XProf: jaxhooks tensorboard {shlex.quote(workdir)}", err=True)


def _why_late(accepted: bool, timeout: float) -> str:
    if accepted:
        return (
            f"The job took the request, but wrote no trace within {timeout:g} s. It may be "
            "compiling, evaluating or saving, and trace later. Its log tells if the trace failed."
        )
    return (
        f"No job took the request within {timeout:g} s. Check that one is running there, and "
        "that it has the default hooks or a ProfilerHook."
    )

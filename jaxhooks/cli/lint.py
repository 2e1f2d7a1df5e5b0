"""`jaxhooks lint`: finds the bugs in a step that give no error and no NaN."""

import click

from jaxhooks.cli.target import load_job, plain_refusals
from jaxhooks.escaping import presentable


@click.command("lint")
@click.argument("target", metavar="MODULE:FUNCTION")
def command(target: str) -> None:
    """Find the bugs in a step that give no error and no NaN.

    FUNCTION takes no arguments and returns the keyword arguments of jh.train. Reads the step's
    program, takes eight steps, and writes nothing. Exits with status 1 if it finds anything.

    \b
    jaxhooks lint train.py:job
    """
    from jaxhooks.debug.questions import lint_job

    with plain_refusals(target):
        findings = lint_job(load_job(target))
    click.echo(presentable(str(findings)))
    if findings.passed_over:
        listed = "".join(f"\n  {text}" for text in findings.passed_over)
        click.echo(presentable(f"\nPassed over:{listed}"))
    if findings:
        click.echo("\nIf a line is meant as it is, end it with `# jaxhooks: allow CODE`.")
        raise SystemExit(1)

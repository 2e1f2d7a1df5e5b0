"""`jaxhooks demo`: a whole training job, written with the public API alone."""

from pathlib import Path

import click

from jaxhooks.cli.option_types import WholeNumber


@click.command("demo")
@click.option(
    "--data",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="A text in UTF-8.  [default: Python's language reference]",
)
@click.option(
    "--workdir",
    envvar="JAXHOOKS_WORKDIR",
    default="runs/demo",
    metavar="DIR",
    help="For checkpoints and logs. Run again, the demo resumes from it.",
)
@click.option(
    "--steps",
    type=WholeNumber(min=1),
    default=2000,
    help="The last step, in total for the workdir.",
)
def command(data: Path | None, workdir: str, steps: int) -> None:
    """Train a small transformer on the bytes of a text."""
    from jaxhooks.cli.demo.corpus import Corpus

    corpus = Corpus.default() if data is None else Corpus.read(data)

    from jaxhooks.cli.demo.job import run

    try:
        run(corpus, workdir, steps)
    except KeyboardInterrupt:
        click.echo("Interrupted. Run the same command to go on.", err=True)
        raise SystemExit(130) from None
    except (OSError, RuntimeError, ValueError) as error:
        raise click.ClickException(str(error)) from error

"""The options that several commands share, and the objects that they stand for."""

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from .bundle import SETUP, Bundle, pack
from .cloud import Tpu
from .dry_run import DryRun
from .machines import Hosts, Machines
from .order import Order
from .redaction import redacted_text
from .shell import LaunchError, Shell

F = TypeVar("F", bound=Callable[..., Any])


class Count(click.IntRange):
    name = "whole number"  # or a bad value is "not a valid integer range"

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return "N"


class JobCommand(click.Command):
    """A command that ends in the user's own, whose options click would take for ours."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        separated = "--" in args
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            if separated:
                raise
            advice = "If it is an option of your job, put -- before the job's command."
            raise click.UsageError(f"{error.format_message()} {advice}", ctx) from None


def _group(*options: Callable[[F], F]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


target_options = _group(
    click.argument("target"),
    click.option(
        "--zone",
        metavar="ZONE",
        envvar="CLOUDSDK_COMPUTE_ZONE",
        show_envvar=True,
        help="The TPU's zone, such as us-west4-a.",
    ),
    click.option("--project", metavar="ID", help="The Google Cloud project.  [default: gcloud's]"),
    click.option(
        "--tunnel-through-iap", "iap", is_flag=True, help="For workers with no external address."
    ),
    click.option("--dry-run", is_flag=True, help="Print every command, and run none."),
)
order_options = _group(
    click.option("--type", "kind", metavar="TYPE", help="The type of each slice, such as v5e-16."),
    click.option("--slices", type=Count(min=1), help="How many slices, if more than one."),
    click.option("--spot", is_flag=True, help="Cheaper machines that can be preempted."),
    click.option(
        "--runtime", metavar="IMAGE", help="The VM image.  [default: the one that suits the type]"
    ),
    click.option(
        "--gcloud-flag",
        "extra_flags",
        metavar="FLAG",
        multiple=True,
        help="Passed to gcloud's create, as in --gcloud-flag=--network=lab. Repeatable.",
    ),
)
job_options = _group(
    click.option(
        "--code",
        type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
        default=".",
        help="The folder to send, and to run the command in.  [default: the current one]",
    ),
    click.option(
        "--env", metavar="NAME=VALUE", multiple=True, help="A variable for the job. Repeatable."
    ),
    click.option(
        "--env-for",
        metavar="WORKER NAME=VALUE",
        nargs=2,
        multiple=True,
        help="A variable for one worker, as `status` names it. Repeatable.",
    ),
    click.option(
        "--compile-cache",
        metavar="FOLDER",
        help="Keep compiled programs where they outlast the workers, as in gs://BUCKET/compiled.",
    ),
    click.option(
        "--setup",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="A bash script to run on each worker first, in place of the standard set-up.",
    ),
    click.option("--no-setup", is_flag=True, help="Use the workers as they are."),
    click.argument("command", nargs=-1, required=True, metavar="-- COMMAND..."),
)


def shell_from(
    options: dict[str, Any], *, tpu_exists: bool = True, preempt_once: bool = False
) -> Shell:
    if options["dry_run"]:
        return DryRun(tpu_exists=tpu_exists, preempt_once=preempt_once)
    return click.get_current_context().ensure_object(Shell)


def machines_from(shell: Shell, options: dict[str, Any]) -> Machines:
    target = options["target"]
    if target.startswith(Hosts.PREFIX):
        return Hosts([hosts.split(",") for hosts in target.removeprefix(Hosts.PREFIX).split("/")])
    if not options["zone"]:
        raise click.UsageError(
            f"Give the --zone of the TPU {target!r}. For plain hosts, write ssh:{target}."
        )
    return tpu_from(shell, options)


def tpu_from(shell: Shell, options: dict[str, Any]) -> Tpu:
    target = options["target"]
    if target.startswith(Hosts.PREFIX):
        fix = (
            "Leave out --delete-when-done and the options that order a TPU"
            if "delete_when_done" in click.get_current_context().params
            else "Give a TPU's name"
        )
        raise click.UsageError(
            f"Only TPUs are created and deleted, but {target} names ssh hosts. {fix}."
        )
    if not options["zone"]:
        raise click.UsageError(f"Give the --zone of the TPU {target!r}, such as us-west4-a.")
    return Tpu(shell, target, options["zone"], options["project"], iap=options["iap"])


def order_from(options: dict[str, Any]) -> Order:
    if not options["kind"]:
        raise click.UsageError("Give the --type of TPU to create, such as v5e-16.")
    slices = options["slices"] or 1
    return Order.checked(
        options["kind"], options["runtime"], slices, options["spot"], options["extra_flags"]
    )


def orders_a_tpu(options: dict[str, Any]) -> bool:
    return any(options[name] for name in ("kind", "slices", "spot", "runtime", "extra_flags"))


def bundle_from(options: dict[str, Any]) -> Bundle:
    if options["setup"] and options["no_setup"]:
        raise click.UsageError("Give --setup or --no-setup, not both.")
    env, own = dict(map(_variable, options["env"])), defaultdict[str, dict[str, str]](dict)
    if options["compile_cache"]:
        env["JAX_COMPILATION_CACHE_DIR"] = options["compile_cache"]
    for worker, setting in options["env_for"]:
        own[worker].update([_variable(setting)])
    target, program = options["target"], options["command"][0]
    if re.fullmatch(r"python[\d.]*", target) and program.endswith(".py"):
        raise LaunchError(f"TARGET is left out. Write TARGET -- {target} {program}.")
    setup = None if options["no_setup"] else options["setup"] or SETUP
    bundle = pack(options["code"], options["command"], env, setup, own)
    if bundle.withheld:
        click.echo(  # in a dry run too
            f"Not sending {', '.join(map(repr, bundle.withheld))}, which may hold credentials. "
            "Give the job its secrets with --env NAME=VALUE. To send a file, name it in the "
            "command or in a variable, as in --env KEY_FILE=key.json.",
            err=True,
        )
    return bundle


def _variable(setting: str) -> tuple[str, str]:
    if not re.match(r"[A-Za-z_][A-Za-z0-9_]*=", setting):
        raise click.UsageError(f"--env takes NAME=VALUE, but got {redacted_text(setting)!r}.")
    return setting.partition("=")[::2]

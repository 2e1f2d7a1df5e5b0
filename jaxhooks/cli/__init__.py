"""The `jaxhooks` command.

Each module here that defines `command` is a subcommand. They import JAX only when they run, so
that `--help` answers at once.
"""

import importlib
import pkgutil

import click


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="jaxhooks")
def main() -> None:
    """Train, watch and debug JAX jobs."""


for _found in pkgutil.iter_modules(__path__):
    _module = importlib.import_module(f"{__name__}.{_found.name}")
    if hasattr(_module, "command"):
        main.add_command(_module.command)

"""The public names, signatures and options change only on purpose.

After adding to them, record that with `python -m tests.test_public_surface`.
"""

import dataclasses
import inspect
from pathlib import Path

import click
from jaxhooks_tpu import cli as tpu_cli

import jaxhooks as jh
from jaxhooks import cli

RECORD = Path(__file__).with_name("public_surface.txt")


def public_objects():
    for module, prefix in ((jh, "jh"), (jh.debug, "jh.debug")):
        for name in sorted(set(module.__all__) - {"debug"}):
            yield f"{prefix}.{name}", getattr(module, name)


def signature(function):
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters))


def describe(name, value):
    if not inspect.isclass(value):
        yield name + signature(value)
        return
    ours = [base for base in value.__mro__ if base.__module__.startswith("jaxhooks")]
    made = any("__init__" in vars(base) or "__new__" in vars(base) for base in ours)
    yield name + (signature(value) if made else "")
    fields = (
        [field.name for field in dataclasses.fields(value)]
        if dataclasses.is_dataclass(value)
        else []
    )
    for member in sorted({*fields, *vars(value)}):
        overrides = value is not jh.Hook and issubclass(value, jh.Hook) and hasattr(jh.Hook, member)
        if not member.startswith("_") and not overrides:
            found = getattr(value, member, None)
            yield f"{name}.{member}" + (signature(found) if inspect.isroutine(found) else "")


def commands(name, command):
    if isinstance(command, click.Group):
        for child in sorted(command.commands):
            yield from commands(f"{name} {child}", command.commands[child])
    else:
        shown = [p for p in command.params if not getattr(p, "hidden", False)]
        yield " ".join([name, *("/".join(p.opts + p.secondary_opts) for p in shown)])


def surface():
    lines = [line for name, value in public_objects() for line in describe(name, value)]
    return [*lines, *commands("jaxhooks", cli.main), *commands("jaxhooks-tpu", tpu_cli.main)]


def test_the_public_surface_is_the_recorded_one():
    assert surface() == RECORD.read_text().splitlines()


def test_every_public_name_and_command_is_explained():
    reference = (Path(__file__).parents[1] / "docs" / "api.md").read_text()
    for name, value in public_objects():
        assert inspect.getdoc(value), name
        assert f"`{name.removeprefix('jh.')}" in reference, name
    for name in cli.main.commands:
        assert f"`jaxhooks {name}" in reference, name


if __name__ == "__main__":
    RECORD.write_text("\n".join(surface()) + "\n")

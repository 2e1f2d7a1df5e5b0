"""The public names, signatures and options change only on purpose, and break no released program.

After adding to them, record that with `python -m tests.test_public_surface`. That leaves the
records of released versions, tests/fixtures/surface-*.txt, as they are.
"""

import ast
import dataclasses
import inspect
import re
from pathlib import Path

import click
import pytest
from jaxhooks_tpu import cli as tpu_cli

import jaxhooks as jh
from jaxhooks import cli

RECORD = Path(__file__).with_name("public_surface.txt")
RELEASED = sorted(RECORD.with_name("fixtures").glob("surface-*.txt"))
MADE_BY_US = {
    "jh.Activity",
    "jh.Context",
    "jh.Member",
    "jh.Program",
    "jh.Signature",
    "jh.debug.Job",
    "jh.debug.PastStep",
}  # from private objects
# Defaults that gave a wrong result.
CORRECTED = {
    "best_checkpoint(workdir, metric='eval/loss', *, best='min')": (
        "best_checkpoint(workdir, metric='eval/loss', *, best=None)"
    ),
    "keep_best=None, best='min'": "keep_best=None, best=None",
    "keep_best(metric, best='min')": "keep_best(metric, best=None)",
    "patience=3, best='min'": "patience=3, best=None",
    "epochs=None, shuffle=True": "epochs=None, shuffle=None",
    "MlflowWriter(experiment='Default'": "MlflowWriter(experiment=None",
}
OVERRIDDEN = ("jh.Hook.", "jh.Writer.")  # we call the user's, so not even a default may be added


def public_objects():
    for module, prefix in ((jh, "jh"), (jh.debug, "jh.debug")):
        for name in sorted(set(module.__all__) - {"debug"}):
            yield f"{prefix}.{name}", getattr(module, name)


def signature(function):
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
        and not (parameter.name.startswith("_") and parameter.kind is parameter.KEYWORD_ONLY)
    ]
    return str(inspect.Signature(parameters)).replace("<factory>", "...")


def describe(name, value):
    if not inspect.isclass(value):
        yield name + signature(value)
        return
    ours = [base for base in value.__mro__ if base.__module__.startswith("jaxhooks")]
    made = any("__init__" in vars(base) or "__new__" in vars(base) for base in ours)
    yield name + (signature(value) if made and name not in MADE_BY_US else "")
    for base in value.__mro__[1:-1]:
        if base is jh.Hook or base.__module__ == "builtins":
            yield f"{name} is a {base.__name__}"
    members = {member for base in ours for member in vars(base)}
    members.update(re.findall(r"\bself\.(\w+)", "".join(map(inspect.getsource, ours))))
    if dataclasses.is_dataclass(value):
        members.update(field.name for field in dataclasses.fields(value))
    if value is not jh.Hook and issubclass(value, jh.Hook):
        members -= set(dir(jh.Hook))
    for member in sorted(member for member in members if not member.startswith("_")):
        found = getattr(value, member, None)
        is_method = inspect.isroutine(found) and callable(found)
        yield f"{name}.{member}" + (signature(found) if is_method else "")


def commands(name, command):
    if isinstance(command, click.Group):
        for child in sorted(command.commands):
            yield from commands(f"{name} {child}", command.commands[child])
        return
    yield name
    arguments = [p for p in command.params if isinstance(p, click.Argument)]
    for parameter in command.params:
        is_argument = parameter in arguments
        words = [f"#{arguments.index(parameter) + 1}"] if is_argument else parameter.opts
        plain = isinstance(parameter.default, str | int | float) and parameter.default is not False
        for word in [] if getattr(parameter, "hidden", False) else words + parameter.secondary_opts:
            yield f"{name} {word}"
            yield from [f"{name} {word} is required"] * parameter.required
            yield from [f"{name} {word} is {parameter.default!r} by default"] * plain


def surface():
    lines = [line for name, value in public_objects() for line in describe(name, value)]
    return [*lines, *commands("jaxhooks", cli.main), *commands("jaxhooks-tpu", tpu_cli.main)]


def parameters_of(text):
    """The positional names, each name's default or None, and whether it takes * and **."""
    found = ast.parse(f"def f{text}: ...").body[0].args
    positional = [each.arg for each in found.posonlyargs + found.args]
    defaults = [None] * (len(positional) - len(found.defaults)) + found.defaults + found.kw_defaults
    names = positional + [each.arg for each in found.kwonlyargs]
    shown = {
        name: value and ast.unparse(value) for name, value in zip(names, defaults, strict=True)
    }
    return positional, shown, {star for star in ("vararg", "kwarg") if getattr(found, star)}


def takes_the_same_calls(old, new):
    (order, defaults, stars), (new_order, new_defaults, new_stars) = map(parameters_of, (old, new))
    return (
        new_order[: len(order)] == order
        and stars <= new_stars
        and defaults.keys() <= new_defaults.keys()
        and all(new_defaults[name] == value for name, value in defaults.items() if value)
        and all(value for name, value in new_defaults.items() if name not in defaults)
    )


def breaks(released, current):
    """The names that a program written against `released` could no longer use as it does."""
    old, new = (
        dict(re.fullmatch(r"([^(]*)(.*)", line).groups() for line in lines)
        for lines in (released, current)
    )
    for name, was in old.items():
        if name not in new:
            yield from [] if name.endswith(" is required") else [name]
        elif was and was != new[name]:
            fits = new[name] and not name.startswith(OVERRIDDEN)
            yield from [] if fits and takes_the_same_calls(was, new[name]) else [name]
        elif not was and new[name] and not takes_the_same_calls("()", new[name]):
            yield name
    for name in new.keys() - old.keys():
        if name.endswith(" is required") and name.rsplit(" ", 3)[0] in old:
            yield name


def test_the_public_surface_is_the_recorded_one():
    assert surface() == RECORD.read_text().splitlines()


def test_no_released_program_is_broken():
    assert RELEASED
    for path in RELEASED:
        released = path.read_text()
        for old, new in CORRECTED.items():
            released = released.replace(old, new)
        assert list(breaks(released.splitlines(), surface())) == []


@pytest.mark.parametrize(
    ("old", "new", "is_broken"),
    [
        ("jh.f(a, *, b=1)", "jh.f(a, c=2, *, b=1, d=None)", False),
        ("jh.f(a, *, b)", "jh.f(a, b=1)", False),
        ("jh.f(a)", "jh.g(a)", True),
        ("jh.f(a)", "jh.f(b)", True),
        ("jh.f(a)", "jh.f(a, *, b)", True),
        ("jh.f(a, b)", "jh.f(a, *, b)", True),
        ("jh.f(a, b=1)", "jh.f(a, c=1, b=1)", True),
        ("jh.f(a=1)", "jh.f(a=2)", True),
        ("jh.f(a=None)", "jh.f(a)", True),
        ("jh.f(**more)", "jh.f()", True),
        ("jh.C.f()", "jh.C.f", True),
        ("jh.C", "jh.C(a)", True),
        ("jh.Hook.end(ctx)", "jh.Hook.end(ctx, why=None)", True),
        ("jh.E is a RuntimeError", "jh.E is a ValueError", True),
        ("cmd,cmd -x,cmd -x is required", "cmd,cmd -x", False),
        ("cmd,cmd -x", "cmd,cmd -x,cmd -x is required", True),
        ("cmd,cmd -x is 1 by default", "cmd,cmd -x is 2 by default", True),
    ],
)
def test_a_break_is_told_from_an_addition(old, new, is_broken):
    old, new = (re.split(",(?=cmd)", text) for text in (old, new))
    assert bool(list(breaks(old, new))) == is_broken


def test_every_public_name_and_command_is_explained():
    reference = (Path(__file__).parents[1] / "docs" / "api.md").read_text()
    for name, value in public_objects():
        assert inspect.getdoc(value), name
        assert f"`{name.removeprefix('jh.')}" in reference, name
    for name in cli.main.commands:
        assert f"`jaxhooks {name}" in reference, name


if __name__ == "__main__":
    RECORD.write_text("\n".join(surface()) + "\n")

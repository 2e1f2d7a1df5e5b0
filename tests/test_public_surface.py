"""What a release's docs showed keeps working, unless the changelog names the break.

tests/fixtures/surface-*.txt record the releases. `python -m tests.test_public_surface` prints the
record of a new one.
"""

import ast
import dataclasses
import functools
import inspect
import re
from pathlib import Path

import click
import pytest
from jaxhooks_tpu import cli as tpu_cli

import jaxhooks as jh
from jaxhooks import cli

ROOT = Path(__file__).parents[1]
RELEASED = sorted(ROOT.glob("tests/fixtures/surface-*.txt"))
NEVER_DOCUMENTED = {"jh.Schedule.steps_in", "jh.debug.Origin.notes"}  # but in those records
MADE_BY_US = {
    "jh.Activity",
    "jh.Context",
    "jh.Member",
    "jh.Program",
    "jh.Signature",
    "jh.debug.Job",
    "jh.debug.PastStep",
}  # from private objects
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


@functools.cache
def words_of_the_docs():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    text = "\n".join(page.read_text() for page in pages if page.name != "internals.md")
    return words_in_code(text)


def words_in_code(markdown):
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", markdown, re.DOTALL))
    return {*re.findall(r"\w+", code), *re.findall(r"[\w-]+", code)}


def last_word(name):
    """`jh.Loop.save` gives `save`, and `jaxhooks demo --steps is required` gives `--steps`."""
    return re.split(r"[. ]", re.split(r"\(| is | #", name)[0])[-1]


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


def broken_parameters(old, new):
    """The parameters through which a call that fitted `old` could fail or differ under `new`."""
    order, defaults, stars = parameters_of(old)
    new_order, new_defaults, new_stars = parameters_of(new)
    yield from stars - new_stars
    for place, name in enumerate(order):
        if new_order[place : place + 1] != [name]:
            yield name
    for name, value in defaults.items():
        if name not in new_defaults or (value and new_defaults[name] != value):
            yield name
    for name, value in new_defaults.items():
        if name not in defaults and not value:
            yield name


def by_name(lines):
    return dict(re.fullmatch(r"([^(]*)(.*)", line).groups() for line in lines)


def breaks(released, current):
    """What a released program could no longer use: each a name, or a name and its parameter."""
    old = by_name(released)
    new = by_name(current)
    for name, was in old.items():
        now = new.get(name)
        if now == was or name in NEVER_DOCUMENTED:
            continue
        if now is None and name.endswith(" is required"):
            continue
        if not now or name.startswith(OVERRIDDEN):
            yield (name,)
        else:
            yield from ((name, parameter) for parameter in broken_parameters(was or "()", now))
    for name in new.keys() - old.keys():
        if name.endswith(" is required") and name.rsplit(" ", 3)[0] in old:
            yield (name,)


def is_named(broken, changelog):
    """Whether one row of the upgrade tables has each part of `broken` as code."""
    rows = [row for row in changelog.splitlines() if row.startswith("| ")]
    return any(set(map(last_word, broken)) <= words_in_code(row) for row in rows)


def test_the_changelog_names_every_break_of_a_released_program():
    assert RELEASED
    changelog = (ROOT / "CHANGELOG.md").read_text()
    current = surface()
    for path in RELEASED:
        found = set(breaks(path.read_text().splitlines(), current))
        assert {broken for broken in found if not is_named(broken, changelog)} == set()


def test_a_row_excuses_only_the_break_that_it_names():
    changelog = "| `f(old=)` is gone, and other is not. | Use `cmd --new`. |\n| `g` | `other` |"
    assert is_named(("jh.f", "old"), changelog)
    assert is_named(("cmd --new is required",), changelog)
    assert not is_named(("jh.f", "other"), changelog)
    assert not is_named(("jh.h",), changelog)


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
    reference = (ROOT / "docs" / "api.md").read_text()
    for name, value in public_objects():
        assert inspect.getdoc(value), name
        assert f"`{name.removeprefix('jh.')}" in reference, name
    for name in cli.main.commands:
        assert f"`jaxhooks {name}" in reference, name


def test_every_name_that_the_docs_show_exists():
    text = "\n".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    text = re.sub(r"\bctx\.", "jh.Context.", text)
    shown = set(re.findall(r"\bjh\.(?:debug\.|Context\.)?\w+", text))
    assert shown - by_name(surface()).keys() <= {"jh.debug", "jh.NAME"}


if __name__ == "__main__":
    for line in surface():
        if not line.startswith("jh.") or last_word(line) in words_of_the_docs():
            print(line)

"""Jinja, set up so that users' names, configs and source stay text."""

import functools

import jinja2
from markupsafe import Markup

from jaxhooks.escaping import presentable


@functools.cache
def environment(package: str) -> jinja2.Environment:
    """For the templates of that package. They can also use those of the report."""
    return jinja2.Environment(
        loader=jinja2.ChoiceLoader([*map(jinja2.PackageLoader, (package, "jaxhooks.reports"))]),
        autoescape=True,
        finalize=_without_secrets,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def _without_secrets(value: object) -> object:
    return presentable(value) if isinstance(value, str) and not isinstance(value, Markup) else value

"""Each planted bug is found once and on its line, and no healthy step gets a finding."""

import importlib
import inspect
import linecache
import pkgutil

import pytest

import jaxhooks as jh
from tests.debug.linting import corpus

# The mark is on a line that the step's program does not hold. This is in the line that is named.
ELSEWHERE = {}
MISSED = {}


def cases(kind):
    for found in pkgutil.iter_modules(corpus.__path__):
        if kind in found.name:
            module = importlib.import_module(f"{corpus.__name__}.{found.name}")
            marks = [pytest.mark.heavy] if "blind" in found.name else []
            for name, case in inspect.getmembers(module, inspect.isfunction):
                if case.__module__ == module.__name__ and not name.startswith("_"):
                    yield pytest.param(case, id=name, marks=marks)


def linted(case):
    findings = jh.debug.lint(**case())
    assert [text for text in findings.passed_over if "it failed" in text] == []
    return findings


@pytest.mark.devices(8)
@pytest.mark.parametrize("case", list(cases("bugs")))
def test_a_planted_bug_gives_one_finding_on_its_line(case):
    findings = linted(case)
    assert [(each.code, each.file) for each in findings] == [
        (case.__doc__.partition(":")[0], inspect.getfile(case))
    ]
    source = linecache.getline(findings[0].file, findings[0].line)
    if "# bug" in inspect.getsource(case):
        assert ELSEWHERE.get(case.__name__, "# bug") in source


@pytest.mark.devices(8)
@pytest.mark.parametrize("case", list(cases("healthy")))
def test_a_healthy_step_gives_none(case):
    assert str(linted(case)) == "No findings."

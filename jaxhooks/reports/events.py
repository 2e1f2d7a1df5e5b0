"""What has happened to a job, by step: the marks on its curves, and the list below them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from jaxhooks import exact_json
from jaxhooks.population.groups import members_in_words
from jaxhooks.population.members import COPIED_CURVE, MEDIAN, SET_CURVES, split_curve_name
from jaxhooks.reports.facts import Facts
from jaxhooks.workdir.failure_reports import NAN, SPIKES

# Each kind's sign and name, the gravest first.
KINDS = {
    "nan": ("✕", "not finite"),
    "spike": ("▲", "spike"),
    "rollback": ("◄", "rollback"),
    "best": ("★", "best step"),
    "change": ("◆", "change"),
    "restart": ("►", "restart"),
}
_MOST_OF_A_CURVE = 200
_STEP_IN_REPORT = re.compile(r"(?:In member (\d+) .*?: )?At step (\d+) ")


class Event(NamedTuple):
    """`kind` is one of `KINDS`. `text` is the rest of a report, and may have source lines."""

    step: int
    kind: str
    title: str
    text: str = ""


def events_of(facts: Facts) -> list[Event]:
    """In the order of their steps."""
    events = [*_starts_and_rollbacks(facts), *_changes(facts), *_reports(facts)]
    events += _failures_of_members(facts)
    return sorted(events, key=lambda event: event.step)


def gravest(events: list[Event], most: int) -> list[Event]:
    """At most that many, in their order: of each kind in turn, the latest."""
    later: Counter[str] = Counter()
    turns = []
    for place, event in reversed([*enumerate(events)]):
        turns.append((later[event.kind], [*KINDS].index(event.kind), place))
        later[event.kind] += 1
    return [events[place] for place in sorted(place for _, _, place in sorted(turns)[:most])]


def _starts_and_rollbacks(facts: Facts) -> Iterator[Event]:
    course = facts.record.get("course") or {}
    jumps = {step for step, _ in course.get("jumps", ())}
    if course.get("forked_at") is not None:
        yield Event(course["forked_at"], "restart", "The job took over from another.")
    counts: Counter[tuple[int, str]] = Counter()
    for step, cause in facts.rewinds:
        if not cause:  # an older log
            cause = "rollback" if step in jumps and not counts[step, "rollback"] else "start"
        counts[step, cause] += 1
    for step in jumps:  # those of a parent, and of a job with no logs
        counts[step, "rollback"] = max(1, counts[step, "rollback"])
    for (step, cause), count in counts.items():
        times = f" {count} times" if count > 1 else ""
        if cause == "start":
            yield Event(step, "restart", f"The job resumed from here{times}.")
        elif cause == "rollback" and count:
            why = [each.text for each in facts.notices if f"back to step {step}," in each.text]
            title = f"The job was rolled back to here{times}."
            yield Event(step, "rollback", title, "\n".join(why))


def _changes(facts: Facts) -> Iterator[Event]:
    values: dict[int, list[str]] = defaultdict(list)
    members: dict[tuple[int, str], list[int]] = defaultdict(list)
    for curve, series in facts.history.items():
        if not curve.startswith((SET_CURVES, COPIED_CURVE)):
            continue
        name, member = split_curve_name(curve)
        name = name.removeprefix(SET_CURVES)
        steps = series.steps[-_MOST_OF_A_CURVE:].tolist()
        for step, value in zip(steps, series.values[-_MOST_OF_A_CURVE:], strict=True):
            if member in (None, MEDIAN):
                values[step].append(f"{name}={value:.6g}")
            else:
                members[step, name].append(int(member or 0))
    sentences = defaultdict(list, {step: [f"Set {', '.join(x)}."] for step, x in values.items()})
    for (step, name), which in members.items():
        others = set(which).difference(members.get((step, COPIED_CURVE), ()))
        if name == COPIED_CURVE:
            sentences[step].append(f"Copies replaced {members_in_words(sorted(which), 5)}.")
        elif others:
            sentences[step].append(f"Set {name} in {members_in_words(sorted(others), 5)}.")
    for step in (facts.record.get("course") or {}).get("replaced_at", ()):
        sentences.setdefault(step, ["A hook replaced the state."])
    for step, said in sentences.items():
        yield Event(step, "change", " ".join(said))


def _reports(facts: Facts) -> Iterator[Event]:
    """A NaN or a spike may be on record in several places. The fullest account counts."""
    kept = facts.failure_reports
    texts = [("nan", text) for text in kept.get(NAN, ())]
    texts += [("spike", text) for text in kept.get(SPIKES, ())]
    kinds = {"non-finite": "nan", "spike": "spike"}
    texts += [(kinds[each.code], each.text) for each in facts.notices if each.code in kinds]
    for state in facts.hook_states("spikes", "unexplained", "rollbacks"):
        texts += [("spike", spike["report"]) for spike in exact_json.decode(state["spikes"])]
    start = facts.start
    if start and start.reason in ("nan", "spike"):
        texts.append((start.reason, start.detail.partition(": ")[2]))

    fullest = {}
    for kind, text in sorted(texts, key=lambda each: len(each[1])):
        found = _STEP_IN_REPORT.match(text)
        if found:
            title, _, rest = text.partition("\n")
            fullest[kind, *found.groups()] = Event(int(found[2]), kind, title, rest.strip("\n"))
    yield from fullest.values()
    if "nan/skips" in facts.history:
        for step in facts.history["nan/skips"].steps[-_MOST_OF_A_CURVE:].tolist():
            yield Event(step, "nan", "The update was not finite, and was skipped.")


def _failures_of_members(facts: Facts) -> Iterator[Event]:
    failed = defaultdict(list)
    for curve, series in facts.history.items():
        if curve.startswith("failed_at/"):
            member = split_curve_name(curve)[1] or ""
            for step in series.values[series.values >= 0] if member.isdigit() else ():
                failed[int(step)].append(int(member))
    for step, members in failed.items():
        yield Event(step, "nan", f"Retired {members_in_words(sorted(members), 5)}.")

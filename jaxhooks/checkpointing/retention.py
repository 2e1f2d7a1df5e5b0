"""Which checkpoints stay: by the rules of this start, and by those that the workdir remembers.

`retention.json` holds what each explicit rule kept at its last save. While the default rule is the
one that prunes, those steps stay even if the rule is gone from the program, and the rules that are
plain numbers go on applying. A start that prunes by its own rules alone replaces that record.

A rule may keep a step for only some members of a population. Such a checkpoint can be thinned.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple, Self

from etils import epath

from jaxhooks.checkpointing.store import CheckpointInfo
from jaxhooks.errors import RetentionError, summary_of
from jaxhooks.workdir import files
from jaxhooks.workdir.documents import Format
from jaxhooks.workdir.lock import WorkdirLock

_NAME = "retention.json"
_FORMAT = Format(1, RetentionError)
_UNKNOWN_RULES = "rules that were not recorded"
_NO_RULE = "saved on request"
_MOST_UNTHINNED = 8  # while members alone keep no more checkpoints than this, they stay whole


class Kept(NamedTuple):
    """A step that is kept: for one member, or with None for all that its checkpoint has."""

    step: int
    member: int | None = None


# A `Retention`, or a rule of a built-in hook that may also keep steps for single members.
Rule = Callable[[Sequence[CheckpointInfo]], Collection[int | Kept]]


@dataclass(frozen=True)
class KeepRule:
    """A retention that can be stored: the newest `count` checkpoints, or every `count`th step.

    With a count of None it keeps all.
    """

    kind: Literal["keep", "keep_every"]
    count: int | None

    def __call__(self, checkpoints: Sequence[CheckpointInfo]) -> list[int]:
        steps = [checkpoint.step for checkpoint in checkpoints]
        if self.count is None:
            return steps
        if self.kind == "keep":
            return steps[-self.count :]
        return [step for step in steps if step % self.count == 0]

    def __str__(self) -> str:
        return f"{self.kind}={self.count}"


DEFAULT_RULE = KeepRule("keep", 5)


@dataclass(frozen=True)
class _RememberedRules:
    """The content of `retention.json`.

    Attributes:
        rules: the explicit rules that can be applied without the program that gave them.
        kept: by the name of each explicit rule, what it last kept.
    """

    rules: list[KeepRule] = field(default_factory=list)
    kept: dict[str, set[Kept]] = field(default_factory=dict)

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        rules = [KeepRule(**rule) for rule in fields["rules"]]
        kept = {}
        for name, steps in fields["kept"].items():
            members = dict(fields.get("members", {}).get(name, ()))
            kept[name] = {
                Kept(step, member)
                for step in map(operator.index, steps)
                for member in members.get(step, [None])
            }
        return cls(rules, kept)

    def to_fields(self) -> dict[str, Any]:
        """A release that does not know "members" keeps the steps in "kept" whole."""
        steps = {name: sorted({each.step for each in kept}) for name, kept in self.kept.items()}
        fields = {"rules": [asdict(rule) for rule in self.rules], "kept": steps}
        members = {name: sorted(_for_members(kept).items()) for name, kept in self.kept.items()}
        members = {name: pairs for name, pairs in members.items() if pairs}
        return {**fields, "members": members} if members else fields


@dataclass(frozen=True)
class Pruning:
    """A retention whose choice is made, so that the saving thread calls no hook.

    Attributes:
        staying: the steps that it means to keep. If one is gone, it deletes nothing this time.
        doomed: the steps to delete.
        members: the steps to thin, and the members to keep of each.
        remember: records the choice, before anything is deleted.
        error: what choosing has raised. The save is committed first, and then fails with it.
    """

    staying: Collection[int] = ()
    doomed: Collection[int] = ()
    members: Mapping[int, Collection[int]] = field(default_factory=dict)
    remember: Callable[[], None] = lambda: None
    error: RetentionError | None = None

    def __call__(self, checkpoints: Sequence[CheckpointInfo]) -> list[int]:
        if self.error:
            raise self.error
        self.remember()
        present = [each.step for each in checkpoints]
        if not self._finds_all(checkpoints):
            return present
        return [step for step in present if step not in self.doomed]

    def thinning(self, checkpoints: Sequence[CheckpointInfo]) -> Mapping[int, Collection[int]]:
        return self.members if self._finds_all(checkpoints) else {}

    def _finds_all(self, checkpoints: Sequence[CheckpointInfo]) -> bool:
        return set(self.staying).issubset(each.step for each in checkpoints)


class Retentions:
    """The retentions that a job's hooks have given, and the workdir's memory of earlier ones."""

    def __init__(self, workdir: epath.Path | None, lock: WorkdirLock) -> None:
        self._workdir = workdir
        self._lock = lock
        self._given: list[Rule] = []
        self._stored: _RememberedRules | None = None

    def __bool__(self) -> bool:
        return bool(self._given)

    def add(self, retention: Rule) -> None:
        self._given.append(retention)

    @property
    def honours_earlier_starts(self) -> bool:
        """Whether earlier rules hold, as they do unless this start says how many to keep."""
        return not self._given or DEFAULT_RULE in self._given

    def choose(
        self,
        checkpoints: Sequence[CheckpointInfo],
        bests: Mapping[str, set[Kept]],
        needed: set[Kept],
    ) -> Pruning:
        """What to delete and to thin after the save of the last of `checkpoints`.

        `bests` has the steps that this start keeps for their scores, by the name of the rule. The
        steps that are `needed` stay too, and are not remembered.
        """
        earlier = _RememberedRules()
        if self.honours_earlier_starts:
            earlier = self._recall(checkpoints)
        # A later step than the newest was abandoned, and will be another checkpoint if it returns.
        newest = checkpoints[-1].step
        kept = {name: {k for k in each if k.step <= newest} for name, each in earlier.kept.items()}
        kept.update(self._apply_explicit_rules(checkpoints))
        kept.update(bests)
        own_rules = [r for r in self._given if isinstance(r, KeepRule) and r != DEFAULT_RULE]
        rules = [*dict.fromkeys([*earlier.rules, *own_rules])]
        remembered = _RememberedRules(rules, kept)

        if DEFAULT_RULE in self._given:
            rules = [*rules, DEFAULT_RULE]
        wanted = needed.union(*kept.values(), *(map(Kept, rule(checkpoints)) for rule in rules))
        steps = {each.step for each in checkpoints}
        staying = steps & {each.step for each in wanted}
        members = _to_thin(checkpoints, wanted)
        return Pruning(
            staying, steps - staying, members, functools.partial(self._store, remembered)
        )

    def _apply_explicit_rules(self, checkpoints: Sequence[CheckpointInfo]) -> dict[str, set[Kept]]:
        """What each rule keeps, by its name. A job with no rule keeps all it saves."""
        if not self._given:
            return {_NO_RULE: {Kept(checkpoint.step) for checkpoint in checkpoints}}
        choices = defaultdict(list)
        for retention in self._given:
            if retention == DEFAULT_RULE:
                continue
            try:
                choices[_name_of(retention)].append({*map(_as_kept, retention(checkpoints))})
            except Exception as error:
                raise RetentionError(
                    f"choosing which to keep raised {summary_of(error)}"
                ) from error
        # If one of several with a name is gone, nobody can tell which. So their number counts too.
        return {
            name if len(each) == 1 else f"{name} x{len(each)}": set[Kept]().union(*each)
            for name, each in choices.items()
        }

    def _recall(self, checkpoints: Sequence[CheckpointInfo]) -> _RememberedRules:
        """The rules that the workdir remembers.

        Without a record, any of the earlier checkpoints may be one that a rule has kept.
        """
        assert self._workdir is not None
        if self._stored is None:
            path = self._workdir / _NAME
            self._stored = _FORMAT.read_if_intact(path, _RememberedRules.from_fields)
        if self._stored is not None:
            return self._stored
        earlier_steps = {Kept(checkpoint.step) for checkpoint in checkpoints[:-1]}
        return _RememberedRules(kept={_UNKNOWN_RULES: earlier_steps} if earlier_steps else {})

    def _store(self, remembered: _RememberedRules) -> None:
        assert self._workdir is not None
        if remembered != self._stored:
            self._lock.require()
            content = _FORMAT.encode(remembered.to_fields())
            # This works on a full disk too, which the deletions that follow may relieve.
            files.rewrite(self._workdir / _NAME, content, content)
            self._stored = remembered


def _as_kept(choice: int | Kept) -> Kept:
    return choice if isinstance(choice, Kept) else Kept(int(choice))


def _for_members(kept: Collection[Kept]) -> dict[int, list[int]]:
    """The steps that are kept only for some members, and those members."""
    whole = {step for step, member in kept if member is None}
    members = defaultdict(list)
    for step, member in kept:
        if member is not None and step not in whole:
            members[step].append(member)
    return {step: sorted(each) for step, each in members.items()}


def _to_thin(checkpoints: Sequence[CheckpointInfo], kept: Collection[Kept]) -> dict[int, list[int]]:
    """The members to keep of each checkpoint that need not be whole. The newest always is."""
    members = _for_members(kept)
    found = [each for each in checkpoints[:-1] if each.step in members]
    if len(found) <= _MOST_UNTHINNED:
        found = [each for each in found if each.is_thinned]
    return {each.step: members[each.step] for each in found}


def _name_of(retention: Rule) -> str:
    """A name that the same rule has again at the next start."""
    if isinstance(retention, KeepRule):
        return str(retention)
    return getattr(retention, "__qualname__", type(retention).__qualname__)

"""Which checkpoints stay: by the rules of this start, and by those that the workdir remembers.

`retention.json` holds what each explicit rule kept at its last save. While the default rule is the
one that prunes, those steps stay even if the rule is gone from the program, and the rules that are
plain numbers go on applying. A start that prunes by its own rules alone replaces that record.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

from etils import epath

from jaxhooks.checkpointing.store import CheckpointInfo, Retention
from jaxhooks.errors import RetentionError, summary_of
from jaxhooks.workdir import files
from jaxhooks.workdir.documents import Format
from jaxhooks.workdir.lock import WorkdirLock

_NAME = "retention.json"
_FORMAT = Format(1, RetentionError)
_UNKNOWN_RULES = "rules that were not recorded"
_NO_RULE = "saved on request"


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
        kept: by the name of each explicit rule, the steps that it last kept.
    """

    rules: list[KeepRule] = field(default_factory=list)
    kept: dict[str, list[int]] = field(default_factory=dict)

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        rules = [KeepRule(**rule) for rule in fields["rules"]]
        kept = {name: [*map(operator.index, steps)] for name, steps in fields["kept"].items()}
        return cls(rules, kept)


@dataclass(frozen=True)
class Pruning:
    """A retention whose choice is made, so that the saving thread calls no hook.

    Attributes:
        staying: the steps that it means to keep. If one is gone, it deletes nothing this time.
        doomed: the steps to delete.
        remember: records the choice, before anything is deleted.
        error: what choosing has raised. The save is committed first, and then fails with it.
    """

    staying: Collection[int] = ()
    doomed: Collection[int] = ()
    remember: Callable[[], None] = lambda: None
    error: RetentionError | None = None

    def __call__(self, checkpoints: Sequence[CheckpointInfo]) -> list[int]:
        if self.error:
            raise self.error
        self.remember()
        present = [each.step for each in checkpoints]
        if not set(self.staying).issubset(present):
            return present
        return [step for step in present if step not in self.doomed]


class Retentions:
    """The retentions that a job's hooks have given, and the workdir's memory of earlier ones."""

    def __init__(self, workdir: epath.Path | None, lock: WorkdirLock) -> None:
        self._workdir = workdir
        self._lock = lock
        self._given: list[Retention] = []
        self._stored: _RememberedRules | None = None

    def __bool__(self) -> bool:
        return bool(self._given)

    def add(self, retention: Retention) -> None:
        self._given.append(retention)

    @property
    def honours_earlier_starts(self) -> bool:
        """Whether earlier rules hold, as they do unless this start says how many to keep."""
        return not self._given or DEFAULT_RULE in self._given

    def choose(
        self, checkpoints: Sequence[CheckpointInfo], bests: Mapping[str, set[int]], needed: set[int]
    ) -> Pruning:
        """What to delete after the save of the last of `checkpoints`.

        `bests` has the steps that this start keeps for their scores, by the name of the rule. The
        steps that are `needed` stay too, and are not remembered.
        """
        earlier = _RememberedRules()
        if self.honours_earlier_starts:
            earlier = self._recall(checkpoints)
        # A later step than the newest was abandoned, and will be another checkpoint if it returns.
        newest = checkpoints[-1].step
        kept = {name: {s for s in steps if s <= newest} for name, steps in earlier.kept.items()}
        kept.update(self._apply_explicit_rules(checkpoints))
        kept.update(bests)
        own_rules = [r for r in self._given if isinstance(r, KeepRule) and r != DEFAULT_RULE]
        rules = [*dict.fromkeys([*earlier.rules, *own_rules])]
        remembered = _RememberedRules(rules, {name: sorted(kept[name]) for name in kept})

        if DEFAULT_RULE in self._given:
            rules = [*rules, DEFAULT_RULE]
        staying = needed.union(*kept.values(), *(rule(checkpoints) for rule in rules))
        steps = {each.step for each in checkpoints}
        return Pruning(steps & staying, steps - staying, functools.partial(self._store, remembered))

    def _apply_explicit_rules(self, checkpoints: Sequence[CheckpointInfo]) -> dict[str, set[int]]:
        """The steps that each rule keeps, by its name. A job with no rule keeps all it saves."""
        if not self._given:
            return {_NO_RULE: {checkpoint.step for checkpoint in checkpoints}}
        choices = defaultdict(list)
        for retention in self._given:
            if retention == DEFAULT_RULE:
                continue
            try:
                choices[_name_of(retention)].append({*map(int, retention(checkpoints))})
            except Exception as error:
                raise RetentionError(
                    f"choosing which to keep raised {summary_of(error)}"
                ) from error
        # If one of several with a name is gone, nobody can tell which. So their number counts too.
        return {
            name if len(each) == 1 else f"{name} x{len(each)}": set[int]().union(*each)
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
        earlier_steps = [checkpoint.step for checkpoint in checkpoints[:-1]]
        return _RememberedRules(kept={_UNKNOWN_RULES: earlier_steps} if earlier_steps else {})

    def _store(self, remembered: _RememberedRules) -> None:
        assert self._workdir is not None
        if remembered != self._stored:
            self._lock.require()
            content = _FORMAT.encode(asdict(remembered))
            # This works on a full disk too, which the deletions that follow may relieve.
            files.rewrite(self._workdir / _NAME, content, content)
            self._stored = remembered


def _name_of(retention: Retention) -> str:
    """A name that the same rule has again at the next start."""
    if isinstance(retention, KeepRule):
        return str(retention)
    return getattr(retention, "__qualname__", type(retention).__qualname__)

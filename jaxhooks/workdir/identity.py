"""A job's id, config and members, which last through its starts."""

import os
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from etils import epath

from jaxhooks import exact_json
from jaxhooks.config import Config
from jaxhooks.population.members import MemberConfig
from jaxhooks.redaction import redacted
from jaxhooks.workdir import files
from jaxhooks.workdir.documents import Format
from jaxhooks.workdir.lock import last_start

_NAME = "job.json"
_FORMAT = Format(1)


@dataclass(frozen=True)
class Identity:
    """What job.json holds.

    Attributes:
        home: the workdir in which the job last started, if that is known.
    """

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    config: Config = field(default_factory=dict)
    members: Sequence[MemberConfig] = ()
    home: str | None = None

    @classmethod
    def read(cls, workdir: epath.Path) -> Self | None:
        """The job's identity, which is None unless it has had a config, members or a tracker."""

        def of(fields: dict[str, Any]) -> Any:
            members = [*map(dict, exact_json.decode(fields.get("members", [])))]
            config = redacted(dict(fields["config"]))
            return cls(str(fields["id"]), config, members, fields.get("home"))

        return _FORMAT.read_if_intact(workdir / _NAME, of)

    def write(self, workdir: epath.Path) -> None:
        fields = {"id": self.id, "home": self.home, "config": self.config}
        fields |= {"members": exact_json.encode([*self.members])} if self.members else {}
        files.write(workdir / _NAME, _FORMAT.encode(fields, indent=2))

    def taken_up_in(self, workdir: epath.Path | None) -> Self:
        """The identity of a start in `workdir`. A copy gets a new id, and a moved workdir does not.

        Call it once that start is recorded.
        """
        if workdir is None:
            return self
        home = os.fspath(workdir)
        if "://" not in home:
            home = os.path.realpath(home)  # a link, such as `latest`, may later lead elsewhere
        if self.home not in (None, home) and self._has_original_beside(workdir):
            return replace(self, id=Identity().id, home=home)
        return replace(self, home=home)

    def _has_original_beside(self, workdir: epath.Path) -> bool:
        """Whether the job is still in its old home, and that is another folder than `workdir`."""
        assert self.home is not None
        try:
            home = epath.Path(self.home)
            original = Identity.read(home) if files.exists(home / _NAME) else None
            if original is None or original.id != self.id:
                return False
            # One folder can have two paths, as through two mounts. Both then show this start.
            return last_start(home) != last_start(workdir)
        except Exception:  # a second run gets all the curves, but a shared one mixes them for good
            return True

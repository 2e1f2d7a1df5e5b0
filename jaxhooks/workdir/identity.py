"""A job's id and config, which last through its starts."""

import uuid
from dataclasses import asdict, dataclass, field
from typing import Self

from etils import epath

from jaxhooks.config import Config
from jaxhooks.workdir import files
from jaxhooks.workdir.documents import Format

_NAME = "job.json"
_FORMAT = Format(1)


@dataclass(frozen=True)
class Identity:
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    config: Config = field(default_factory=dict)

    @classmethod
    def read(cls, workdir: epath.Path) -> Self | None:
        """None unless the job has had a config or a tracker."""
        return _FORMAT.read_if_intact(
            workdir / _NAME, lambda fields: cls(str(fields["id"]), dict(fields["config"]))
        )

    def write(self, workdir: epath.Path) -> None:
        files.write(workdir / _NAME, _FORMAT.encode(asdict(self), indent=2))

"""The event file and metrics.jsonl of one folder under logs/."""

from collections.abc import Mapping

import numpy as np
from etils import epath

from jaxhooks.storage import events, json_lines
from jaxhooks.storage.files import is_remote
from jaxhooks.storage.spool import LocalSpool, RemoteSpool, Spool
from jaxhooks.storage.writer import Histogram, Writer


class LogFiles(Writer):
    """Encodes summaries into `spools`, which someone else stores."""

    def __init__(self, folder: epath.Path) -> None:
        self._events: Spool
        self._lines: Spool
        if is_remote(folder):
            self._events = RemoteSpool(folder, events.next_file_name, events.header())
            self._lines = RemoteSpool(folder, json_lines.next_part_name)
        else:
            self._events = LocalSpool(folder, events.next_file_name, events.header())
            self._lines = LocalSpool(folder, lambda existing: json_lines.FILE_NAME)
        self.spools = (self._events, self._lines)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._events.add(events.scalars(step, values))
        self._lines.add(json_lines.scalars(step, values))

    def histograms(self, step: int, values: Mapping[str, Histogram]) -> None:
        self._events.add(events.histograms(step, values))

    def images(self, step: int, values: Mapping[str, np.ndarray]) -> None:
        self._events.add(events.images(step, values))

    def text(self, step: int, values: Mapping[str, str]) -> None:
        self._events.add(events.text(step, values))

    def rewind(self, step: int) -> None:
        self._events.add_rewind(events.rewind(step))
        self._lines.add_rewind(json_lines.rewind(step))

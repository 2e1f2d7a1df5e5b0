"""The event file and metrics.jsonl of one folder under logs/."""

from collections.abc import Mapping

import numpy as np
from etils import epath

from jaxhooks.summaries import json_lines, tensorboard
from jaxhooks.summaries.buffers import AppendingBuffer, LogBuffer, UploadingBuffer
from jaxhooks.summaries.writer import Histogram, Writer
from jaxhooks.workdir.files import is_remote


class LogFiles(Writer):
    """Encodes summaries into `spools`, which someone else stores."""

    def __init__(self, folder: epath.Path) -> None:
        self._events: LogBuffer
        self._lines: LogBuffer
        if is_remote(folder):
            self._events = UploadingBuffer(folder, tensorboard.next_file_name, tensorboard.header())
            self._lines = UploadingBuffer(folder, json_lines.next_part_name)
        else:
            self._events = AppendingBuffer(folder, tensorboard.next_file_name, tensorboard.header())
            self._lines = AppendingBuffer(folder, lambda existing: json_lines.FILE_NAME)
        self.spools = (self._events, self._lines)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._events.add(tensorboard.scalars(step, values))
        self._lines.add(json_lines.scalars(step, values))

    def histograms(self, step: int, values: Mapping[str, Histogram]) -> None:
        self._events.add(tensorboard.histograms(step, values))

    def images(self, step: int, values: Mapping[str, np.ndarray]) -> None:
        self._events.add(tensorboard.images(step, values))

    def text(self, step: int, values: Mapping[str, str]) -> None:
        self._events.add(tensorboard.text(step, values))

    def rewind(self, step: int) -> None:
        self._events.add_rewind(tensorboard.rewind(step))
        self._lines.add_rewind(json_lines.rewind(step))

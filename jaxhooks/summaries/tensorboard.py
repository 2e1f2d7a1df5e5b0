"""Writes TensorBoard's event files.

Only tensorboardX's messages are used. Its writers lose events at a flush, block for ever after a
failed write, rewrite tags, raise on unusual histograms and upload the whole file again and again.
"""

import io
import re
import struct
import time
from collections.abc import Iterable, Mapping
from typing import Any

import google_crc32c
import numpy as np
from etils import epath
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.plugin_hparams_pb2 import HParamsPluginData
from tensorboardX.proto.types_pb2 import DT_FLOAT, DT_STRING

from jaxhooks.config import Config, as_text, flattened
from jaxhooks.summaries.buffers import FileWriter
from jaxhooks.summaries.writer import Histogram
from jaxhooks.workdir import files

_FILE_NAME = re.compile(r"events\.out\.tfevents\.(\d+)\.jaxhooks")


class TensorBoardWriter(FileWriter):
    def __init__(self, folder: epath.Path) -> None:
        super().__init__(folder, _next_file_name, _header())

    def rewind(self, step: int) -> None:
        # A start purges its own step too. TensorBoard ignores the first start that it sees.
        start = SessionLog(status=SessionLog.START)
        record = _record(Event(wall_time=time.time(), step=step + 1, session_log=start))
        self.buffer.add_rewind(2 * record)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        event = Event(wall_time=time.time(), step=step)
        add = event.summary.value.add
        for name, value in values.items():
            add(tag=name, simple_value=value)
        self.buffer.add(_record(event))

    def histograms(self, step: int, values: Mapping[str, Histogram]) -> None:
        event = Event(wall_time=time.time(), step=step)
        for name, histogram in values.items():
            if histogram.counts.size:
                message = event.summary.value.add(tag=name).histo
                message.min = histogram.edges[0]
                message.max = histogram.edges[-1]
                message.num = histogram.counts.sum()
                message.sum = histogram.sum
                message.sum_squares = histogram.sum_squares
                message.bucket_limit.extend(histogram.edges[1:].tolist())
                message.bucket.extend(histogram.counts.tolist())
        self.buffer.add(_record(event))

    def images(self, step: int, values: Mapping[str, np.ndarray]) -> None:
        from PIL import Image  # few jobs write images

        event = Event(wall_time=time.time(), step=step)
        for name, pixels in values.items():
            png = io.BytesIO()
            Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(png, "PNG")
            message = event.summary.value.add(tag=name).image
            message.height, message.width, message.colorspace = pixels.shape
            message.encoded_image_string = png.getvalue()
        self.buffer.add(_record(event))

    def text(self, step: int, values: Mapping[str, str]) -> None:
        event = Event(wall_time=time.time(), step=step)
        for name, string in values.items():
            message = event.summary.value.add(tag=name)
            message.metadata.plugin_data.plugin_name = "text"
            message.tensor.dtype = DT_STRING
            message.tensor.string_val.append(string.encode(errors="replace"))
        self.buffer.add(_record(event))


def write_hyperparameters(logs: epath.Path, config: Config) -> None:
    """Writes the config in `logs` itself, so that the table has the curves of all logs below.

    It replaces the last start's, since TensorBoard would keep to the first that it reads.
    """
    data = HParamsPluginData(version=0)
    data.session_start_info.SetInParent()
    for name, value in flattened(config).items():
        cell = data.session_start_info.hparams[name]
        if isinstance(value, bool):
            cell.bool_value = value
        elif isinstance(value, int | float) and abs(value) <= 2**53:
            cell.number_value = value
        else:
            cell.string_value = as_text(value)
    event = Event(wall_time=time.time())
    message = event.summary.value.add(tag="_hparams_/session_start_info")
    message.metadata.plugin_data.plugin_name = "hparams"
    message.metadata.plugin_data.content = data.SerializeToString()
    message.tensor.dtype = DT_FLOAT  # the fast reader passes over a summary with no value
    message.tensor.float_val.append(0)
    files.write(logs / "events.out.tfevents.0.jaxhooks", _header() + _record(event))


def _header() -> bytes:
    return _record(Event(wall_time=time.time(), file_version="brain.Event:2"))


def _next_file_name(existing: Iterable[str]) -> str:
    """A new name that sorts last whatever the clock says, since files are read in that order."""
    taken = [int(found[1]) for name in existing if (found := _FILE_NAME.fullmatch(name))]
    return f"events.out.tfevents.{max([time.time_ns() // 1000, *taken]) + 1}.jaxhooks"


def _record(event: Any) -> bytes:
    data = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    return b"".join((length, _checksum(length), data, _checksum(data)))


def _checksum(data: bytes) -> bytes:
    """The masked CRC-32C of the TFRecord format. tensorboardX's own runs in Python."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

"""Writes TensorBoard's event files.

The few messages that they need are encoded here, by the numbers of their fields. The libraries that
define them import PyTorch or TensorFlow if they find one, which would add seconds to every start.
"""

import io
import re
import struct
import time
from collections.abc import Iterable, Mapping

import google_crc32c
import numpy as np
from etils import epath

from jaxhooks.config import Config, as_text, flattened
from jaxhooks.summaries import wire
from jaxhooks.summaries.buffers import FileWriter
from jaxhooks.summaries.writer import Histogram
from jaxhooks.workdir import files

_FILE_NAME = re.compile(r"events\.out\.tfevents\.(\d+)\.jaxhooks")

_FILE_VERSION, _SUMMARY, _SESSION_LOG = 3, 5, 7  # the fields of an Event
_NUMBER, _IMAGE, _HISTOGRAM, _TENSOR, _METADATA = 2, 4, 5, 8, 9  # those of a Summary's value
_DT_FLOAT, _DT_STRING = 1, 7


class TensorBoardWriter(FileWriter):
    def __init__(self, folder: epath.Path) -> None:
        super().__init__(folder, _next_file_name, _header())

    def rewind(self, step: int) -> None:
        # A start purges its own step too. TensorBoard ignores the first start that it sees.
        start = wire.message(_SESSION_LOG, wire.integer(1, 1))
        self.buffer.add_rewind(2 * _event(step + 1, start))

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._add(step, {name: wire.single(_NUMBER, value) for name, value in values.items()})

    def histograms(self, step: int, values: Mapping[str, Histogram]) -> None:
        self._add(step, {name: _histogram(x) for name, x in values.items() if x.counts.size})

    def images(self, step: int, values: Mapping[str, np.ndarray]) -> None:
        self._add(step, {name: _image(pixels) for name, pixels in values.items()})

    def text(self, step: int, values: Mapping[str, str]) -> None:
        self._add(step, {name: _text(string) for name, string in values.items()})

    def _add(self, step: int, values: Mapping[str, bytes]) -> None:
        self.buffer.add(_event(step, _summary(values)))


def write_hyperparameters(logs: epath.Path, config: Config) -> None:
    """Writes the config in `logs` itself, so that the table has the curves of all logs below.

    It replaces the last start's, since TensorBoard would keep to the first that it reads.
    """
    cells = [
        wire.message(1, wire.text(1, name), wire.message(2, _cell(value)))
        for name, value in flattened(config).items()
    ]
    session_start_info = wire.message(3, *cells)
    # The fast reader passes over a summary with no value.
    zero = wire.message(_TENSOR, wire.integer(1, _DT_FLOAT), wire.single(5, 0))
    values = {"_hparams_/session_start_info": _plugin("hparams", session_start_info) + zero}
    files.write(logs / "events.out.tfevents.0.jaxhooks", _header() + _event(0, _summary(values)))


def _cell(value: object) -> bytes:
    """A google.protobuf.Value."""
    if isinstance(value, bool):
        return wire.integer(4, value)
    if isinstance(value, int | float) and abs(value) <= 2**53:
        return wire.double(2, value)
    return wire.text(3, as_text(value))


def _histogram(histogram: Histogram) -> bytes:
    edges, counts = histogram.edges, histogram.counts
    totals = edges[0], edges[-1], counts.sum(), histogram.sum, histogram.sum_squares
    return wire.message(
        _HISTOGRAM,
        *(wire.double(field, total) for field, total in enumerate(totals, start=1)),
        wire.doubles(6, edges[1:]),
        wire.doubles(7, counts),
    )


def _image(pixels: np.ndarray) -> bytes:
    from PIL import Image  # few jobs write images

    png = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(png, "PNG")
    sizes = (wire.integer(field, size) for field, size in enumerate(pixels.shape, start=1))
    return wire.message(_IMAGE, *sizes, wire.message(4, png.getvalue()))


def _text(string: str) -> bytes:
    tensor = wire.message(_TENSOR, wire.integer(1, _DT_STRING), wire.text(8, string))
    return _plugin("text") + tensor


def _plugin(name: str, content: bytes = b"") -> bytes:
    return wire.message(_METADATA, wire.message(1, wire.text(1, name), wire.message(2, content)))


def _summary(values: Mapping[str, bytes]) -> bytes:
    tagged = [wire.message(1, wire.text(1, tag), value) for tag, value in values.items()]
    return wire.message(_SUMMARY, *tagged)


def _header() -> bytes:
    return _event(0, wire.text(_FILE_VERSION, "brain.Event:2"))


def _next_file_name(existing: Iterable[str]) -> str:
    """A new name that sorts last whatever the clock says, since files are read in that order."""
    taken = [int(found[1]) for name in existing if (found := _FILE_NAME.fullmatch(name))]
    return f"events.out.tfevents.{max([time.time_ns() // 1000, *taken]) + 1}.jaxhooks"


def _event(step: int, content: bytes) -> bytes:
    """An Event, as a TFRecord."""
    data = wire.double(1, time.time()) + wire.integer(2, step) + content
    length = struct.pack("<Q", len(data))
    return b"".join((length, _checksum(length), data, _checksum(data)))


def _checksum(data: bytes) -> bytes:
    """The masked CRC-32C of the TFRecord format."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

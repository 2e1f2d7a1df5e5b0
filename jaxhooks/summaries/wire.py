"""Fields in the wire format of protocol buffers. A message is its fields, one after another."""

import ctypes
import functools
import struct

import numpy as np

_VARINT, _EIGHT_BYTES, _WITH_LENGTH, _FOUR_BYTES = 0, 1, 2, 5


def integer(field: int, value: int) -> bytes:
    return _key(field, _VARINT) + _varint(int(value) % 2**64)


def single(field: int, value: float) -> bytes:
    """A value that is too large for 32 bits becomes infinite, where `struct` would raise."""
    return _key(field, _FOUR_BYTES) + struct.pack("<f", ctypes.c_float(value).value)


def double(field: int, value: float) -> bytes:
    return _key(field, _EIGHT_BYTES) + struct.pack("<d", value)


def doubles(field: int, values: np.ndarray) -> bytes:
    return message(field, values.astype("<f8").tobytes())


def text(field: int, value: str) -> bytes:
    return message(field, value.encode(errors="replace"))


def message(field: int, *parts: bytes) -> bytes:
    content = b"".join(parts)
    return _key(field, _WITH_LENGTH) + _varint(len(content)) + content


@functools.cache
def _key(field: int, kind: int) -> bytes:
    return _varint(field << 3 | kind)


def _varint(value: int) -> bytes:
    if value < 0x80:
        return value.to_bytes()
    return (value & 0x7F | 0x80).to_bytes() + _varint(value >> 7)

"""The demo's text, cut into rows to train on and rows to hold out."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import click
import numpy as np

CONTEXT = 64
_ROW = CONTEXT + 1  # the inputs, and one more byte for the last target
_LEAST_BYTES = 10 * _ROW
_LONGEST_PASSAGE = 16 * _ROW
_MOST_ROWS = 1_000_000
_MOST_HELD_OUT_ROWS = 1024


@dataclass(frozen=True)
class Corpus:
    """UTF-8 bytes, of which every tenth passage is held out."""

    train: np.ndarray
    held_out: np.ndarray

    @classmethod
    def default(cls) -> Self:
        from pydoc_data.topics import topics

        # Topics repeat each other, whole and in part, which would flatter the held-out loss.
        paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
        return cls._split("\n\n".join(dict.fromkeys(paragraphs)).encode())

    @classmethod
    def read(cls, path: Path) -> Self:
        not_utf_8 = f"{str(path)!r} is not text in UTF-8"
        advice = "Save it as UTF-8, or give --data another file."
        try:
            text = path.expanduser().read_text(encoding="utf-8-sig")
        except OSError as error:
            raise click.ClickException(
                f"Cannot read {str(path)!r}: {error.strerror}. Give --data a text file."
            ) from None
        except UnicodeDecodeError as error:
            byte = error.object[error.start]
            raise click.ClickException(
                f"{not_utf_8}: it has the byte {byte:#x}. {advice}"
            ) from None
        if "\0" in text:
            raise click.ClickException(f"{not_utf_8}: it has NUL bytes, as UTF-16 does. {advice}")
        data = text.encode()
        if len(data) < _LEAST_BYTES:
            fault = f"is too short, with {len(data)} bytes of text" if data else "is empty"
            raise click.ClickException(
                f"{str(path)!r} {fault}. Give --data a text of at least {_LEAST_BYTES} bytes."
            )
        return cls._split(data)

    @classmethod
    def _split(cls, text: bytes) -> Self:
        data = np.frombuffer(text, np.uint8)
        length = min(_LONGEST_PASSAGE, len(data) // _LEAST_BYTES * _ROW)
        passages = data[: len(data) // length * length].reshape(-1, length)
        tenth = slice(9, None, 10)
        return cls(np.delete(passages, tenth, axis=0).ravel(), passages[tenth].ravel())

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.train.data).hexdigest()

    def train_rows(self) -> np.ndarray:
        rows = np.lib.stride_tricks.sliding_window_view(self.train, _ROW)
        return rows[:: 1 + len(rows) // _MOST_ROWS]

    def held_out_rows(self) -> np.ndarray:
        rows = self.held_out.reshape(-1, _ROW)
        return rows[:: 1 + len(rows) // _MOST_HELD_OUT_ROWS]

    def bigram_loss(self) -> float:
        """The held-out loss, in nats a byte, of guessing from the previous byte alone."""
        pairs = self.train[:-1].astype(np.uint16) * 256 + self.train[1:]
        counts = np.bincount(pairs, minlength=256 * 256).reshape(256, 256) + 0.01
        rows = self.held_out_rows()
        chances = counts / counts.sum(axis=1, keepdims=True)
        return float(-np.log(chances[rows[:, :-1], rows[:, 1:]]).mean())

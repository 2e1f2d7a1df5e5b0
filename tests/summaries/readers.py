"""Reads logs back as TensorBoard and trackers do."""

import json
import time

from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.util.tensor_util import make_ndarray

import jaxhooks as jh


def series(folder):
    """Each tag's (step, value) pairs, by the reader behind TensorBoard's pages."""
    reader = plugin_event_accumulator.EventAccumulator(str(folder), {"tensors": 0}).Reload()
    return {
        tag: [(event.step, make_ndarray(event.tensor_proto)) for event in reader.Tensors(tag)]
        for tag in reader.Tags()["tensors"]
    }


def steps(folder, tag="loss"):
    """The steps of a scalar, on which both of TensorBoard's Python readers must agree."""
    found = [step for step, _ in series(folder)[tag]]
    older = event_accumulator.EventAccumulator(str(folder), {"scalars": 0}).Reload()
    assert [event.step for event in older.Scalars(tag)] == found
    return found


def json_lines(folder):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    text = (folder / "metrics.jsonl").read_text()
    return [json.loads(line, parse_constant=refuse) for line in text.splitlines()]


def wait_until(condition, limit=120):
    deadline = time.monotonic() + limit
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


class Recorder(jh.Writer):
    """A tracker that lists its calls."""

    def __init__(self):
        self.calls = []
        for method in ("scalars", "histograms", "images", "text", "rewind", "flush", "close"):
            setattr(self, method, lambda *args, method=method: self.calls.append((method, *args)))

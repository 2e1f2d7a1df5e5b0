"""Reads logs back as TensorBoard, XProf and trackers do."""

import json
import time

from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.util.tensor_util import make_ndarray
from xprof.convert import raw_to_tool_data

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


def xprof_events(planes):
    """The timed events of an .xplane.pb file in order, as XProf's trace viewer gets them."""
    data, _ = raw_to_tool_data.xspace_to_tool_data([str(planes)], "trace_viewer", {})
    return _timed_events(data)


def traced_steps(workdir):
    """The marked steps of each trace by its first, on which XProf and the timeline must agree."""
    traced = {}
    for session in sorted(workdir.glob("logs/train/plugins/profile/*")):
        steps = marked_steps(xprof_events(session / "process-0.xplane.pb"))
        timeline = workdir / f"logs/train/timeline-{steps[0]}.json"
        assert marked_steps(_timed_events(timeline.read_text())) == steps
        traced[steps[0]] = steps
    assert len(list(workdir.glob("logs/train/timeline-*"))) == len(traced)
    return traced


def marked_steps(events):
    return [int(event["args"]["step_num"]) for event in events if "step_num" in event["args"]]


def _timed_events(text):
    events = [event for event in json.loads(text)["traceEvents"] if event.get("ph") == "X"]
    return sorted(({"args": {}, **event} for event in events), key=lambda event: event["ts"])

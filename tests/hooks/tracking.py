import time
from collections import defaultdict

import jaxhooks as jh


class Curves(jh.Writer):
    """A tracker that keeps each scalar's values by step."""

    def __init__(self):
        self.points = defaultdict(dict)

    def scalars(self, step, values):
        for name, value in values.items():
            assert step not in self.points[name], f"{name} has two points at step {step}"
            self.points[name][step] = value

    def __getitem__(self, name):
        return self.points.get(name, {})


def wait_until(condition, limit=120):
    deadline = time.monotonic() + limit
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)

"""Jobs that end badly: `python -m tests.hooks.endings NAME [WORKDIR]`."""

import os
import resource
import signal
import sys
import threading

import jaxhooks as jh
from jaxhooks.hooks import goodput
from jaxhooks.workdir.goodput import read_goodput
from tests import probe
from tests.hooks.tracking import wait_until


def hang():
    def batches():
        yield probe.batch(1)
        threading.Event().wait()

    probe.train(batches(), steps_per_run=1, hooks=[jh.WatchdogHook(time_limit=0.1, action="exit")])


def crash():
    def faulty_library(ctx):
        signal.raise_signal(signal.SIGSEGV)

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    probe.train(hooks=[jh.CallbackHook(faulty_library, every_steps=2)])


def kill(workdir):
    """At step 17, seven seconds after its last checkpoint."""

    def die(ctx):
        wait_until(lambda: jh.latest_checkpoint(workdir) == 10)
        wait_until(lambda: (kept := read_goodput(ctx.workdir)) and kept.seconds["stepping"] == 17)
        os.kill(os.getpid(), signal.SIGKILL)

    goodput.WRITE_INTERVALS = 0.02
    clock = probe.Ticker(1)
    hooks = [clock, jh.CheckpointSaverHook(every_steps=10), jh.CallbackHook(die, every_steps=17)]
    probe.train(workdir=workdir, hooks=hooks, clock=clock)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])

"""The probe job, on every worker. On its first start it holds at step 10 until told to go on."""

import json
import sys
import time
from pathlib import Path

import probe

import jaxhooks as jh

shared = Path(sys.argv[1])


class Hold(jh.Hook):
    schedule = jh.Schedule(every_steps=1)

    def begin(self, ctx):
        print(f"begins at step {ctx.step}")

    def at_pause(self, ctx):
        while ctx.step == 10 and not (shared / "go").exists():
            (shared / "holding").touch()
            time.sleep(0.05)


jh.initialize()
result = probe.train(steps=100, workdir=shared / "run", hooks=[Hold()], mesh=None)
print("result", json.dumps([int(result.state["hash"]), result.state["w"].tolist()]))

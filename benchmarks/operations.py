"""How long summaries of all operations of the demo's step take, compilation included."""

import time

import jaxhooks as jh
from jaxhooks.cli.demo.job import job


def main():
    past = jh.debug.replay(**job(), at=2)
    for turn in ("first", "second"):
        began = time.perf_counter()
        count = len(past.read("ops", summary=True))
        print(f"{count} summaries, the {turn} time: {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    main()

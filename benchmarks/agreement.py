"""Times the engine's agreement among many hosts, and counts the bytes that leave process 0.

    python -m benchmarks.agreement --hosts 256 --hosts 1024

Each host is a thread with its own client of JAX's real coordination service, which this process
runs. It makes the engine's two agreements a run, and polls for alarms, and does nothing else.
It needs Linux, whose sockets count their bytes.
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import socket
import struct
import threading
import time
from types import SimpleNamespace

import psutil
from jaxlib import _jax

from jaxhooks.cluster import alarms, coordinator, peers
from jaxhooks.engine.control import Control

WORKERS = 4
_BYTES_ACKED = 120  # where Linux's tcp_info has that count
host = threading.local()


class Monitor(alarms.AlarmMonitor):
    def __init__(self):
        self.host = vars(host).copy()
        super().__init__(heartbeats=True)

    def _watch(self):
        vars(host).update(self.host)
        super()._watch()

    def _time_store(self):
        pass  # a thread that sends nothing


def act(address, index, count, plan, seconds):
    client = _jax.get_distributed_runtime_client(
        address, index, init_timeout=600, heartbeat_timeout=300, shutdown_on_destruction=False
    )
    client.connect()
    vars(host).update(client=client, index=index, count=count)
    host.monitor = Monitor()
    control = Control(peers.Peers(), time.monotonic, lambda: 10**6, print)

    def run():
        control.agree("the next batches", False, random.randint(1, 1024), 2**32 - 1)
        control.agree("a finished run")

    for phase, runs in plan:
        run()
        if index == 0:
            coordinator.put(f"began/{phase}", "now")
            time.sleep(seconds if phase == "wait" else 0)
        for _ in range(runs):
            run()
        if index == 0:
            coordinator.put(f"ended/{phase}", "now")
    run()


def work(address, indices, count, plan, seconds, polls, done):
    """Gives each thread what is global in a real process."""
    coordinator._client = lambda: host.client
    coordinator.membership = lambda: (host.index, host.count)
    alarms.monitor = lambda: host.monitor
    peers.compile_alike = peers._require_joined = lambda: None
    if not polls:
        alarms.POLL_SECS = peers._WAIT_SECS = 3600
    peers.jax = SimpleNamespace(process_index=lambda: host.index, process_count=lambda: host.count)
    arguments = [(address, index, count, plan, seconds) for index in indices]
    threads = [threading.Thread(target=act, args=each, daemon=True) for each in arguments]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    done.wait()
    os._exit(0)


def bytes_sent(port):
    total = 0
    for connection in psutil.Process().net_connections("tcp"):
        if connection.laddr.port == port and connection.raddr:
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as ours:
                info = ours.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
                total += struct.unpack_from("Q", info, _BYTES_ACKED)[0]
    return total


def measure(count, runs, wait_secs, polls):
    """By phase: the seconds, the bytes that the service sent, and by how many its memory grew."""
    with socket.create_server(("127.0.0.1", 0)) as finder:
        port = finder.getsockname()[1]
    address, spawn = f"127.0.0.1:{port}", multiprocessing.get_context("spawn")
    service = _jax.get_distributed_runtime_service(address, count + 1, heartbeat_timeout=300)
    plan, done = [("runs", runs), ("wait", 1)], spawn.Barrier(WORKERS + 1)
    for first in range(WORKERS):
        arguments = address, range(first, count, WORKERS), count, plan, wait_secs, polls, done
        spawn.Process(target=work, args=arguments, daemon=True).start()
    observer = _jax.get_distributed_runtime_client(
        address, count, init_timeout=600, heartbeat_timeout=300, shutdown_on_destruction=False
    )
    observer.connect()

    def reading(key):
        observer.blocking_key_value_get(f"jaxhooks/{key}", 3_600_000)
        return time.monotonic(), bytes_sent(port), psutil.Process().memory_info().rss

    found = {}
    for phase, _ in plan:
        before, after = reading(f"began/{phase}"), reading(f"ended/{phase}")
        found[phase] = [new - old for old, new in zip(before, after, strict=True)]
    done.wait()
    return found, (service, observer)


def report(count, runs, wait_secs, polls):
    found, _alive = measure(count, runs, wait_secs, polls)
    (secs, sent, _), (waited, sent_waiting, grown) = found.values()
    print(
        f"{count} hosts: {secs / runs / 2 * 1000:.0f} ms an exchange, {sent / runs / 1e3:.0f} kB a "
        f"run out of process 0. While they wait {waited:.0f} s for one: "
        f"{sent_waiting / waited / 1e3:.0f} kB/s, and its memory grows by {grown / 1e6:.1f} MB.",
        flush=True,
    )
    os._exit(0)  # the service would wait for clients that are gone


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hosts", type=int, action="append")
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--wait-secs", type=float, default=30)
    parser.add_argument(
        "--no-polls",
        dest="polls",
        action="store_false",
        help="count the exchanges alone, whose bytes do not depend on this machine's speed",
    )
    given = parser.parse_args()
    for hosts in given.hosts or [256, 1024]:
        process = multiprocessing.get_context("spawn").Process(
            target=report, args=(hosts, given.runs, given.wait_secs, given.polls)
        )
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit(process.exitcode)

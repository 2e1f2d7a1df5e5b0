"""The key-value store that `jax.distributed` runs on process 0.

It works on the hosts alone, so nothing here waits for a device. JAX has no public way to reach it:
this is the one module that uses the private one. It also chooses where CPU collectives listen.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
from jax._src import distributed, xla_bridge
from jaxlib import _jax

_ROOT = "jaxhooks/"


def membership() -> tuple[int, int]:
    """This process's id (on a TPU, not its index), and how many there are. Starts no backend."""
    return distributed.global_state.process_id, distributed.global_state.num_processes


def bind_cpu_collectives(host: str) -> None:
    """Has Gloo listen on `host`. JAX leaves it at the address of the machine's name."""

    def make_client() -> Any:
        client = distributed.global_state.client
        if client is None or jax.config.values["jax_cpu_collectives_implementation"] != "gloo":
            return xla_bridge.make_cpu_client()
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, hostname=host))

    xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)


def put(key: str, value: str) -> None:
    _client().key_value_set(_ROOT + key, value, allow_overwrite=True)


def put_if_absent(key: str, value: str) -> None:
    with _unless("ALREADY_EXISTS"):
        _client().key_value_set(_ROOT + key, value)


def get(key: str) -> str | None:
    with _unless("NOT_FOUND"):
        return str(_client().key_value_try_get(_ROOT + key))
    return None


def wait_for(key: str, secs: float) -> str | None:
    """The value of `key` as soon as it has one, or None if it has none after `secs`.

    The store holds the call all the same, until the key is written. So do not repeat it.
    """
    with _unless("DEADLINE_EXCEEDED"):
        return str(_client().blocking_key_value_get(_ROOT + key, int(secs * 1000)))
    return None


def increment(key: str) -> int:
    """Adds one to a counter that starts at 0, and returns the sum."""
    return int(_client().key_value_increment(_ROOT + key, 1))


def under(folder: str) -> dict[str, str]:
    """The values that `folder` holds, by the rest of their keys."""
    prefix = f"{_ROOT}{folder}/"
    return {key.removeprefix(prefix): value for key, value in _client().key_value_dir_get(prefix)}


def delete(key: str) -> None:
    """Removes a key or a whole folder, if it exists."""
    _client().key_value_delete(_ROOT + key)


@contextlib.contextmanager
def _unless(code: str) -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if code not in str(error):
            raise


def _client() -> Any:
    if distributed.global_state.client is None:
        raise RuntimeError(
            "This process is not connected to the others. Call jh.initialize() at the start of "
            "the script, and jax.distributed.shutdown(), if at all, after the last job."
        )
    return distributed.global_state.client

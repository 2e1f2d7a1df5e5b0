"""Lets the engine's own transfers pass a transfer guard that the user has set."""

from contextlib import AbstractContextManager, nullcontext
from typing import Literal

import jax

_NO_GUARD = nullcontext()


def unguarded(
    direction: Literal["host_to_device", "device_to_host"],
) -> AbstractContextManager[None]:
    """Lifting a guard takes several times as long as seeing that there is none."""
    if getattr(jax.config, f"jax_transfer_guard_{direction}") is None:
        return _NO_GUARD
    return getattr(jax, f"transfer_guard_{direction}")("allow")  # type: ignore[no-any-return]

"""What `status` and `compare` say of a population's members."""

from typing import Any


def fate_of(history: Any) -> dict[str, int | None]:
    """From one member's history, the steps at which it has failed and stopped."""
    from jaxhooks.members import FATES

    return {name: int(history[name].steps[-1]) if name in history else None for name in FATES}


def fate_in_words(fate: dict[str, Any]) -> str:
    for how in ("failed", "stopped"):
        if (step := fate.get(f"{how}_at")) is not None:
            return f"{how} at {step}"
    return ""

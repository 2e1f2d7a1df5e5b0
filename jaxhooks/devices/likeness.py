"""Refuses a job that the processes have set up differently, which would hang or diverge."""

from collections.abc import Mapping

from jaxhooks.devices.peers import Peers


def require_alike(peers: Peers, settings: Mapping[str, object]) -> None:
    """Raises on every process unless each of `settings` reads the same on all."""
    if peers.count == 1:
        return
    chiefs, *others = peers.exchange({name: str(value) for name, value in settings.items()})
    for process, theirs in enumerate(others, 1):
        for name, value in chiefs.items():
            if theirs.get(name) != value:
                raise ValueError(
                    f"Process 0 has {name}={value}, but process {process} has "
                    f"{name}={theirs.get(name)}. All must have the same settings and hooks. "
                    "A hook that should act on one host only can test ctx.is_chief."
                )

"""The old names in `jaxprs.fingerprints`, until engine/description.py uses the new ones."""

from collections.abc import Sequence
from typing import Any

from jaxhooks.jaxprs import fingerprints
from jaxhooks.jaxprs.fingerprints import cast_number as cast_number
from jaxhooks.programs.digests import local_digest


class Fingerprint(fingerprints.Fingerprint):
    def __init__(self, jaxpr: Any, inputs: Sequence[str]) -> None:
        super().__init__(jaxpr, inputs, local_digest)

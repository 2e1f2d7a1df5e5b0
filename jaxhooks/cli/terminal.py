"""What commands print of a job's own numbers."""

import json
import math
from typing import Any


def strict_json(value: Any) -> str:
    """The value as JSON, with "NaN" and "Infinity" as strings, since JSON has no such numbers."""
    return json.dumps(_strict(value), indent=2)


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value

"""Content-addressed keys: derived data is named by a hash of its inputs."""

import hashlib
import json
from typing import Any

# Increment this with any change that gives different coefficients for the same points. Stored tiles of
# another version are then solved again, and not mixed with new ones.
SOLVER_VERSION = 5


def compute_key(*inputs: Any) -> str:
    """Return a hash of the JSON-serializable `inputs`, as 32 hexadecimal digits."""
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:32]

"""Push incremental model updates to the steprelay daemon, at the cost of one copy."""

from ._entries import Room, Rows, Tensor
from ._errors import Error, Gap, Refused, Superseded, Timeout
from ._native import version as __version__
from ._relay import Relay, connect, new_run

__all__ = [
    "Error",
    "Gap",
    "Refused",
    "Relay",
    "Room",
    "Rows",
    "Superseded",
    "Tensor",
    "Timeout",
    "__version__",
    "connect",
    "new_run",
]

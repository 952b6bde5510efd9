"""PyTorch 2 on both sides: a `Tracker` pushes a model, and `apply` updates a replica."""

from ._torch_replica import apply
from ._torch_tracker import Tracker

__all__ = ["Tracker", "apply"]

"""PyTorch's state dicts as JSON and weights, and back with every type as it was.

What JSON lacks becomes an object with one key that starts with "$".
"""

from __future__ import annotations

import math
import reprlib
from collections import Counter
from typing import Any

import numpy as np
import torch

from ._errors import Refused
from ._torch_arrays import to_torch


def _pack_tensor(tensor: Any, path: str, weights: list[tuple[str, Any]]) -> Any:
    if tensor.is_sparse:  # as SGD's momentum is, for sparse gradients
        parts = [tensor._indices(), tensor._values(), list(tensor.shape), tensor.is_coalesced()]
        return {"$sparse": pack(parts, path, weights)}
    if tensor.is_complex():
        return {"$complex": pack(torch.view_as_real(tensor.resolve_conj()), path, weights)}
    weights.append((path, tensor))
    return {"$tensor": len(weights) - 1}


def _pack_dict(value: dict[Any, Any], path: str, weights: list[tuple[str, Any]]) -> Any:
    items = [(key, pack(item, f"{path}/{key}", weights)) for key, item in value.items()]
    if isinstance(value, Counter):
        tag = "$counter"
    elif all(isinstance(key, str) and not key.startswith("$") for key in value):
        return dict(items)
    else:
        tag = "$dict"
    return {tag: [[pack(key, path, weights), item] for key, item in items]}


def pack(value: Any, path: str, weights: list[tuple[str, Any]]) -> Any:
    """Appends the tensors to `weights`, named by their path."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and math.isnan(value):
        return {"$float": "nan"}
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, torch.Tensor):
        return _pack_tensor(value, path, weights)
    if isinstance(value, dict):
        return _pack_dict(value, path, weights)
    if isinstance(value, (list, tuple)):
        items = [pack(item, f"{path}/{index}", weights) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"$tuple": items}
    raise Refused(
        f"{path} is {reprlib.repr(value)} ({type(value).__name__}), which could not be restored; "
        "keep only tensors, numbers, text, lists and dicts in a state dict"
    )


def _sparse(parts: list[Any]) -> Any:
    indices, values, shape, is_coalesced = parts
    tensor = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
    return tensor.coalesce() if is_coalesced else tensor


_BUILDERS: dict[str, Any] = {
    "$sparse": _sparse,
    "$complex": torch.view_as_complex,
    "$counter": lambda items: Counter(dict(items)),
    "$dict": dict,
    "$float": float,
    "$tuple": tuple,
}


def unpack(value: Any, weights: list[tuple[str, Any]]) -> Any:
    if isinstance(value, list):
        return [unpack(item, weights) for item in value]
    if not isinstance(value, dict):
        return value
    tag = next(iter(value), "")
    if tag == "$tensor":
        # The optimizer will write to it, and the state may be restored again.
        return to_torch(weights[value[tag]][1].copy())
    if tag.startswith("$"):
        return _BUILDERS[tag](unpack(value[tag], weights))
    return {key: unpack(item, weights) for key, item in value.items()}

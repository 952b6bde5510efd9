"""A state update in the HDF5 layout of Horovod's Keras optimizers."""

from __future__ import annotations

import contextlib
import json
import os
from typing import TYPE_CHECKING, Any

import numpy as np

from ._arrays import STAND_INS, type_name
from ._errors import Refused
from ._state import State, load_state

if TYPE_CHECKING:
    from numpy.typing import NDArray


def _optimizer_config(config: dict[str, Any], class_name: str | None) -> dict[str, Any]:
    config = config.get("optimizer_config", config)
    if "class_name" in config and "config" in config:
        return {"class_name": class_name or config["class_name"], "config": config["config"]}
    if class_name is None:
        raise Refused(
            "the state's config does not say which optimizer it is for; give class_name, or push "
            'a config of the form {"class_name": ..., "config": ...}'
        )
    return {"class_name": class_name, "config": config}


def _dataset_names(names: list[str]) -> list[str]:
    """A slash makes groups in HDF5. A name that could not be such a path loses its slashes."""
    groups = {name[:at] for name in names for at, letter in enumerate(name) if letter == "/"}
    taken = groups | set(names)
    chosen = []
    for name in names:
        free = name
        if name in groups or {"", "."} & set(name.split("/")):
            free = name.replace("/", "_")
            while free in taken:
                free += "_1"
            taken.add(free)
        chosen.append(free)
    return chosen


def _storable(name: str, array: NDArray[Any]) -> NDArray[Any]:
    """HDF5 lacks bfloat16 and float8, and float32 holds each of their values."""
    kind = type_name(array.dtype)
    if kind == "bfloat16":
        return np.asarray(array.view("<u2").astype("<u4") << np.uint32(16)).view("<f4")
    if array.dtype.names:
        raise Refused(f'weight "{name}" is {kind}, which numpy cannot convert; install ml_dtypes')
    return array.astype(np.float32) if kind in STAND_INS else array


def _write(state: State, config: bytes, target: Any) -> None:
    import h5py

    # With track_order, attributes may pass 64 KiB. Text of fixed length reads back as bytes.
    with h5py.File(target, "w", track_order=True) as file:
        file["training_config"] = np.bytes_(config)
        file.attrs["training_config"] = np.bytes_(config)  # for Horovod's tf.keras loader
        if not state.weights:
            return
        group = file.create_group("optimizer_weights", track_order=True)
        names = _dataset_names([name for name, _ in state.weights])
        group.attrs["weight_names"] = np.array([name.encode() for name in names])
        for name, (_, array) in zip(names, state.weights):
            group[name] = _storable(name, array)


def export_hdf5(state: Any, target: Any, *, class_name: str | None = None) -> None:
    """Writes `state`, which is as for `load_state`, to a path or a binary file. It needs h5py.

    `class_name` is for a config that does not have the form {"class_name": ..., "config": ...}.
    """
    loaded = load_state(state)
    config = json.dumps({"optimizer_config": _optimizer_config(loaded.config, class_name)}).encode()
    if not isinstance(target, (str, bytes, os.PathLike)):
        _write(loaded, config, target)
        return
    unfinished = f"{os.fsdecode(target)}.{os.getpid()}.tmp"
    try:
        _write(loaded, config, unfinished)
        os.replace(unfinished, os.fsdecode(target))
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(unfinished)

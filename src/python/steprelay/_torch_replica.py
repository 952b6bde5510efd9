"""The serving side of a PyTorch model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Mapping

import numpy as np
import torch

from ._errors import Refused
from ._torch_arrays import to_torch
from ._torch_model import parts_of

if TYPE_CHECKING:
    from ._entries import Rows, Tensor
    from ._follow import Update


def _target(entry: Rows | Tensor, known: Mapping[str, torch.Tensor], what: str) -> torch.Tensor:
    id_ = int(entry.id)
    if entry.name and entry.name in known:
        return known[entry.name]
    if not entry.name and id_ < len(known):
        return list(known.values())[id_]
    raise Refused(
        f"the module has no {what} {entry.name or id_!r}; build it as the trainer's model is "
        f"built, or leave that entry out. It has: {', '.join(list(known)[:20]) or 'none'}"
    )


def _keys(keys: Any, table: torch.Tensor, rows: Rows) -> torch.Tensor:
    index = np.asarray(keys, np.int64)
    outside = index[(index < 0) | (index >= len(table))]
    if len(outside):
        raise Refused(
            f"table {rows.name or rows.id!r} has no row {outside[0]}, only {len(table)} rows; "
            "build it as large as the trainer's",
            reason="shape",
        )
    return torch.tensor(index, device=table.device)


def _fitted(entry: Rows | Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    values = to_torch(entry.values)
    # What EasyRec wrote has no shapes.
    if values.shape != shape and values.shape != (int(np.prod(shape)),):
        raise Refused(
            f"{entry.name or entry.id!r} has the shape {tuple(values.shape)} in the update, but "
            f"{shape} in the module; build it as the trainer's model is built",
            reason="shape",
        )
    return values.reshape(shape)


def _row_change(rows: Rows, table: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    values = _fitted(rows, (len(rows.keys), table.shape[1]))
    keys = np.asarray(rows.keys)
    if not (keys[1:] > keys[:-1]).all():
        # Of two rows with one key the later counts, and torch does not say which it takes.
        keys, from_end = np.unique(keys[::-1], return_index=True)
        values = values[torch.tensor(len(values) - 1 - from_end)]
    return _keys(keys, table, rows), values


def apply(module: torch.nn.Module, update: Update) -> None:
    """Writes an update from `steprelay.follow` into `module`, in place.

    Entries are found by name, or by id if they have none. Deleted rows become zeros, and optimizer
    state is passed over. An update that does not fit the module changes nothing.
    """
    if update.kind == "state":
        return
    parts = parts_of(module)
    tables = [(rows, _target(rows, parts.tables, "embedding table")) for rows in update.rows]
    deletes = [
        (table, _keys(rows.deleted, table, rows))
        for rows, table in tables
        if rows.deleted is not None
    ]
    writes = [(table, *_row_change(rows, table)) for rows, table in tables if len(rows.keys)]
    targets = [_target(entry, parts.tensors, "parameter or buffer") for entry in update.tensors]
    copies = [(to, _fitted(entry, tuple(to.shape))) for entry, to in zip(update.tensors, targets)]
    with torch.no_grad():
        for table, keys in deletes:
            table[keys] = 0
        for table, keys, values in writes:
            table[keys] = values.to(table)
        for target, values in copies:
            target.copy_(values)

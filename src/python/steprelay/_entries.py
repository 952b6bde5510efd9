from __future__ import annotations

from dataclasses import dataclass
from typing import Any, SupportsIndex


@dataclass(eq=False)
class Rows:
    """One table's changed rows: `values[i]` is the row of key `keys[i] + key_offset`.

    `keys` are int32 or int64, and `values` have the shape (rows, width). Nothing is copied or
    checked until the push.
    """

    id: SupportsIndex | str
    keys: Any
    values: Any
    name: str | None = None
    key_offset: SupportsIndex = 0
    deleted: Any = None


@dataclass(eq=False)
class Room:
    """What one table needs of a reservation: `rows` keys, and as many rows of float32."""

    id: SupportsIndex | str
    rows: SupportsIndex
    width: SupportsIndex
    name: str | None = None
    key_type: Any = "int64"


@dataclass(eq=False)
class Tensor:
    """One dense parameter, of up to 8 dimensions. Nothing is copied or checked until the push."""

    id: SupportsIndex | str
    values: Any
    name: str | None = None

"""Turns what callers pass into what the extension reads, or says what is wrong with it."""

from __future__ import annotations

import numbers
import operator
import os
import re
import reprlib
from typing import TYPE_CHECKING, Any, Iterable, Optional, Tuple, TypeVar

import numpy as np

from ._entries import Room, Rows, Tensor
from ._errors import Refused

if TYPE_CHECKING:
    from numpy.typing import NDArray

Entry = TypeVar("Entry", Room, Rows, Tensor)

_INT64 = range(-(2**63), 2**63)
_LARGEST_ELEMENT_BYTES = 8
_COMMON_KEY_TYPES: dict[object, int] = {"int64": 8, "int32": 4, np.int64: 8, np.int32: 4}

# id, rows, width, name and the bytes of a key
PlainRoom = Tuple[int, int, int, Optional[str], int]


def _shown(value: object) -> str:
    return f"{reprlib.repr(value)} ({type(value).__name__})"


def integer(field: str, value: Any, lowest: int = _INT64.start) -> int:
    if type(value) is int and lowest <= value < _INT64.stop:
        return value
    try:
        number = None if isinstance(value, (bool, np.bool_)) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise Refused(f"{field} is {_shown(value)}; give an int")
    if not lowest <= number < _INT64.stop:
        raise Refused(f"{field} is {number}; give an int from {lowest} to {_INT64[-1]}")
    return number


def seconds(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) >= 0:
        raise Refused(f"timeout is {_shown(value)}; give 0 or more seconds, or math.inf")
    return float(value)


def text(field: str, value: object) -> str:
    if not isinstance(value, str) or re.search("[\0\ud800-\udfff]", value):
        raise Refused(f"{field} is {_shown(value)}; give a str without NUL or lone surrogates")
    return value


def path(value: Any) -> bytes:
    try:
        encoded = os.fsencode(value)
    except (TypeError, UnicodeError):
        encoded = None
    if encoded is None or b"\0" in encoded:
        raise Refused(f"socket is {_shown(value)}; give the path of the daemon's socket")
    return encoded


def sink_names(sinks: Any) -> tuple[str, ...]:
    if sinks is None:
        return ()
    listed = isinstance(sinks, Iterable) and not isinstance(sinks, (str, bytes))
    names = tuple(text("a sink's name", name) for name in sinks) if listed else ()
    if not names:
        raise Refused(f"sinks is {_shown(sinks)}; give a list of names, or None for all")
    return names


def entries(given: Iterable[Entry], kind: type[Entry]) -> tuple[Entry, ...]:
    try:
        each = iter(given)
    except TypeError:
        raise Refused(f"the entries are {_shown(given)}; give a list of {kind.__name__}") from None
    listed = tuple(each)
    for index, entry in enumerate(listed):
        if not isinstance(entry, kind):
            raise Refused(
                f"entry {index} is {_shown(entry)}; give push_sparse a list of Rows, "
                "push_dense a list of Tensor, and reserve a list of Room"
            )
    return listed


def _id(value: object) -> int:
    if not isinstance(value, str):
        return integer("the id", value, 0)
    if not re.fullmatch("[0-9]{1,64}", value):
        raise Refused(f"the id is {_shown(value)}; give an int or a str of digits, and use name=")
    return integer("the id", int(value), 0)


def _name(value: object) -> str | None:
    return None if value is None else text("the name", value)


def _holds_python_numbers(value: object) -> bool:
    while isinstance(value, (list, tuple)) and value:
        value = value[0]
    return type(value) in (int, float)


def _array(field: str, value: Any) -> NDArray[Any]:
    array: NDArray[Any]
    try:
        # numpy has from_dlpack since 1.22, and its own arrays may have types that DLPack lacks.
        foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
        array = (
            np.from_dlpack(value) if foreign and hasattr(np, "from_dlpack") else np.asarray(value)
        )
    except (BufferError, RuntimeError, TypeError, ValueError) as cause:
        raise Refused(
            f"{field} cannot be read as an array ({cause}); give a rectangular array in host "
            "memory, such as tensor.detach().cpu()"
        ) from cause
    if array.dtype.kind not in "biuf" or array.itemsize > _LARGEST_ELEMENT_BYTES:
        found = _shown(value) if array.dtype.kind == "O" else array.dtype
        wanted = "int32 or int64" if field == "keys" else "float32"
        raise Refused(f"{field} are {found}; give an array of {wanted}")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _values(value: object) -> NDArray[Any]:
    array = _array("values", value)
    # Python's numbers have no width of their own. An array's type is never changed.
    return array.astype(np.float32) if _holds_python_numbers(value) else array


def _plain_rows(rows: Rows) -> Rows:
    id_, name = _id(rows.id), _name(rows.name)
    keys, values = _array("keys", rows.keys), _values(rows.values)
    if keys.ndim != 1:
        raise Refused(f"keys have the shape {keys.shape}; give one dimension, by reshape(-1)")
    if keys.size == 0 and values.shape == (0,):
        values = values.reshape(0, 0)
    if values.ndim != 2:
        raise Refused(f"values have the shape {values.shape}; reshape them to (rows, width)")
    if len(keys) != len(values):
        raise Refused(
            f"there are {len(keys)} keys, but {len(values)} rows of values; give one row for "
            "each key, such as table[keys]"
        )
    if rows.deleted is not None and (deleted := _array("deleted", rows.deleted).size):
        raise Refused(
            f"{deleted} keys are deleted, but the easyrec format has no deletes; push rows of "
            "zeros for them",
            reason="format",
        )
    return Rows(id_, keys, values, name, integer("key_offset", rows.key_offset))


def _in_context(refusal: Refused, where: str, entry: Room | Rows | Tensor) -> Refused:
    name = f' ("{entry.name}")' if isinstance(entry.name, str) and entry.name.isprintable() else ""
    return Refused(f"{where} {reprlib.repr(entry.id)}{name}: {refusal}", reason=refusal.reason)


def plain_rows(step: int, rows: Rows) -> Rows:
    try:
        return _plain_rows(rows)
    except Refused as refusal:
        raise _in_context(refusal, f"sparse step {step}, table", rows) from refusal.__cause__


def plain_tensor(step: int, tensor: Tensor) -> Tensor:
    try:
        return Tensor(_id(tensor.id), _values(tensor.values), _name(tensor.name))
    except Refused as refusal:
        raise _in_context(refusal, f"dense step {step}, tensor", tensor) from refusal.__cause__


def _key_bytes(key_type: Any) -> int:
    try:
        return _COMMON_KEY_TYPES.get(key_type) or _COMMON_KEY_TYPES[np.dtype(key_type).name]
    except (KeyError, TypeError):
        raise Refused(f'key_type is {_shown(key_type)}; give "int32" or "int64"') from None


def plain_room(step: int, room: Room) -> PlainRoom:
    try:
        rows, width = integer("rows", room.rows, 0), integer("width", room.width, 0)
        return _id(room.id), rows, width, _name(room.name), _key_bytes(room.key_type)
    except Refused as refusal:
        raise _in_context(refusal, f"sparse step {step}, table", room) from None

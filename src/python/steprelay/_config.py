"""A state update's config as JSON."""

from __future__ import annotations

import json
import math
import reprlib
from typing import Any, Iterator, Mapping

import numpy as np

from . import _arrays
from ._errors import Refused

MAX_BYTES = 512 * 1024
MAX_DEPTH = 30  # within what json-c reads by default


class _Encoder:
    """Gives the text in pieces, so that a config that is too large is refused early."""

    def __init__(self) -> None:
        self.path: list[object] = []
        self.open: list[object] = []

    def refuse(self, problem: str) -> Refused:
        where = "".join(f"[{reprlib.repr(key)}]" for key in self.path)
        return Refused(f"config{where} {problem}")

    def refuse_value(self, value: object, remedy: str) -> Refused:
        return self.refuse(f"is {reprlib.repr(value)} ({type(value).__name__}); {remedy}")

    def number(self, value: float) -> str:
        if math.isnan(value):
            raise self.refuse("is nan, which JSON cannot hold; give None, or push it as a weight")
        # JSON has no word for infinity, but its readers round these numbers to it.
        return {math.inf: "1e999", -math.inf: "-1e999"}.get(value) or float.__repr__(value)

    def text(self, value: str) -> str:
        try:
            value.encode()
        except UnicodeError:
            raise self.refuse_value(value, "give a str without lone surrogates") from None
        return json.dumps(value, ensure_ascii=False)

    def scalar(self, value: object) -> str | None:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, float):
            return self.number(value)
        return json.dumps(value) if value is None or isinstance(value, int) else None

    def key(self, key: object) -> str:
        text = self.scalar(key.item() if isinstance(key, np.generic) else key)
        if text is None:
            raise self.refuse(f"has the key {reprlib.repr(key)}; give keys that are str or numbers")
        return text if text.startswith('"') else f'"{text}"'

    def child(self, key: object, value: object) -> Iterator[str]:
        self.path.append(key)
        yield from self.encode(value)
        self.path.pop()

    def mapping(self, mapping: Mapping[object, object]) -> Iterator[str]:
        seen: set[str] = set()
        yield "{"
        for key, value in mapping.items():
            text = self.key(key)
            if text in seen:
                raise self.refuse(f"has two keys that JSON writes as {text}; rename one")
            yield f"{', ' if seen else ''}{text}: "
            seen.add(text)
            yield from self.child(key, value)
        yield "}"

    def sequence(self, values: Any) -> Iterator[str]:
        yield "["
        for index, value in enumerate(values):
            yield ", " if index else ""
            yield from self.child(index, value)
        yield "]"

    def array(self, value: Any) -> Iterator[str]:
        if value.ndim > 0:
            return self.sequence(np.asarray(value))
        kind, name = value.dtype.kind, value.dtype.name
        if kind == "f" or name in _arrays.STAND_INS:
            return self.encode(float(value))
        if kind not in "biuUO":
            raise self.refuse_value(value, "give an array of real numbers or of str")
        return self.encode(value.item())

    def composite(self, value: Any) -> Iterator[str]:
        if isinstance(value, (np.ndarray, np.generic)):
            return self.array(value)
        # Before Mapping and callable, since schedules and layers may be either too.
        if hasattr(value, "get_config") and not isinstance(value, type):
            return self.mapping({"class_name": type(value).__name__, "config": value.get_config()})
        if isinstance(value, Mapping):
            return self.mapping(value)
        if isinstance(value, (list, tuple)):
            return self.sequence(value)
        if callable(value) and isinstance(getattr(value, "__name__", None), str):
            return self.encode(value.__name__)
        raise self.refuse_value(
            value,
            "give what JSON holds, a numpy scalar or array, an object with get_config, a "
            "function or a class",
        )

    def encode(self, value: object) -> Iterator[str]:
        text = self.scalar(value)
        if text is not None:
            yield text
            return
        if any(value is outer for outer in self.open):
            raise self.refuse("holds itself, which JSON cannot; break the cycle")
        if len(self.open) >= MAX_DEPTH and not isinstance(value, np.generic):
            raise self.refuse(f"is nested more than {MAX_DEPTH} deep; flatten it")
        self.open.append(value)
        yield from self.composite(value)
        self.open.pop()


def to_json(config: object) -> str:
    if config is None:
        return "{}"
    if not isinstance(config, Mapping) and (
        isinstance(config, type) or not hasattr(config, "get_config")
    ):
        raise _Encoder().refuse_value(config, "give a dict, or an object with get_config")
    pieces, size = [], 0
    for piece in _Encoder().encode(config):
        pieces.append(piece)
        size += len(piece.encode())
        if size > MAX_BYTES:
            raise Refused(
                f"the config takes more than {MAX_BYTES} bytes as JSON; push large arrays as "
                "weights",
                reason="limit",
            )
    return "".join(pieces)

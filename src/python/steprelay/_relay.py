from __future__ import annotations

import logging
import warnings
from typing import TYPE_CHECKING, Any, Iterable, Literal, SupportsIndex

import numpy as np

from . import _convert, _native
from ._entries import Room, Rows, Tensor
from ._errors import Error, Refused

if TYPE_CHECKING:
    import os
    from types import TracebackType

_KEYS: dict[int, np.dtype[Any]] = {4: np.dtype(np.int32), 8: np.dtype(np.int64)}
_VALUES = np.dtype(np.float32)


class Relay:
    """The writer of one stream, from `connect`. Threads may share it: their calls take turns."""

    def __init__(self, connection: _native.Connection, timeout: float) -> None:
        self._connection = connection
        self._timeout = timeout
        self._reserved: list[tuple[Rows, Any, Any, tuple[int, str | None]]] = []

    def push_sparse(self, step: SupportsIndex, tables: Iterable[Rows]) -> None:
        """Queues changed rows. The arrays may be reused as soon as it returns."""
        self._connection.push(True, _convert.integer("step", step), _convert.entries(tables, Rows))

    def push_dense(self, step: SupportsIndex, tensors: Iterable[Tensor]) -> None:
        """Queues dense parameters. The arrays may be reused as soon as it returns."""
        step = _convert.integer("step", step)
        self._connection.push(False, step, _convert.entries(tensors, Tensor))

    def reserve(self, step: SupportsIndex, rooms: Iterable[Room]) -> list[Rows]:
        """A sparse push without its copy: fill the arrays of the result in place, then `commit`."""
        step = _convert.integer("step", step)
        plain = tuple([_convert.plain_room(step, room) for room in _convert.entries(rooms, Room)])
        memory, offsets = self._connection.reserve(step, plain)
        self._withdraw_arrays()
        tables = []
        for (id_, rows, width, name, key_bytes), (keys_at, values_at) in zip(plain, offsets):
            keys = np.ndarray(rows, _KEYS[key_bytes], memory, keys_at)
            values = np.ndarray((rows, width), _VALUES, memory, values_at)
            self._reserved.append((Rows(id_, keys, values, name), keys, values, (id_, name)))
            tables.append(self._reserved[-1][0])
        return tables

    def commit(self) -> None:
        """Queues what was reserved. Its arrays must not be used again, also if this raises."""
        for table, keys, values, label in self._reserved:
            if table.keys is not keys or table.values is not values:
                raise Refused(
                    f"an array of reserved table {table.id} was replaced, so its room is not "
                    "filled; cancel, and write in place, as in rows.values[:] = ..."
                )
            if (table.id, table.name) != label or table.key_offset or table.deleted is not None:
                raise Refused(
                    f"reserved table {label[0]} was given another id, name, key_offset or "
                    "deleted, which a commit cannot carry; cancel, and add the offset to the keys"
                )
        self._withdraw_arrays()
        self._connection.commit()

    def cancel(self) -> None:
        """Gives up the reservation, if there is one."""
        self._withdraw_arrays()
        self._connection.cancel()

    def _withdraw_arrays(self) -> None:
        # A late write would change a queued update.
        for _, keys, values, _ in self._reserved:
            keys.setflags(False)
            values.setflags(False)
        self._reserved = []

    def flush(
        self,
        level: Literal["durable", "delivered"] = "durable",
        *,
        sinks: Iterable[str] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Waits until all that was pushed is in the synced journal, or confirmed by the sinks."""
        if level not in ("durable", "delivered"):
            raise Refused(f'the level is {level!r}; use "durable" or "delivered"')
        timeout = self._timeout if timeout is None else _convert.seconds(timeout)
        self._connection.flush(level == "delivered", _convert.sink_names(sinks), timeout)

    def close(self) -> None:
        """Waits until all is durable. The relay is closed also when this raises."""
        self._withdraw_arrays()
        self._connection.close()

    @property
    def durable_step(self) -> int | None:
        """The highest step such that all pushed at or below it is durable. It never waits."""
        step = self._connection.durable_step()
        return None if step < 0 else step

    @property
    def run(self) -> int:
        """The run's number. Save it with a checkpoint, to give as `start_run` after a restore."""
        return self._connection.run()

    @property
    def timeout(self) -> float:
        """The seconds that one call may wait."""
        return self._timeout

    @timeout.setter
    def timeout(self, timeout: float) -> None:
        timeout = _convert.seconds(timeout)
        self._connection.set_timeout(timeout)
        self._timeout = timeout

    def __enter__(self) -> Relay:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        exception: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            self.close()
        except Error as error:
            if exception is None:
                raise
            # Raising would hide the block's own exception.
            logging.getLogger("steprelay").error("closing the relay failed: %s", error)

    def __del__(self) -> None:
        if unsent := self._connection.unsent():
            warnings.warn(
                f"a relay was not closed, and lost queued updates that no daemon had ({unsent}); "
                "call close(), or use a with block",
                RuntimeWarning,
                stacklevel=2,
            )


def connect(
    stream: str,
    socket: str | bytes | os.PathLike[str] | None = None,
    *,
    start_step: SupportsIndex | None = None,
    start_run: SupportsIndex | None = None,
    run: SupportsIndex | None = None,
    timeout: float = 60,
    buffer_bytes: SupportsIndex | None = None,
    inline: bool = False,
) -> Relay:
    """Becomes the writer of `stream`, waiting up to `timeout` seconds for the daemon.

    `socket` defaults to $STEPRELAY_SOCKET, else /run/steprelay/relay.sock. `start_step` says that
    the checkpoint of that step was restored, and begins a new run; `start_run` is the run that
    saved it. `buffer_bytes` (256 MiB) holds updates until they are durable. With `inline` they
    cross the socket, and no memory is shared.
    """
    timeout = _convert.seconds(timeout)
    connection = _native.Connection(
        _convert.text("stream", stream),
        None if socket is None else _convert.path(socket),
        timeout,
        -1 if start_step is None else _convert.integer("start_step", start_step, 0),
        0 if start_run is None else _convert.integer("start_run", start_run, 1),
        0 if run is None else _convert.integer("run", run, 1),
        0 if buffer_bytes is None else _convert.integer("buffer_bytes", buffer_bytes, 1),
        inline,
    )
    return Relay(connection, timeout)


def new_run() -> int:
    """A number for `connect(run=...)`: the clock in milliseconds, above any it gave before."""
    return _native.new_run()

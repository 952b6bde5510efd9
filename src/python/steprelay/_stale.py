"""The keys that a restore leaves stale in replicas."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, Dict

import numpy as np

from . import _convert, _source

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from ._relay import Relay


class StaleKeys(Dict[int, "NDArray[Any]"]):
    """Sorted keys by table id."""

    predates_sink = False
    """The sink's history begins at the checkpoint, so replicas that start empty need every row."""


def stale_keys(
    relay: Relay,
    source: _source.Location | None,
    tables: _source.Tables,
    kafka: _source.Properties,
    timeout: float | None,
) -> StaleKeys:
    extension = _source.extension()
    timeout = relay.timeout if timeout is None else _convert.seconds(timeout)
    sinks = relay.sinks
    if source is None:
        source = next(iter(sinks))
    is_name = isinstance(source, str) and source in sinks
    plain = _source.plain(sinks[str(source)] if is_name else source, tables, kafka)
    writers = (
        [str(source)]
        if is_name
        else [
            name for name in sinks if extension.same_destination(plain[0], os.fsencode(sinks[name]))
        ]
    )
    relay.flush("delivered", sinks=writers or None, timeout=timeout)
    start_step = -1 if relay.start_step is None else relay.start_step
    found, predates_sink = extension.find_stale(
        plain,
        relay.run,
        start_step,
        relay.start_run or 0,
        relay._silent_start_step,
        relay.hosts,
        timeout,
    )
    stale = StaleKeys((id_, np.frombuffer(keys, f"i{size}")) for id_, size, keys in found)
    stale.predates_sink = predates_sink
    return stale

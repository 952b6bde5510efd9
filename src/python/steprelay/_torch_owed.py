"""The rows of one table that go out whether they changed or not, over as many pushes as it takes.

A sink cannot tell a whole copy that was cut short from one that was finished. So each begins with
the marks, a few rows from all over the table, and a restore that finds them all stale makes it
again. If training made them stale, most of the table is stale anyway.
"""

from __future__ import annotations

import torch

_MARKS = 32


def _marks(rows: int) -> torch.Tensor:
    return (torch.arange(1, _MARKS + 1) * (rows - 1) // _MARKS).unique()[:rows]


class Owed:
    def __init__(self) -> None:
        self._keys: range | torch.Tensor = range(0)  # rising
        self.marks = _marks(0)  # those that the next push must carry

    def __len__(self) -> int:
        return len(self._keys)

    def reset(self, rows: int, stale: torch.Tensor | None = None) -> None:
        """To the `stale` keys, which rise, or to all."""
        self._keys, self.marks = range(rows), _marks(rows)
        if stale is not None:
            first, end = torch.searchsorted(stale, torch.tensor([0, rows])).tolist()
            places = torch.searchsorted(stale, self.marks)
            if (places >= end).any() or not stale[places].equal(self.marks):
                self._keys, self.marks = stale[first:end], _marks(0)

    def added_to(self, keys: torch.Tensor, count: int) -> torch.Tensor:
        """`keys`, which rise, with the marks and the next `count` of these."""
        if len(self.marks):
            keys = torch.cat([keys, self.marks.to(keys.device)]).unique()
        if not count:
            return keys
        owed = self._keys[:count]
        if isinstance(owed, range):  # millions of keys, which need no sorting
            between = torch.arange(owed.start, owed.stop, device=keys.device)
            return torch.cat([keys[keys < owed.start], between, keys[keys >= owed.stop]])
        return torch.cat([keys, owed.to(keys.device)]).unique()

    def settle(self, count: int) -> None:
        self._keys = self._keys[count:] if count < len(self) else range(0)
        self.marks = self.marks[:0]

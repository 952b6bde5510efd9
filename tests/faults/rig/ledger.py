"""What trainers pushed to one stream, and what they were told. It is a file of JSON lines that the
daemon never sees, on a disk that no fault touches."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

# "begun" is a push that has not returned.
LEVELS = ("begun", "queued", "durable", "delivered")


def digest_of(frame):
    return hashlib.sha256(frame).hexdigest()[:24]


@dataclass
class Update:
    writer: int
    run: int
    kind: str
    step: int
    digest: str
    level: str = "begun"

    @property
    def name(self):
        return f"{self.kind}_update_{self.step}"

    def reached(self, level):
        return LEVELS.index(self.level) >= LEVELS.index(level)


class Ledger:
    """One process writes at a time, and any may read."""

    def __init__(self, path):
        self.path = Path(path)
        self._bytes_read = 0
        self._updates = []
        self._restores = []
        self._writer = 0
        self._run = None
        self._last_step = 0

    def record(self, *event):
        with self.path.open("a") as file:
            file.write(json.dumps(event) + "\n")

    @property
    def updates(self):
        """In push order."""
        return self._catch_up()._updates

    @property
    def restores(self):
        """(updates pushed before, start_step) for each new run that was asked for."""
        return self._catch_up()._restores

    @property
    def last_step(self):
        """Any step above it is free in the current run."""
        return self._catch_up()._last_step

    def count(self, level):
        return sum(update.reached(level) for update in self.updates)

    def forgive_queued(self):
        """The trainer and the daemon are both dead, so only what was durable is owed."""
        self.record("both_died")

    def _catch_up(self):
        if self.path.exists():
            with self.path.open("rb") as file:
                file.seek(self._bytes_read)
                lines = file.read().split(b"\n")[:-1]
            for line in lines:
                self._bytes_read += len(line) + 1
                event, *details = json.loads(line)
                getattr(self, f"_on_{event}")(*details)
        return self

    def _on_restore(self, start_step):
        self._restores.append((len(self._updates), start_step))

    def _on_connected(self, run, start_step):
        self._writer += 1
        self._run = run
        if start_step is not None:
            self._last_step = start_step

    def _on_begun(self, kind, step, digest):
        self._updates.append(Update(self._writer, self._run, kind, step, digest))
        self._last_step = max(self._last_step, step)

    def _on_queued(self):
        self._updates[-1].level = "queued"

    def _on_not_taken(self):
        self._updates.pop()

    def _on_acknowledged(self, level, through_step):
        """A sink is in order, so a delivery also vouches for what earlier writers made durable."""
        has_pushed = self._updates and self._updates[-1].writer == self._writer
        for update in reversed(self._updates if has_pushed else []):
            if update.reached(level):
                break
            is_own = update.writer == self._writer
            if update.step <= through_step if is_own else update.reached("durable"):
                update.level = level

    def _on_both_died(self):
        for update in self._updates:
            if update.level == "queued":
                update.level = "begun"

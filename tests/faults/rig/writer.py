"""A trainer's connection that tells the ledger all it does and hears."""

import contextlib
import hashlib

import numpy as np

import steprelay
from faults.rig.ledger import digest_of
from support.daemon import PATIENCE
from support.frames import dense_frame, sparse_frame

WIDTHS = {0: 4, 1: 16}
ROW_BYTES = sum(8 + 4 * width for width in WIDTHS.values())
# A dense tensor cannot be split, so each must fit a Kafka record.
TENSOR_BYTES = 100_000


def generate(run, kind, step, size):
    """Entries of about `size` bytes in all, like those of no other update."""
    seed = hashlib.sha256(f"{run} {kind} {step}".encode()).digest()
    random = np.random.default_rng(list(seed))
    if kind == "dense":
        values = random.random(max(size // 4, 1), np.float32)
        return list(enumerate(np.array_split(values, size // TENSOR_BYTES + 1)))
    rows = max(size // ROW_BYTES, 1)
    return [
        (id_, random.integers(0, 1 << 40, rows), random.random((rows, width), np.float32))
        for id_, width in WIDTHS.items()
    ]


class Writer:
    """The options are those of steprelay.connect."""

    def __init__(self, ledger, socket, stream="ctr", start_step=None, **options):
        self.ledger = ledger
        if start_step is not None:
            ledger.record("restore", start_step)
        options = {"timeout": PATIENCE, "buffer_bytes": 1 << 20, **options}
        self.relay = steprelay.connect(stream, socket, start_step=start_step, **options)
        ledger.record("connected", self.relay.run, start_step)
        self.step = ledger.last_step

    def push(self, size=1000, kind="sparse", step=None):
        """Pushes the next step, unless one is given."""
        step = self.step + 1 if step is None else step
        entries = generate(self.relay.run, kind, step, size)
        if kind == "sparse":
            frame, entry, push = sparse_frame(step, entries), steprelay.Rows, self.relay.push_sparse
        else:
            frame, entry, push = dense_frame(step, entries), steprelay.Tensor, self.relay.push_dense
        self.ledger.record("begun", kind, step, digest_of(frame))
        try:
            push(step, [entry(*fields) for fields in entries])
        except steprelay.Timeout:
            self.ledger.record("not_taken")
            raise
        self.ledger.record("queued")
        self.step = step

    def push_many(self, count, size=1000, level="durable"):
        for _ in range(count):
            self.push(size)
        self.flush(level)

    def note_durable(self):
        """Records what the client knows by now, without waiting."""
        step = self.relay.durable_step
        if step is not None:
            self.ledger.record("acknowledged", "durable", step)

    def flush(self, level="durable", **options):
        self.relay.flush(level, **options)
        self.ledger.record("acknowledged", "durable" if "sinks" in options else level, self.step)

    def close(self):
        self.relay.close()
        self.ledger.record("acknowledged", "durable", self.step)

    def abandon(self):
        """Leaves as a killed trainer does: what the daemon lacks is not sent again."""
        self.relay.timeout = 0
        with contextlib.suppress(steprelay.Error):
            self.relay.close()

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if failure:
            self.abandon()
        else:
            self.close()

"""The end of the journal is torn, as a power cut leaves writes that were never synced."""

import itertools
import os

import pytest

from faults.rig import journal
from faults.rig.inject import crash_at
from support.client import frozen
from support.daemon import cli, eventually

SYNCED = 3


@pytest.fixture
def crashed(make_relay):
    """A dead relay whose journal has three synced updates, and then one unsynced group of three."""
    attempts = itertools.count()

    def attempt():
        relay = make_relay(f"relay-{next(attempts)}").watch_flags().start()
        relay.steer("pause")
        with relay.writer() as writer:
            writer.push_many(SYNCED)
        relay.stop()
        writer = relay.start(crash_at("append.before_sync")).writer(buffer_bytes=16 << 20)
        with frozen(relay):
            # The other two mostly join the group while the first is being written.
            for size in (12_000_000, 5000, 5000):
                writer.push(size)
        relay.await_killed()
        writer.abandon()
        relay.ledger.forgive_queued()
        return relay if len(journal.pieces(relay.journal / "ctr")) == SYNCED + 3 else None

    return eventually(attempt, "a group of three")


def zero(record, start, end):
    journal.overwrite(record.file, start, bytes(end - start))


# Each harms the group's second record. Where it is only overwritten, the third is still whole.
TEARS = {
    "cut in the header": lambda r: os.truncate(r.file, r.middle_of("header")),
    "cut in the descriptor": lambda r: os.truncate(r.file, r.middle_of("body")),
    "cut in the payload": lambda r: os.truncate(r.file, r.middle_of("payload")),
    "zeros to the end": lambda r: zero(r, r.start, r.file.stat().st_size + 4096),
    "zeros in the header": lambda r: zero(r, r.start, r.body),
    "zeros in the descriptor": lambda r: zero(r, r.body, r.payload),
    "zeros in the payload": lambda r: zero(r, r.end - 512, r.end),
}


@pytest.mark.parametrize("tear", TEARS)
def test_a_torn_tail_is_cut_off(crashed, tear):
    relay = crashed
    torn = journal.pieces(relay.journal / "ctr")[SYNCED + 1]
    TEARS[tear](torn)
    surplus = torn.file.stat().st_size - torn.start
    assert f"{torn.file} has {surplus} bytes past" in cli("verify", relay.journal).stdout

    relay.start().steer("resume")
    with relay.writer() as writer:
        writer.push_many(1, 5000, "delivered")
    # The whole record behind the torn one must not come back at a later start either.
    relay.kill()
    relay.start().drain()
    assert relay.check().names == [f"sparse_update_{step}" for step in (1, 2, 3, 4, 7)]
    (cut,) = relay.events("journal_tail_cut")
    assert (cut["file"], cut["bytes"]) == (str(torn.file), surplus)
    assert not relay.events("journal_damaged")


def test_whole_records_that_were_never_synced_are_kept(crashed):
    crashed.start().steer("resume")
    crashed.drain()
    assert len(crashed.check().arrivals) == SYNCED + 3

"""The daemon is killed, or loses power, while the pieces of three ranks interleave."""

import multiprocessing

import numpy as np
import pytest

import steprelay
from faults.rig.inject import ALL_CRASH_POINTS, crash_at, fail
from steprelay import Rows
from support.daemon import PATIENCE, cli
from support.frames import sparse_frame, table_for
from support.ranks import job, published, push

LEAD = 30
ROWS = [1, 300, 300]
JOURNAL = {"max_bytes": "256KiB"}
AFTER_END = "ranks.after_end"
JOIN_POINTS = [p for p in ALL_CRASH_POINTS if p.startswith("ranks.") and p != AFTER_END]
JOURNAL_POINTS = [
    p for p in ALL_CRASH_POINTS if p.startswith(("append.", "rotate.", "cursor.", "cleanup."))
]


def train(daemon, should_stop, last_step):
    """Rank 0 runs so far ahead that its pieces must be copied."""
    with job(daemon, 3) as relays:
        push(relays[0], range(1, LEAD + 1), ROWS[0])
        step = 0
        while step < last_step.value or not should_stop.is_set():
            step += 1
            if not should_stop.is_set() or last_step.value < LEAD:
                last_step.value = step + LEAD
            if LEAD + step <= last_step.value:
                push(relays[0], [step + LEAD], ROWS[0])
            for rank in (1, 2) if step % 2 else (2, 1):
                push(relays[rank], [step], ROWS[rank])
        relays[0].flush("delivered")


class Training:
    def __init__(self, relay):
        forks = multiprocessing.get_context("fork")
        self.relay = relay
        self.should_stop, self.last_step = forks.Event(), forks.Value("q", LEAD)
        arguments = (relay, self.should_stop, self.last_step)
        self.process = forks.Process(target=train, args=arguments, daemon=True)
        self.process.start()

    def check(self):
        """Whole steps, from the first on. Gives how many."""
        frames = sorted(self.relay.archive.glob("*.done"))
        for step in range(1, len(frames) + 1):
            tables = [table_for(step, rows, id_=rank) for rank, rows in enumerate(ROWS)]
            assert (self.relay.archive / f"sparse_update_{step}.done").exists()
            frame = (self.relay.archive / f"sparse_update_{step}").read_bytes()
            assert frame == sparse_frame(step, tables)
        return len(frames)

    def finish(self):
        self.should_stop.set()
        self.process.join(PATIENCE)
        assert self.process.exitcode == 0
        assert self.check() == self.last_step.value
        assert self.relay.sink()["last_gap"] is None
        self.relay.stop()
        cli("verify", self.relay.journal)
        cli("verify", self.relay.archive)


def test_kill_at_each_crash_point(make_relay, tally):
    relay = make_relay(journal=JOURNAL)
    training = Training(relay)
    for point in JOIN_POINTS + JOURNAL_POINTS:
        for nth in [1] if point == "append.after_cut" else [1, 4]:
            relay.spawn(crash_at(point, nth)).await_killed()
            tally["kills"] += 1
        training.check()
    relay.start()
    training.finish()


def test_power_cut_at_each_point_of_a_join(make_disk, make_relay, tally):
    disk = make_disk("journal")
    relay = make_relay(journal={**JOURNAL, "dir": str(disk.path / "journal")})
    training = Training(relay)
    for point in [*JOIN_POINTS, "append.before_sync", "cleanup.after_remove"]:
        relay.spawn(crash_at(point, 4)).await_killed()
        disk.cut_power()
        disk.restore_power()
        tally["power cuts"] += 1
    relay.start()
    training.finish()


@pytest.mark.parametrize("nth", range(1, 5))
def test_a_failed_sync_around_a_join_repeats_and_loses_nothing(make_relay, nth):
    relay = make_relay()
    with job(relay.start(), 2) as relays:
        relay.stop()
        relay.start(fail("sync", f"{relay.journal}/ctr/0", nth=2 + nth))
        for step in (1, 2):
            for rank in relays:
                push(rank, [step])
        rank.flush("delivered")
    assert [(e["step"], e["sequence"]) for e in relay.events("joined")] == [(1, 1), (2, 2)]
    assert len(relay.events("piece_journalled")) == 4
    assert published(relay.archive) == ["sparse_update_1", "sparse_update_2"]


@pytest.mark.parametrize("point", ["ranks.before_join", AFTER_END])
def test_a_bad_step_ends_its_run_also_across_a_kill(make_relay, point):
    relay = make_relay().start(crash_at(point))
    with job(relay, 2) as relays:
        for rank in relays:
            rank.push_sparse(
                1, [Rows(0, np.arange(2), np.ones((2, 3), np.float32), columns=(0, 4))]
            )
        relay.await_killed()
        relay.start()
        for rank in relays:
            with pytest.raises(steprelay.Refused, match="hole"):
                rank.flush("delivered")
    assert published(relay.archive) == []

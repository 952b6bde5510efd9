"""The daemon is killed at each crash point that the source names."""

import pytest

from faults.rig.inject import CRASH_POINTS, crash_at
from faults.rig.power import Host
from faults.rig.scale import SEED
from faults.rig.trainer import short_runs
from support.daemon import cli

# A daemon passes it once, as it opens a journal that exists.
IN_RECOVERY = "append.after_cut"


def test_every_stage_has_crash_points():
    stages = {point.split(".")[0] for point in CRASH_POINTS}
    assert stages >= {"append", "rotate", "deliver", "cursor", "cleanup", "run", "set_aside"}


@pytest.mark.parametrize("point", CRASH_POINTS)
def test_kill_at_crash_point(make_relay, tally, point):
    """The first pass comes with a new journal, and the third in the midst of things."""
    relay = make_relay(journal={"max_bytes": "2MiB"}).watch_flags()
    with relay.trainer(SEED, job=short_runs) as trainer:
        if point == IN_RECOVERY:
            relay.spawn(crash_at("append.before_sync", 3)).await_killed()
        for nth in (1, 1 if point == IN_RECOVERY else 3):
            relay.spawn(crash_at(point, nth)).await_killed()
            relay.check("delivered")
            tally["kills"] += 1
        relay.start()
        trainer.finish()
    relay.drain()
    relay.stop()
    assert len(relay.check().arrivals) == len(relay.ledger.updates) > 0
    cli("verify", relay.journal)
    cli("verify", relay.archive)
    tally["points"] += 1


def test_power_cut_at_each_crash_point(make_disk, make_relay, tally):
    host = Host(make_disk, make_relay)
    relay = host.relay
    for number, point in enumerate(CRASH_POINTS):
        with relay.trainer(1000 * SEED + number, job=short_runs) as trainer:
            relay.spawn(crash_at(point, 1 if point == IN_RECOVERY else 3)).await_killed()
            host.cut_power("both", trainer)
        tally["power cuts"] += 1
    assert host.recover().arrivals


@pytest.mark.parametrize("point", ["deliver.in_frame", "deliver.after_put", "deliver.before_flag"])
def test_an_unfinished_frame_does_not_replace_one_that_was_set_aside(make_relay, point):
    relay = make_relay().watch_flags().start()
    with relay.writer() as writer:
        writer.push_many(3, level="delivered")
    relay.stop()
    relay.start(crash_at(point)).steer("pause")
    with relay.writer(start_step=1) as writer:
        writer.push_many(2)
    relay.cli("sink", "resume", "ctr", "archive", check=False)
    relay.await_killed()
    relay.start().drain()
    arrivals = relay.check().arrivals
    assert [arrival.set_aside for arrival in arrivals] == [False, True, True, False, False]

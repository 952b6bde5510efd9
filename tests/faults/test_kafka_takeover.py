"""A job moves to another host, whose relay takes over the same topic and directory."""

import socket

import pytest

from support.broker import Trainer, assert_holds_rows, new_topic
from support.daemon import eventually
from support.frames import flagged_frames, sparse_frame

SINKS = ["serving", "archive"]


def frames_of(updates):
    return {f"sparse_update_{step}": sparse_frame(step, rows) for step, rows in updates.items()}


def steer(daemon, action):
    for sink in SINKS:
        daemon.cli("sink", action, "ctr", sink)


@pytest.mark.parametrize("old_relay", ["restarts", "kept running"])
def test_the_old_host_blocks_and_later_drops_its_backlog(make_daemon, broker, tmp_path, old_relay):
    topic = new_topic()
    archive = tmp_path / "archive"
    sinks = {"serving": broker.sink(topic), "archive": {"type": "directory", "path": str(archive)}}
    old_host = make_daemon("old", sinks=sinks).start()
    new_host = make_daemon("new", sinks=sinks)

    with Trainer(old_host, seed=1, start_step=0) as first:
        first.deliver(5)
        delivered = dict(first.updates)
        if old_relay == "restarts":
            steer(old_host, "pause")
            for sink in SINKS:
                old_host.await_sink("paused", sink)
            first.push(3)
            old_host.kill()

        # It restores step 3. More records follow than a look at the topic's tail takes in.
        with Trainer(new_host.start(), seed=2, start_step=3) as second:
            second.deliver(300)
            second_run = second.relay.run

        if old_relay == "restarts":
            steer(old_host.start(), "resume")
        else:
            # The sinks look at their destinations again after a second without a write.
            since = old_host.status()["uptime_seconds"]
            eventually(lambda: old_host.status()["uptime_seconds"] > since + 1.1)
            first.push(3)

    for sink in SINKS:
        error = old_host.await_sink("blocked", sink)["last_error"]
        assert str(second_run) in error
        assert socket.gethostname() in error
    records = broker.records(topic)
    assert_holds_rows(records[:5], delivered)
    assert_holds_rows(records[5:], second.updates)
    assert flagged_frames(archive) == frames_of({**delivered, **second.updates})

    with Trainer(old_host, seed=3, start_step=10) as third:
        third.deliver(2)
    for sink in SINKS:
        status = old_host.await_sink("ok", sink)
        assert status["dropped_updates"] == 3
        assert status["last_gap"]["reason"] == "superseded"
    later = broker.records(topic)[len(records) :]
    assert_holds_rows(later, third.updates)
    assert later[0].manifest["gap"]["reason"] == "superseded"
    kept = {step: rows for step, rows in second.updates.items() if step <= 10}
    assert flagged_frames(archive) == frames_of({**delivered, **kept, **third.updates})


def test_records_of_the_old_run_that_land_last_do_not_hide_the_new_run(make_daemon, broker):
    topic = new_topic()
    sinks = {"serving": broker.sink(topic)}
    old_host = make_daemon("old", sinks=sinks).start()
    with Trainer(old_host, start_step=0) as first:
        first.deliver(20)
    old_host.stop()
    with Trainer(make_daemon("new", sinks=sinks).start(), start_step=10) as second:
        second.deliver(2)
    broker.append(topic, broker.records(topic)[:20])

    with Trainer(old_host.start()) as first:
        first.step = 20
        first.push()
    assert str(second.relay.run) in old_host.await_sink("blocked", "serving")["last_error"]
    assert len(broker.records(topic)) == 42
    old_host.kill()

"""After a crash, the Kafka sink goes on where the topic really ends."""

import shutil

import pytest

from support.broker import Record, Trainer, assert_holds_rows, new_topic
from support.daemon import eventually
from support.frames import flagged_frames, sparse_frame


def test_both_sinks_get_every_update_once_through_kills(make_daemon, broker, tmp_path):
    topic = new_topic()
    archive = tmp_path / "archive"
    sinks = {
        "serving": broker.sink(topic, max_message_bytes="16KiB"),
        "archive": {"type": "directory", "path": str(archive)},
    }
    daemon = make_daemon(sinks=sinks).start()
    with Trainer(daemon) as trainer, trainer.busy():
        for _ in range(8):
            trainer.await_progress()
            daemon.kill()
            daemon.start()

    assert_holds_rows(broker.records(topic), trainer.updates)
    assert flagged_frames(archive) == {
        f"sparse_update_{step}": sparse_frame(step, tables)
        for step, tables in trainer.updates.items()
    }


def test_a_split_update_resumes_in_its_middle_under_another_limit(make_daemon, broker):
    topic = broker.create_topic()
    # Some 25,000 round trips to the broker, so that the kill finds it far from done.
    sink = broker.sink(topic, max_message_bytes="1KiB")
    daemon = make_daemon(sinks={"serving": sink}).start()
    with Trainer(daemon) as trainer:
        trainer.push(rows=16_000, width=128, tables=3)
        broker.await_records(topic, 20)
        daemon.kill()
        part = broker.records(topic)[-1].manifest["part"]
        assert 0 < part["end"] < part["total"]
        del sink["max_message_bytes"]
        daemon.start()
        trainer.deliver(width=128)
    assert_holds_rows(broker.records(topic), trainer.updates)


@pytest.mark.parametrize("late", ["nothing", "old records", "records without a header"])
def test_a_cursor_that_is_behind_the_topic_repeats_nothing(make_daemon, broker, tmp_path, late):
    topic = new_topic()
    daemon = make_daemon(sinks={"serving": broker.sink(topic, max_message_bytes="1KiB")}).start()
    with Trainer(daemon) as trainer:
        trainer.deliver()
        daemon.cli("sink", "pause", "ctr", "serving")
        daemon.await_sink("paused", "serving")
        trainer.push(5, rows=100)
    daemon.stop()
    shutil.copytree(daemon.journal, tmp_path / "before")
    daemon.start().cli("sink", "resume", "ctr", "serving", check=False)
    eventually(lambda: daemon.sink("serving")["last_step"] == 6)
    daemon.stop()

    written = broker.records(topic)
    strays = {
        "nothing": [],
        "old records": written[1:9],
        "records without a header": [Record("dense_update_1", b"frame", None)] * 8,
    }[late]
    broker.append(topic, strays)
    shutil.rmtree(daemon.journal)
    shutil.copytree(tmp_path / "before", daemon.journal)
    daemon.start().cli("sink", "resume", "ctr", "serving", check=False)
    with Trainer(daemon) as successor:
        successor.step = trainer.step
        successor.deliver()

    records = broker.records(topic)
    assert records[:-1] == written + strays
    assert_holds_rows(written + records[-1:], {**trainer.updates, **successor.updates})


def test_a_topic_that_easyrec_wrote_is_continued(make_daemon, broker):
    topic = broker.create_topic()
    earlier = [Record(f"sparse_update_{step}", sparse_frame(step, []), None) for step in (10, 20)]
    broker.append(topic, earlier)
    daemon = make_daemon(sinks={"serving": broker.sink(topic)}).start()
    with Trainer(daemon, start_step=10) as trainer:
        trainer.deliver(2)
    records = broker.records(topic)
    assert records[:2] == earlier
    assert_holds_rows(records[2:], trainer.updates)


def test_records_of_a_later_release_block_the_sink(make_daemon, broker):
    topic = broker.create_topic()
    broker.append(topic, [Record("sparse_update_1", b"frame", b'{"version":999}')])
    daemon = make_daemon(sinks={"serving": broker.sink(topic)}).start()
    with Trainer(daemon) as trainer:
        trainer.push()
    assert "upgrade steprelay" in daemon.await_sink("blocked", "serving")["last_error"]
    assert len(broker.records(topic)) == 1
    daemon.kill()

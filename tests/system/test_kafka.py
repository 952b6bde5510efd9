"""The Kafka sink on a real broker: records, topics and splitting."""

import re
from pathlib import Path

import numpy as np
import pytest

import steprelay
from support.broker import DEFAULT_LIMIT, Trainer, assert_holds_rows, new_topic
from support.cases import push_from_c, push_from_python
from support.frames import CASES, dense_frame, flagged_frames, parse_frame

MIB = 1 << 20


@pytest.fixture
def relay_to(make_daemon, broker):
    def start(topic, **options):
        return make_daemon(sinks={"serving": broker.sink(topic, **options)}).start()

    return start


@pytest.mark.parametrize("push", [push_from_python, push_from_c])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_golden_frames_arrive_under_easyrecs_keys(relay_to, broker, case, push):
    topic = broker.create_topic()
    push(relay_to(topic).socket, "ctr", case)
    records = [(record.key, record.frame) for record in broker.records(topic)]
    assert records == list(flagged_frames(case).items())


def test_the_header_places_each_record(relay_to, broker):
    topic = new_topic()
    with Trainer(relay_to(topic), start_step=40) as trainer:
        trainer.deliver(2, rows=3, width=5)
        run = trainer.relay.run
    first, second = broker.records(topic)
    manifest = second.manifest
    assert (manifest["run"], manifest["start_step"], manifest["step"]) == (run, 40, 42)
    assert manifest["previous"] == {"run": run, "sequence": first.manifest["sequence"]}
    assert manifest["entries"] == [{"id": 0, "keys": "int64", "values": "float32", "shape": [3, 5]}]
    assert manifest["bytes"] == len(second.frame)
    assert manifest["xxh3"] != first.manifest["xxh3"]


def test_a_new_topic_has_room_for_the_largest_frame(relay_to, broker):
    topic = new_topic()
    rows = 2 * MIB // 24
    frame_bytes = 20 + rows * 24
    daemon = relay_to(
        topic,
        max_message_bytes=frame_bytes,
        replication_factor=1,
        topic_config={"retention.ms": "86400000"},
    )
    with Trainer(daemon) as trainer:
        trainer.deliver(rows=rows)
        trainer.deliver(rows=rows + 1)
    whole, *halves = records = broker.records(topic)
    assert_holds_rows(records, trainer.updates)
    assert len(whole.frame) == frame_bytes
    assert len(halves) == 2
    assert len(broker.partitions(topic)) == 1
    assert broker.settings(topic)["retention.ms"] == "86400000"


def test_an_existing_topic_is_not_altered(relay_to, broker):
    topic = broker.create_topic(settings={"max.message.bytes": 5000}, num_partitions=3)
    before = broker.settings(topic)
    daemon = relay_to(topic, partition=2, topic_config={"retention.ms": "1000000"})
    with Trainer(daemon) as trainer:
        trainer.deliver(3, rows=500)
    assert broker.settings(topic) == before
    assert len(broker.partitions(topic)) == 3
    assert broker.records(topic, partition=0) == []
    assert_holds_rows(broker.records(topic, partition=2), trainer.updates)


def test_200_mib_reach_a_default_topic(relay_to, broker):
    topic = broker.create_topic()
    with Trainer(relay_to(topic)) as trainer:
        trainer.deliver(tables=5, width=128, rows=40 * MIB // 520 + 1)
    records = broker.records(topic)
    assert_holds_rows(records, trainer.updates)
    assert 200 < len(records) < 210
    assert max(len(record.frame) for record in records) < DEFAULT_LIMIT
    broker.delete_topic(topic)


def anonymous_bytes(daemon):
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    return int(re.search(r"RssAnon:\s+(\d+) kB", status)[1]) << 10


@pytest.mark.unsanitized
def test_memory_follows_max_message_bytes_and_not_the_update(relay_to, broker):
    topic = new_topic()
    daemon = relay_to(topic, max_message_bytes="4MiB")
    peak = 0
    with Trainer(daemon) as trainer:
        trainer.push(width=128, rows=128 * MIB // 520)
        while True:
            peak = max(peak, anonymous_bytes(daemon))
            if daemon.sink("serving")["updates"]:
                break
    assert peak <= (32 + 2 * 4) * MIB
    broker.delete_topic(topic)


def test_a_dense_update_is_split_between_tensors(relay_to, broker):
    topic = new_topic()
    sizes = [600, 300, 900, 0, 1, 1000]
    tensors = [(id_, np.full(size, id_, np.float32)) for id_, size in enumerate(sizes)]
    with Trainer(relay_to(topic, max_message_bytes="4KiB")) as trainer:
        trainer.relay.push_dense(9, [steprelay.Tensor(*tensor) for tensor in tensors])
        trainer.relay.flush("delivered")
    records = broker.records(topic)
    assert {record.key for record in records} == {"dense_update_9"}
    parts = [tensors[:2], tensors[2:5], tensors[5:]]
    assert [record.frame for record in records] == [dense_frame(9, part) for part in parts]
    assert records[1].manifest["part"] == {"first": 2, "end": 5, "total": 6}


def test_a_row_that_cannot_fit_blocks_before_any_part_is_sent(relay_to, broker):
    topic = new_topic()
    daemon = relay_to(topic, max_message_bytes="4KiB")
    narrow = steprelay.Rows(5, np.arange(1000), np.ones((1000, 4), np.float32))
    wide = steprelay.Rows(6, np.arange(1), np.ones((1, 2000), np.float32), name="wide")
    with Trainer(daemon) as trainer:
        trainer.push()
        trainer.relay.push_sparse(2, [narrow, wide])
    error = daemon.await_sink("blocked", "serving")["last_error"]
    for words in ['table 6 ("wide")', "8028 bytes", "max_message_bytes is 4096", "raise"]:
        assert words in error
    assert_holds_rows(broker.records(topic), trainer.updates)
    daemon.kill()


def test_a_compacted_topic_blocks_rather_than_keep_one_part(relay_to, broker):
    topic = broker.create_topic(settings={"cleanup.policy": "compact", "max.message.bytes": 5000})
    daemon = relay_to(topic)
    with Trainer(daemon) as trainer:
        trainer.deliver()
        trainer.push(rows=500)
        assert "cleanup.policy" in daemon.await_sink("blocked", "serving")["last_error"]
        assert [parse_frame(record.frame, {0: 4})[1] for record in broker.records(topic)] == [1]
        broker.alter(topic, "cleanup.policy", "delete")
        trainer.deliver()
    assert_holds_rows(broker.records(topic), trainer.updates)


@pytest.mark.parametrize(
    ("exists", "options", "words"),
    [
        (True, {"partition": 1}, "has no partition 1"),
        (False, {"replication_factor": 3}, "replication_factor"),
        (False, {"topic_config": {"retention.msec": "1"}}, "retention.msec"),
        (False, {"properties": {"security.protocol": "ssl", "ssl.ca.location": "/none"}}, "ssl.ca"),
    ],
)
def test_a_topic_that_cannot_be_used_blocks(relay_to, broker, exists, options, words):
    daemon = relay_to(broker.create_topic() if exists else new_topic(), **options)
    with Trainer(daemon) as trainer:
        trainer.push()
    assert words in daemon.await_sink("blocked", "serving")["last_error"]
    daemon.kill()

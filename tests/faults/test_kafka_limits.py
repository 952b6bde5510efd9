"""Records at the limits of a topic and of a broker, and limits that change."""

import re

import numpy as np
import pytest
from kafka.record.default_records import DefaultRecordBatchBuilder

import steprelay
from support.broker import Broker, Trainer, assert_holds_rows, await_error, new_topic
from support.frames import dense_frame, parse_frame

MIB = 1 << 20


def batch_bytes(record):
    """What the broker compares with max.message.bytes."""
    batch = DefaultRecordBatchBuilder(2, 0, False, -1, -1, -1, batch_size=1 << 30)
    batch.append(0, 0, record.key.encode(), record.frame, [("steprelay", record.header)])
    return len(batch.build())


@pytest.mark.parametrize("rows", [5000, 20], ids=["large records", "batches of small ones"])
def test_a_limit_that_is_lowered_under_a_backlog(make_daemon, broker, rows):
    topic = new_topic()
    daemon = make_daemon(sinks={"serving": broker.sink(topic)}).start()
    with Trainer(daemon) as trainer:
        trainer.deliver(rows=rows)
        daemon.cli("sink", "pause", "ctr", "serving")
        daemon.await_sink("paused", "serving")
        trainer.push(30, rows=rows)
        broker.alter(topic, "max.message.bytes", 4000)
        daemon.cli("sink", "resume", "ctr", "serving")
        trainer.deliver(rows=5000)
    records = broker.records(topic)
    assert_holds_rows(records, trainer.updates)
    assert 2000 < batch_bytes(records[-2]) <= 4000


def test_a_rejected_first_record_is_not_overtaken(make_daemon, broker):
    """The broker has no state for a new producer, so it would take any record as its first."""
    topic = broker.create_topic(settings={"max.message.bytes": 8 * MIB})
    daemon = make_daemon(sinks={"serving": broker.sink(topic)}).start()
    with Trainer(daemon) as trainer:
        trainer.relay.push_sparse(0, [])
        trainer.relay.flush("delivered")  # It has read the limit, and written nothing.
        daemon.cli("sink", "pause", "ctr", "serving")
        daemon.await_sink("paused", "serving")
        trainer.push(rows=4 * MIB // 24)
        trainer.push(3)
        broker.alter(topic, "max.message.bytes", MIB)
        daemon.cli("sink", "resume", "ctr", "serving")
        trainer.deliver()
    assert_holds_rows(broker.records(topic), trainer.updates)


def test_a_limit_that_is_lowered_within_a_split_update(make_daemon, broker):
    topic = broker.create_topic(settings={"max.message.bytes": 20_000})
    daemon = make_daemon(sinks={"serving": broker.sink(topic)}).start()
    wide = (1, np.arange(50), np.ones((50, 4000), np.float32))
    with Trainer(daemon) as trainer:
        trainer.deliver()
        broker.alter(topic, "max.message.bytes", 10_000)
        # Parts end early where the next row does not fit, so the first is still small enough.
        narrow = (0, np.arange(300), np.ones((300, 4), np.float32))
        trainer.relay.push_sparse(2, [steprelay.Rows(*narrow), steprelay.Rows(*wide)])
        assert "table 1" in await_error(daemon, "blocked", "one row")
        assert len(broker.records(topic)) == 2
        broker.alter(topic, "max.message.bytes", 100_000)
        trainer.relay.flush("delivered")
    assert_holds_rows(broker.records(topic), {**trainer.updates, 2: [narrow, wide]})


def push_of_size(relay, kind, step, size):
    """An entry's name counts in the header, so it sets the size to the byte."""
    count, rest = divmod(size, 12)
    name = "n" * (1 + rest)
    if kind == "sparse":
        values = np.full((count, 1), step, np.float32)
        relay.push_sparse(step, [steprelay.Rows(0, np.arange(count), values, name=name)])
    else:
        values = np.full((3, count), step, np.float32)
        tensors = [steprelay.Tensor(0, values[:2], name=name), steprelay.Tensor(1, values[2])]
        relay.push_dense(step, tensors)


@pytest.mark.parametrize("kind", ["sparse", "dense"])
def test_every_size_around_the_limit_is_split_only_if_it_must_be(make_daemon, broker, kind):
    limit = 8400  # Lengths around 8,192 change from two bytes to three.
    tight = broker.create_topic(settings={"max.message.bytes": limit})
    roomy = new_topic()
    daemon = make_daemon(sinks={"tight": broker.sink(tight), "roomy": broker.sink(roomy)}).start()
    with Trainer(daemon) as trainer:
        for step, size in enumerate(range(limit, limit - 900, -1), 1000):
            push_of_size(trainer.relay, kind, step, size)
        trainer.relay.flush("delivered")

    wholes = broker.records(roomy)
    sizes = {batch_bytes(whole) for whole in wholes}
    assert len(set(range(limit - 200, limit + 201)) - sizes) <= 2
    assert {limit, limit + 1} <= sizes
    records = iter(broker.records(tight))
    for whole in wholes:
        if batch_bytes(whole) <= limit:
            assert next(records) == whole
            continue
        parts = [next(records), next(records)]
        assert [part.key for part in parts] == [whole.key] * 2
        assert np.array_equal(values_of(parts), values_of([whole]))
    assert next(records, None) is None


def values_of(records):
    entries = [entry for record in records for entry in parse_frame(record.frame, {0: 1})[2]]
    return np.concatenate([entry[-1] for entry in entries])


def test_a_tensor_that_cannot_fit_blocks_until_the_limit_is_raised(make_daemon, broker):
    topic = broker.create_topic()
    daemon = make_daemon(sinks={"serving": broker.sink(topic)}).start()
    tensors = [(0, np.ones(10, np.float32)), (1, np.ones(MIB, np.float32))]
    with Trainer(daemon) as trainer:
        trainer.push()
        trainer.relay.push_dense(1, [steprelay.Tensor(*t, name=f"t{t[0]}") for t in tensors])
        trainer.push()
        error = await_error(daemon, "blocked", 'dense step 1, tensor 1 ("t1")')
        assert "takes 1048588; raise the topic's max.message.bytes" in error
        assert [record.key for record in broker.records(topic)] == ["sparse_update_1"]

        # Exactly what the message asks for must do.
        broker.alter(topic, "max.message.bytes", re.search(r"record of (\d+) bytes", error)[1])
        trainer.relay.flush("delivered")
    first, *dense, last = broker.records(topic)
    assert_holds_rows([first, last], trainer.updates)
    assert [record.frame for record in dense] == [dense_frame(1, [tensor]) for tensor in tensors]


def test_frames_stay_within_the_brokers_request_limit(make_daemon, tmp_path):
    with Broker(tmp_path / "kafka", settings=[f"socket.request.max.bytes={3 * MIB}"]) as broker:
        topic = new_topic()
        daemon = make_daemon(sinks={"serving": broker.sink(topic)}).start()
        with Trainer(daemon) as trainer:
            trainer.deliver(width=128, rows=8 * MIB // 520)
        records = broker.records(topic)
    assert_holds_rows(records, trainer.updates)
    assert len(records) == 3

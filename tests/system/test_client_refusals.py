"""Bad input is refused with its field, value and remedy, and nothing is lost."""

import math
import os
import pickle
import pwd

import numpy as np
import pytest

import steprelay
from steprelay import Refused, Rows, Superseded, Tensor, Timeout
from support.client import delivered, frames_for, push
from support.frames import table_for
from support.training import connect

_, KEYS, VALUES = table_for(1)


def sparse(*tables, step=2):
    return lambda relay: relay.push_sparse(step, tables)


def dense(*tensors, step=2):
    return lambda relay: relay.push_dense(step, tensors)


class OnAGpu:
    def __dlpack__(self, **options):
        raise BufferError("the tensor is on a GPU")

    def __dlpack_device__(self):
        return 2, 0


BAD_CALLS = [
    (
        sparse(Rows(0, KEYS[:3], VALUES, "user")),
        r'step 2, table 0 \("user"\).*3 keys.*4 rows.*give',
    ),
    (sparse(Rows(0, [], VALUES)), "0 keys.*4 rows"),
    (sparse(Rows(0, KEYS, VALUES.astype("f8"))), "values are float64.*convert them to float32"),
    (sparse(Rows(0, KEYS, list(VALUES.astype("f8")))), "values are float64"),
    (sparse(Rows(0, KEYS.astype("f4"), VALUES)), "keys are float32.*int32 or int64"),
    (sparse(Rows(0, KEYS.astype("u8"), VALUES)), "keys are uint64.*int32 or int64"),
    (sparse(Rows(0, list("abcd"), VALUES)), "keys are <U1.*int32 or int64"),
    (sparse(Rows(0, None, VALUES)), "keys are None"),
    (sparse(Rows(0, KEYS.reshape(4, 1), VALUES)), r"keys have the shape \(4, 1\).*reshape"),
    (sparse(Rows(0, KEYS, VALUES[0])), r"values have the shape \(4,\).*\(rows, width\)"),
    (sparse(Rows(0, [1, 2], [[1.0], [1.0, 2.0]])), "values .*array"),
    (sparse(Rows(1, KEYS, VALUES[:, :0])), "row width is 0"),
    (sparse(Rows(0, KEYS, VALUES[:, :3])), "row width is 3.*fixed it at 4.*start_step"),
    (sparse(Rows(0, KEYS.astype("i4"), VALUES)), "keys are int32.*int64"),
    (sparse(Rows(5, KEYS, VALUES), Rows(5, KEYS, VALUES[:, :3])), "table 5.*row width is 3"),
    (sparse(Rows(5, [1], [[0.0]], key_offset=2**63 - 1)), "key 1 plus key_offset.*overflows int64"),
    (sparse(Rows(5, np.int32([-2]), [[0.0]], key_offset=1 - 2**31)), "overflows int32.*int64 keys"),
    (sparse(Rows(0, KEYS, VALUES, key_offset=1.0)), r"key_offset is 1.0 \(float\); give an int"),
    (sparse(Rows(0, KEYS, VALUES, key_offset=2**63)), "key_offset is 9223372036854775808"),
    (sparse(Rows("user", KEYS, VALUES)), "id is 'user'.*digits"),
    (sparse(Rows("٣", KEYS, VALUES)), "id is '٣'"),
    (sparse(Rows(-1, KEYS, VALUES)), "table -1.*negative"),
    (sparse(Rows(True, KEYS, VALUES)), "id is True"),
    (sparse(Rows(2**31, KEYS, VALUES)), "table 2147483648.*int32"),
    (sparse(Rows(0, KEYS, VALUES, name=5)), "name is 5"),
    (sparse(Rows(0, KEYS, VALUES, name="a\0b")), "name is .*NUL"),
    (sparse(Rows(0, KEYS, VALUES, name="\ud800")), "name is .*surrogates"),
    (sparse(Rows(0, KEYS, VALUES, name="n" * 256)), "256 bytes.*255"),
    (sparse(Tensor(0, VALUES)), "entry 0 is .*list of Rows"),
    (sparse(*[Rows(0, KEYS, VALUES)] * 16385), "16385 entries.*16384"),
    (sparse(*[Rows(0, KEYS, VALUES, "n" * 255)] * 8000), "shorter names"),
    (sparse(Rows(0, KEYS, VALUES), step=1), "step 1 is not above.*start_step"),
    (sparse(step=-1), "step -1 is negative"),
    (sparse(step=2**31), "step 2147483648.*int32"),
    (sparse(step=2**63), "step is 9223372036854775808"),
    (sparse(step=2.0), r"step is 2.0 \(float\)"),
    (sparse(step=True), r"step is True \(bool\)"),
    (sparse(step="2"), r"step is '2' \(str\)"),
    (dense(Tensor(3, np.zeros(2), "bias")), r'tensor 3 \("bias"\).*float64.*float32'),
    (dense(Tensor(0, np.zeros(2, "c8"))), "values are complex64.*float32"),
    (dense(Tensor(0, np.zeros([1] * 9, "f4"))), "9 dimensions.*at most 8"),
    (dense(Tensor(0, OnAGpu())), "on a GPU.*host memory"),
    (dense(Tensor(0, np.broadcast_to(np.float32(0), (2**20, 2**20)))), "limit"),
    (lambda relay: relay.push_dense(2, Tensor(0, VALUES)), "give a list of Tensor"),
    (lambda relay: relay.flush("synced"), "'synced'.*durable"),
    (lambda relay: relay.flush("durable", sinks=["archive"]), "flush to delivered"),
    (lambda relay: relay.flush("delivered", sinks="archive"), "sinks is 'archive'.*list"),
    (lambda relay: relay.flush("delivered", sinks=["a/b"]), 'sink name "a/b"'),
    (lambda relay: relay.flush("delivered", sinks=["archive"] * 17), "17 sinks"),
    (lambda relay: relay.flush("delivered", sinks=["archiv"]), "archiv"),
    (lambda relay: relay.flush(timeout=-1), "timeout is -1"),
]


def test_a_refused_call_leaves_the_connection_as_it_was(daemon):
    with connect(daemon) as relay:
        push(relay, 1)
        for call, message in BAD_CALLS:
            with pytest.raises(Refused, match=message) as refusal:
                call(relay)
            assert refusal.value.dropped == []
        push(relay, 2)
        assert delivered(relay, daemon) == frames_for({1: 4, 2: 4})
        # No refused push has fixed this table's shape.
        relay.push_sparse(3, [Rows(5, KEYS, VALUES[:, :2])])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stream": "../ctr"}, 'stream name "../ctr" is not allowed'),
        ({"stream": 5}, "stream is 5"),
        ({"socket": "/" + "s" * 107}, "108 bytes.*107"),
        ({"socket": ""}, "0 bytes"),
        ({"socket": 5}, "socket is 5"),
        ({"start_step": -1}, "start_step is -1"),
        ({"start_step": 1.5}, "start_step is 1.5"),
        ({"start_run": 5}, "give start_step too"),
        ({"run": 2**60}, "run 1152921504606846976 is too large"),
        ({"timeout": math.nan}, "timeout is nan"),
        ({"timeout": None}, "timeout is None"),
        ({"buffer_bytes": 0}, "buffer_bytes is 0"),
        ({"buffer_bytes": 2**62}, "memory; lower buffer_bytes"),
    ],
)
def test_bad_options_are_refused_without_a_daemon(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Refused, match=message):
        steprelay.connect(**{"stream": "ctr", "socket": "none", "buffer_bytes": 1, **options})


def test_a_path_that_can_never_work_is_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(Refused, match=r"file/relay\.sock: Not a directory"):
        steprelay.connect("ctr", "file/relay.sock", timeout=math.inf, buffer_bytes=1)


def test_a_socket_that_the_user_may_not_open_is_not_waited_for(daemon):
    user = os.geteuid()
    os.chmod(daemon.socket, 0)
    os.seteuid(user or pwd.getpwnam("nobody").pw_uid)
    try:
        with pytest.raises(Refused, match=r"Permission denied.*socket's group") as refusal:
            connect(daemon)
    finally:
        os.seteuid(user)
    assert refusal.value.reason == "denied"


def test_a_daemon_that_is_not_running(make_daemon):
    daemon = make_daemon()
    with pytest.raises(Timeout, match=f"no daemon at {daemon.socket}.*start steprelayd"):
        connect(daemon, timeout=0.05)


def test_an_unknown_stream(daemon):
    with pytest.raises(Refused, match="cvr") as refusal:
        connect(daemon, "cvr")
    assert pickle.loads(pickle.dumps(refusal.value)).reason == "unknown_stream"


def test_a_second_writer_is_told_the_first_ones_pid(daemon):
    with connect(daemon) as relay:
        with pytest.raises(Refused, match=str(os.getpid())) as refusal:
            connect(daemon)
        assert refusal.value.reason == "second_writer"
        push(relay, 1)


def test_the_runs_rules_outlive_a_connection(daemon):
    with connect(daemon) as first:
        assert first.durable_step is None
        push(first, 7)
    with connect(daemon) as relay:
        assert (relay.run, relay.durable_step) == (first.run, 7)
        with pytest.raises(Refused, match="step 7 is not above"):
            push(relay, 7)
        with pytest.raises(Refused, match="row width is 3"):
            relay.push_sparse(8, [Rows(0, KEYS, VALUES[:, :3])])
    run = max(steprelay.new_run(), first.run + 1)
    with connect(daemon, start_step=5, start_run=first.run, run=run) as relay:
        assert (relay.run, relay.durable_step) == (run, 5)
        with pytest.raises(Refused, match="start_step, 5"):
            push(relay, 5)
        relay.push_sparse(6, [Rows(0, KEYS, VALUES[:, :3])])


def test_a_late_refusal_lists_what_it_takes_along(daemon):
    with connect(daemon) as relay:
        daemon.stop()
        push(relay, 1)
        push(relay, 2, rows=20_000)
        relay.push_dense(2, [Tensor(0, VALUES)])
        push(relay, 3)
        daemon.config["limits"] = {"max_update_bytes": "256KiB"}
        daemon.start()
        with pytest.raises(Refused, match="sparse step 2, dense step 2, sparse step 3") as refusal:
            relay.flush()
        assert refusal.value.reason == "limit"
        assert refusal.value.dropped == [("sparse", 2), ("dense", 2), ("sparse", 3)]
        assert relay.durable_step == 1

        daemon.stop()
        with pytest.raises(Refused, match="step 1 is not above"):
            push(relay, 1)
        push(relay, 2)
        daemon.start()
        assert delivered(relay, daemon) == frames_for({1: 4, 2: 4})


def test_superseded_is_final(daemon):
    with connect(daemon) as old, connect(daemon, start_step=0) as new:
        assert new.run > old.run
        with pytest.raises(Superseded):
            old.flush("delivered")
        with pytest.raises(Superseded):
            push(old, 1)
        push(new, 2)
        assert delivered(new, daemon) == frames_for({2: 4})


def test_a_writer_that_returns_to_a_newer_run_loses_its_queue_loudly(daemon):
    old = connect(daemon)
    daemon.stop()
    for step in range(100):
        push(old, step)
    daemon.start()
    connect(daemon, start_step=0).close()
    with pytest.raises(Superseded, match="step 23 and 76 more, ending with sparse step 99") as late:
        old.close()
    assert late.value.dropped == [("sparse", step) for step in range(100)]

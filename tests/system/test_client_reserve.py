"""Gathering rows straight into the shared buffer."""

import gc

import numpy as np
import pytest

import steprelay
from steprelay import Room
from support.client import delivered, frames_for, frozen, push
from support.frames import sparse_frame, table_for
from support.training import connect, manifest


def reserve_and_fill(relay, step, rows=4):
    id_, keys, values = table_for(step, rows)
    (table,) = relay.reserve(step, [Room(id_, *values.shape)])
    table.keys[:] = keys
    table.values[:] = values
    return table


@pytest.mark.parametrize("inline", [False, True])
def test_it_gives_the_frame_that_a_push_gives(daemon, inline):
    source = np.arange(300, dtype=np.float32).reshape(100, 3)
    narrow, wide = np.array([9, 3, 70], np.int32), np.array([5], np.int64)
    with connect(daemon, inline=inline) as relay:
        rooms = [Room("4", 3, 3, "user", np.int32), Room(1, 0, 8), Room(2, np.int64(1), 3)]
        first, _, last = relay.reserve(1, rooms)
        for table, keys in ((first, narrow), (last, wide)):
            table.keys[:] = keys
            np.take(source, keys, axis=0, out=table.values, mode="clip")
        relay.commit()
        expected = sparse_frame(1, [(4, narrow, source[narrow]), (2, wide, source[wide])])
        assert delivered(relay, daemon) == {"sparse_update_1": expected}
    assert manifest(daemon.archive, "sparse_update_1")["entries"][0]["name"] == "user"


def test_it_mixes_with_pushes_flushes_and_a_growing_buffer(daemon):
    sizes = {step: 100_000 if step == 30 else 7000 + step for step in range(1, 60)}
    with connect(daemon) as relay:
        for step, rows in sizes.items():
            if step % 3 == 1:
                push(relay, step, rows)
                continue
            reserve_and_fill(relay, step, rows)
            if step % 4 == 0:
                relay.flush()
            relay.commit()
        assert delivered(relay, daemon) == frames_for(sizes)


def test_it_survives_a_restart_between_reserve_and_commit(daemon):
    with connect(daemon) as relay:
        with frozen(daemon):
            push(relay, 1)
            reserve_and_fill(relay, 2)
            daemon.kill()
        daemon.start()
        relay.commit()
        assert delivered(relay, daemon) == frames_for({1: 4, 2: 4})


def test_a_cancelled_reservation_binds_nothing(daemon):
    with connect(daemon) as relay:
        relay.reserve(9, [Room(0, 2, 99)])
        with pytest.raises(steprelay.Refused, match="step 9 is still reserved"):
            push(relay, 10)
        relay.cancel()
        with pytest.raises(steprelay.Refused, match="nothing is reserved"):
            relay.commit()
        push(relay, 1)
        assert delivered(relay, daemon) == frames_for({1: 4})


@pytest.mark.parametrize(
    ("step", "room", "words"),
    [
        (1, Room(0, 1, 4), "not above"),
        (2, Room(0, 1, 5), "fixed it at 4"),
        (2, Room(0, -1, 4), "table 0: rows is -1"),
        (2, Room(0, 1, 4.0), "width is 4.0"),
        (2, Room(0, 1, 4, key_type="float32"), "key_type is 'float32'"),
        (2, Room(0, 1 << 40, 4), "int32|limit"),
        (2, (0, 1, 4), "list of Room"),
    ],
)
def test_bad_input_is_refused_at_reserve(daemon, step, room, words):
    with connect(daemon) as relay:
        push(relay, 1)
        with pytest.raises(steprelay.Refused, match=words):
            relay.reserve(step, [room])
        push(relay, 2)
        assert delivered(relay, daemon) == frames_for({1: 4, 2: 4})


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        ("values", np.ones((4, 4), np.float32), "write in place"),
        ("key_offset", 1000, "cannot carry"),
        ("id", 5, "cannot carry"),
        ("deleted", [1], "cannot carry"),
    ],
)
def test_a_change_that_would_be_ignored_is_caught(daemon, field, value, words):
    with connect(daemon) as relay:
        setattr(reserve_and_fill(relay, 1), field, value)
        with pytest.raises(steprelay.Refused, match=words):
            relay.commit()
        relay.cancel()
        assert delivered(relay, daemon) == {}


def test_arrays_that_are_kept_are_read_only_and_stay_mapped(daemon):
    with connect(daemon) as relay:
        table = reserve_and_fill(relay, 1)
        relay.commit()
        with pytest.raises(ValueError, match="read-only"):
            table.values[0] = 0
    del relay
    gc.collect()
    assert np.array_equal(table.values, table_for(1)[2])


def test_deleted_keys_are_refused_unless_there_are_none(daemon):
    with connect(daemon) as relay:
        with pytest.raises(steprelay.Refused, match="no deletes"):
            relay.push_sparse(1, [steprelay.Rows(*table_for(1), deleted=[7])])
        relay.push_sparse(1, [steprelay.Rows(*table_for(1), deleted=[])])
        assert delivered(relay, daemon) == frames_for({1: 4})

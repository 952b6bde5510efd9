"""What goes in comes out, byte for byte."""

import array
import ctypes

import numpy as np
import pytest

from steprelay import Rows, Tensor
from support.cases import push_from_c, push_from_python
from support.client import delivered, frames_for, push
from support.frames import CASES, dense_frame, flagged_frames, sparse_frame, table_for
from support.training import connect

both_modes = pytest.mark.parametrize("inline", [False, True], ids=["shared", "inline"])


@both_modes
@pytest.mark.parametrize("push_case", [push_from_python, push_from_c])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_frames_equal_easyrecs_own(daemon, case, push_case, inline):
    push_case(daemon.socket, "ctr", case, inline)
    assert flagged_frames(daemon.archive) == flagged_frames(case)


def unaligned(values):
    return np.frombuffer(b"\0" + values.tobytes(), values.dtype, offset=1).reshape(values.shape)


def test_tensors_in_any_stride_order_come_out_in_c_order(daemon):
    cube = np.arange(5 * 6 * 7, dtype=np.float32).reshape(5, 6, 7)
    views = [
        np.asfortranarray(cube),
        cube.transpose(1, 2, 0),
        cube[::-1, ::-2, ::-3],
        cube[:, 2:4],
        cube[1:2, :, 3:4],
        cube[:, :0],
        np.broadcast_to(cube[0, 0], (3, 2, 7)),
        np.broadcast_to(cube[0, :, 1:2], (6, 5)),
        unaligned(cube),
        np.arange(256, dtype=np.float32).reshape([2] * 8).T,
    ]
    with connect(daemon) as relay:
        relay.push_dense(1, [Tensor(i, view) for i, view in enumerate(views)])
        assert delivered(relay, daemon) == {"dense_update_1": dense_frame(1, [*enumerate(views)])}


@pytest.mark.parametrize("key_type", [np.int32, np.int64])
def test_strided_keys_get_their_offset_in_the_copy_alone(daemon, key_type):
    keys = np.arange(14, dtype=key_type)[::-2]
    values = np.arange(21, dtype=np.float32).reshape(3, 7).T
    offsets = [0, 100, np.int64(-3)]
    with connect(daemon) as relay:
        relay.push_sparse(1, [Rows(0, keys, values, key_offset=offset) for offset in offsets])
        expected = sparse_frame(1, [(0, keys + key_type(offset), values) for offset in offsets])
        assert delivered(relay, daemon) == {"sparse_update_1": expected}
    assert keys.tolist() == [13, 11, 9, 7, 5, 3, 1]


class OnlyDLPack:
    def __init__(self, values):
        self.values = values

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.values.__dlpack_device__()


def test_every_kind_of_array_gives_the_same_frame(daemon):
    _, keys, values = table_for(1)
    tables = [
        Rows("7", keys, values, name="größe"),
        Rows(np.int32(7), memoryview(keys), memoryview(values)),
        Rows("0000000000000000000007", keys.tolist(), values.tolist()),
        Rows(7, keys.astype(">i8"), values.astype(">f4")),
        Rows(7, OnlyDLPack(keys), OnlyDLPack(np.asfortranarray(values))),
        Rows(7, array.array("q", keys), (ctypes.c_float * 4 * 4).from_buffer(values)),
        Rows(7, tuple(keys), list(values)),
    ]
    empty = [Rows(8, [], []), Rows(9, np.array([]), np.empty((0, 3)))]
    scalars = [np.float32(1.5), 1.5, np.array(1.5, ">f4")]
    with connect(daemon) as relay:
        relay.push_sparse(np.int64(1), iter(tables + empty))
        relay.push_dense(np.array(1), [Tensor(0, scalar) for scalar in scalars])
        assert delivered(relay, daemon) == {
            "sparse_update_1": sparse_frame(1, [(7, keys, values)] * len(tables)),
            "dense_update_1": dense_frame(1, [(0, np.float32(1.5))] * len(scalars)),
        }


@both_modes
def test_updates_larger_than_the_buffer(daemon, inline):
    rows = {1: 4, 2: 50_000, 3: 4, 4: 200_000, 5: 4}
    with connect(daemon, buffer_bytes=4096, inline=inline) as relay:
        for step, count in rows.items():
            push(relay, step, count)
        assert delivered(relay, daemon) == frames_for(rows)


@both_modes
def test_a_small_ring_goes_round(daemon, inline):
    rows = {step: 1 + step * 37 % 200 for step in range(150)}
    with connect(daemon, buffer_bytes=32768, inline=inline) as relay:
        for step, count in rows.items():
            push(relay, step, count)
        assert delivered(relay, daemon) == frames_for(rows)


@both_modes
def test_a_long_burst_does_not_deadlock_on_replies(daemon, inline):
    with connect(daemon, inline=inline) as relay:
        for step in range(5000):
            relay.push_sparse(step, [])
        push(relay, 5000)
        assert delivered(relay, daemon) == frames_for({5000: 4})
        assert relay.durable_step == 5000


def test_large_updates_are_copied_whole_at_every_alignment(daemon):
    """Such a copy goes line by line past the cache, with a ragged start and end."""
    tables = [table_for(1, rows=2001 + id_, width=3, id_=id_) for id_ in range(40)]
    with connect(daemon) as relay:
        relay.push_sparse(1, [Rows(*table) for table in tables])
        assert delivered(relay, daemon) == {"sparse_update_1": sparse_frame(1, tables)}

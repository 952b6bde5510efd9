"""Deletes, columns and value types, from a push to the frame."""

import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from steprelay import Refused, Room, Rows, Tensor
from support.client import delivered
from support.daemon import PATIENCE
from support.frames import sparse_frame
from support.native_sink import read_frame, start_native, stored
from support.training import connect, directory_sink

TYPES = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "BOOL": np.bool_,
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
ROWS = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def native(make_daemon):
    return start_native(make_daemon)


def tensors_of(relay, daemon, step, kind="sparse"):
    relay.flush("delivered")
    return read_frame(daemon, kind, step)[1]


def unaligned(array):
    return np.frombuffer(b"x" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def test_every_type_in_every_stride_order(native):
    with connect(native) as relay:
        for step, (word, dtype) in enumerate(TYPES.items()):
            cube = (np.arange(60) % 7).astype(dtype).reshape(3, 4, 5)
            views = [cube, cube.T, cube[::-1, 1::2], cube[1, 1, 1], cube[:0], unaligned(cube)]
            relay.push_dense(step, [Tensor(i, view) for i, view in enumerate(views)])
            relay.push_sparse(step, [Rows(step, [5, 6, 7], cube[:, ::-1, 2], "t")])
            assert tensors_of(relay, native, step, "dense") == {
                str(i): stored(word, view) for i, view in enumerate(views)
            }
            assert tensors_of(relay, native, step)["t.values"] == stored(word, cube[:, ::-1, 2])


@pytest.mark.parametrize("dtype", ["float8_e4m3fnuz", "float8_e4m3", "float8_e5m2fnuz", "int4"])
def test_a_type_that_no_format_has_is_not_taken_for_another(native, dtype):
    with connect(native) as relay, pytest.raises(Refused, match=f"values are {dtype};"):
        relay.push_dense(1, [Tensor(0, np.zeros(4, getattr(ml_dtypes, dtype)))])


class Producer:
    """DLPack alone, from memory that claims to be on the given device."""

    def __init__(self, values, device=1):
        self.values, self.device = values, device

    def __dlpack_device__(self):
        return self.device, 0

    def __dlpack__(self, **options):
        if self.device != 1 and options.get("dl_device") != (1, 0):
            raise BufferError("it was not asked for on the host")
        return self.values.__dlpack__(**options)


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.values.__dlpack__()


class OldDeviceProducer(OldProducer):
    def __array__(self, dtype=None, copy=None):
        return self.values


def test_dlpack_producers_old_and_new(native):
    values = ROWS.astype(np.float16)[::-1, ::2]
    read_only = np.broadcast_to(values[0], (3, 2))
    producers = [
        Producer(values),
        Producer(read_only),
        Producer(values[:0]),
        Producer(values, device=2),
        OldProducer(values),
        OldDeviceProducer(values, device=2),
    ]
    references = sys.getrefcount(values)
    with connect(native) as relay:
        relay.push_dense(1, [Tensor(i, producer) for i, producer in enumerate(producers)])
        assert sys.getrefcount(values) == references
        assert tensors_of(relay, native, 1, "dense") == {
            str(i): stored("F16", producer.values) for i, producer in enumerate(producers)
        }
        with pytest.raises(Refused, match="code 5 with 64 bits"):
            relay.push_dense(2, [Tensor(0, Producer(np.zeros(2, "c8")))])


def test_a_strided_bfloat16_or_dlpack_array_is_copied_only_into_the_buffer(native):
    halves = np.ones((500, 400), ml_dtypes.bfloat16).T
    with connect(native) as relay:
        tracemalloc.start()
        try:
            relay.push_dense(1, [Tensor(0, halves), Tensor(1, Producer(halves.view("u2")))])
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < halves.nbytes / 10


def test_bfloat16_needs_no_ml_dtypes(native):
    script = """if True:
        import sys, steprelay
        sys.modules["ml_dtypes"] = None
        with steprelay.connect("ctr", sys.argv[1], buffer_bytes=1) as relay:
            (rows,) = relay.reserve(1, [steprelay.Room(0, 1, 2, value_type="bfloat16")])
            rows.keys[:], rows.values["bfloat16"] = 9, [0x3F80, 0x4000]
            again = steprelay.Rows(0, [9], rows.values.copy())
            relay.commit()
            relay.push_sparse(2, [again])
            relay.flush("delivered")
    """
    subprocess.run([sys.executable, "-c", script, native.socket], check=True, timeout=PATIENCE)
    expected = stored("BF16", np.array([[1, 2]], ml_dtypes.bfloat16))
    assert [read_frame(native, "sparse", step)[1]["0.values"] for step in (1, 2)] == [expected] * 2


@pytest.mark.parametrize("inline", [False, True])
def test_deleted_keys_get_the_offset_and_the_type_of_the_keys(native, inline):
    keys, given = np.int32([1, 2, 3]), np.int64([9, 0, 8, 0, 7])
    with connect(native, inline=inline) as relay:
        for step, deleted in enumerate((given[::2], given[::2].astype("i4"), [9, 8, 7])):
            tables = [Rows(0, keys, ROWS, "t", 100, deleted), Rows(1, [4], [[1.0]], deleted={6})]
            relay.push_sparse(step, tables)
            frame = tensors_of(relay, native, step)
            assert frame["t.keys"] == stored("I32", keys + 100)
            assert frame["t.deleted"] == stored("I32", np.int32([109, 108, 107]))
            assert frame["1.deleted"] == stored("I64", np.int64([6]))
    assert given.tolist() == [9, 0, 8, 0, 7]


def test_deletes_alone_take_the_shape_that_the_run_knows(native):
    expected = {
        "0.keys": ("I32", (0,), b""),
        "0.values": ("F16", (0, 4), b""),
        "0.deleted": stored("I32", np.int32([5])),
    }
    forms = [(), ([], []), ([], None), (np.empty(0, "i8"), np.empty((0, 4)))]
    with connect(native) as relay:
        relay.push_sparse(0, [Rows(0, np.int32([1, 2, 3]), ROWS.astype("f2"))])
    with connect(native) as relay:
        for step, arrays in enumerate(forms, 1):
            relay.push_sparse(step, [Rows(0, *arrays, deleted=[5])])
            assert tensors_of(relay, native, step) == expected


def test_deletes_of_a_table_that_has_had_no_rows_fix_nothing(native):
    with connect(native) as relay:
        relay.push_sparse(1, [Rows(0, deleted=[5])])
        assert tensors_of(relay, native, 1)["0.deleted"] == stored("I64", np.int64([5]))
        relay.push_sparse(
            2, [Rows(0, deleted=[6]), Rows(0, np.int32([1, 2, 3]), ROWS.astype("f2"))]
        )
        assert tensors_of(relay, native, 2)["0.deleted"] == stored("I32", np.int32([6]))


def test_rows_of_zeros_get_their_width_from_the_run(make_daemon):
    daemon = make_daemon()
    daemon.config["streams"]["ctr"]["sinks"]["archive"] = directory_sink(
        daemon.archive, deletes="zero_rows"
    )
    with connect(daemon.start()) as relay:
        with pytest.raises(Refused, match="width"):
            relay.push_sparse(1, [Rows(0, deleted=[5])])
        relay.push_sparse(1, [Rows(0, [1, 2, 3], ROWS)])
        relay.push_sparse(2, [Rows(0, deleted=[5])])
        zeros = (0, np.int64([5]), np.zeros((1, 4), np.float32))
        assert delivered(relay, daemon)["sparse_update_2"] == sparse_frame(2, [zeros])


def test_bad_deletes_and_columns_are_refused(native):
    keys = np.int32([1, 2, 3])
    with connect(native) as relay:
        for options, message in [
            ({"deleted": [1.5]}, "deleted keys are float64.*int32 or int64"),
            ({"deleted": ["a"]}, "deleted keys are <U1.*int32 or int64"),
            ({"deleted": [[1]]}, r"deleted keys have the shape \(1, 1\)"),
            ({"deleted": 7}, r"deleted keys have the shape \(\)"),
            ({"deleted": [2**31]}, "deleted key 2147483648 overflows int32"),
            ({"deleted": [2**31 - 5], "key_offset": 5}, "plus key_offset 5 overflows int32"),
            ({"columns": 3}, r"columns is 3.*\(first_column, full_width\)"),
            ({"columns": (1, 2, 3)}, r"columns is \(1, 2, 3\)"),
            ({"columns": (-1, 8)}, "first column is -1"),
            ({"columns": (True, 8)}, "first column is True"),
            ({"columns": (0, 0)}, "full width is 0"),
            ({"columns": (5, 8)}, "4 columns from column 5 pass the full width of 8"),
            ({"columns": (2**32, 2**32 + 4)}, "full width of at most 2147483647"),
        ]:
            with pytest.raises(Refused, match=f"step 1, table 0: .*{message}"):
                relay.push_sparse(1, [Rows(0, keys, ROWS, **options)])
        with pytest.raises(Refused, match="keys are None"):
            relay.push_sparse(1, [Rows(0)])
        with pytest.raises(Refused, match="3 keys, but 0 rows"):
            relay.push_sparse(1, [Rows(0, keys, deleted=[1])])


def test_slices_that_are_pushed_and_reserved_make_whole_rows(native):
    keys, halves = np.int32([1, 2, 3]), ROWS.astype(ml_dtypes.bfloat16)
    expected = {
        "t.keys": stored("I32", keys),
        "t.values": stored("BF16", halves),
        "t.deleted": stored("I32", np.int32([9])),
    }
    slices = [(0, halves[:, :1]), (1, halves[:, 1:])]
    with connect(native) as relay:
        tables = [Rows(0, keys, it, "t", 0, [9], [np.int8(first), 4]) for first, it in slices]
        relay.push_sparse(1, tables)
        rooms = [Room(0, *it.shape, "t", "i4", it.dtype, 1, (first, 4)) for first, it in slices]
        reserved = relay.reserve(2, rooms)
        for table, (_, values) in zip(reserved, slices):
            table.keys[:], table.values[:], table.deleted[:] = keys, values, 9
        relay.commit()
        assert tensors_of(relay, native, 1) == tensors_of(relay, native, 2) == expected
        with pytest.raises(ValueError, match="read-only"):
            reserved[0].deleted[0] = 0


def test_a_room_for_deletes_alone(native):
    with connect(native) as relay:
        relay.push_sparse(1, [Rows(0, [1, 2, 3], ROWS.astype("f2"))])
        with pytest.raises(Refused, match=r"value_type is 'complex64'.*bfloat16"):
            relay.reserve(2, [Room(0, 1, 4, value_type="complex64")])
        (table,) = relay.reserve(2, [Room(0, 0, 0, deleted=3)])
        room, table.deleted = table.deleted, np.int64([4, 5, 6])
        with pytest.raises(Refused, match="write in place"):
            relay.commit()
        room[:], table.deleted = table.deleted, room
        relay.commit()
        frame = tensors_of(relay, native, 2)
    assert frame["0.deleted"] == stored("I64", np.int64([4, 5, 6]))
    assert frame["0.values"] == ("F16", (0, 4), b"")

"""The updates that are measured, and the checks that they arrived."""

import struct

import numpy as np

import steprelay
from support.frames import parse_frame, table_for

SHAPES = {"small": (4, 228, 16), "easyrec": (17, 3427, 16), "dlrm": (26, 4964, 128)}


class Workload:
    def __init__(self, name, shape=None):
        self.name = name
        self.table_count, self.row_count, self.width = shape or SHAPES[name]
        self.tables = [
            table_for(0, self.row_count, self.width, id_) for id_ in range(self.table_count)
        ]
        self.arrays = [array for _, *arrays in self.tables for array in arrays]
        self.bytes = sum(array.nbytes for array in self.arrays)
        self._stamped = None
        self.stamp(0)

    def count_for(self, total_bytes):
        return max(1, round(total_bytes / self.bytes))

    def header(self, step):
        counts = [n for id_, keys, _ in self.tables for n in (id_, len(keys))]
        return struct.pack(f"<{3 + len(counts)}i", 1, len(self.tables), step, *counts)

    def stamp(self, step):
        """Makes every table differ from step to step, so that stale bytes cannot pass a check."""
        if step != self._stamped:
            for _, keys, values in self.tables:
                keys[0] = values[-1, -1] = step
        self._stamped = step

    def expected_frame(self, step):
        self.stamp(step)
        return b"".join([self.header(step), *self.arrays])

    def touch(self):
        """Leaves the caches as a trainer does that has just gathered these rows."""
        for array in self.arrays:
            np.multiply(array, 1, out=array)

    def push(self, relay, step):
        self.stamp(step)
        relay.push_sparse(step, [steprelay.Rows(*table) for table in self.tables])

    def check_and_remove(self, directory, steps):
        for step in steps:
            name = f"sparse_update_{step}"
            assert (directory / name).read_bytes() == self.expected_frame(step), name
            for path in (f"{name}.done", name, f".steprelay/manifests/{name}.json"):
                (directory / path).unlink()

    def check_parts(self, step, frames):
        self.stamp(step)
        parsed = [
            parse_frame(f, dict.fromkeys(range(self.table_count), self.width)) for f in frames
        ]
        assert {(kind, found) for kind, found, _ in parsed} == {("sparse", step)}
        done = dict.fromkeys(range(self.table_count), 0)
        for id_, keys, values in (entry for _, _, entries in parsed for entry in entries):
            rows = slice(done[id_], done[id_] + len(keys))
            assert np.array_equal(keys, self.tables[id_][1][rows])
            assert np.array_equal(values, self.tables[id_][2][rows])
            done[id_] = rows.stop
        assert set(done.values()) == {self.row_count}

"""EasyRec frames, built and parsed without any of the product's code."""

import json
import re
import struct
from pathlib import Path

import numpy as np

CASES = sorted(
    path.parent for path in (Path(__file__).parents[1] / "data").glob("easyrec-frames/*/input.json")
)
FRAME_NAME = re.compile(r"(sparse|dense)_update_(\d+)")


def load_case(folder):
    """One of CASES as (kind, step, entries), with arrays in place of the file names."""
    case = json.loads((folder / "input.json").read_text())
    for entry in case["entries"]:
        shape = entry["shape"] if "shape" in entry else (entry["rows"], entry["width"])
        entry["values"] = np.fromfile(folder / entry["values"], "<f4").reshape(shape)
        if "keys" in entry:
            entry["keys"] = np.fromfile(folder / entry["keys"], entry["key_type"])
    return case["kind"], case["step"], case["entries"]


def sparse_frame(step, tables):
    """`tables` lists (id, keys, values)."""
    tables = [table for table in tables if len(table[1])]
    header = [1, len(tables), step, *(n for id_, keys, _ in tables for n in (id_, len(keys)))]
    arrays = [array.tobytes() for _, keys, values in tables for array in (keys, values)]
    return struct.pack(f"<{len(header)}i", *header) + b"".join(arrays)


def dense_frame(step, tensors):
    """`tensors` lists (id, values)."""
    header = [0, len(tensors), step, *(n for id_, values in tensors for n in (id_, values.size))]
    return struct.pack(f"<{len(header)}i", *header) + b"".join(v.tobytes() for _, v in tensors)


def parse_frame(frame, widths=None, key_type=np.int64):
    """Gives (kind, step, entries), in the form that the two builders take."""
    sparse, count, step = struct.unpack_from("<3i", frame)
    at = 12 + 8 * count
    entries = []

    def take(dtype, length):
        nonlocal at
        array = np.frombuffer(frame, dtype, length, at)
        at += array.nbytes
        return array

    for id_, length in struct.iter_unpack("<2i", frame[12:at]):
        if sparse:
            keys = take(key_type, length)
            entries.append((id_, keys, take("<f4", length * widths[id_]).reshape(length, -1)))
        else:
            entries.append((id_, take("<f4", length)))
    assert at == len(frame)
    return "sparse" if sparse else "dense", step, entries


def flagged_frames(directory):
    """{name: bytes} of the frames that a consumer written for EasyRec would take."""
    frames = {}
    for flag in Path(directory).glob("*.done"):
        assert flag.read_text() == flag.stem
        frames[flag.stem] = flag.with_suffix("").read_bytes()
    return frames


def table_for(step, rows=4, width=4, id_=0, seed=0):
    """(id, keys, values) that differ from those of every other step and seed."""
    random = np.random.default_rng([seed, step, id_])
    keys = random.integers(0, 1 << 40, rows, dtype=np.int64)
    return id_, keys, random.random((rows, width), dtype=np.float32)

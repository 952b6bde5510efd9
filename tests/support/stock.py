"""Safetensors frames as the stock library reads them, without any of the product's code."""

import json
import struct

import ml_dtypes
import numpy as np
import safetensors

DTYPES = {
    "BOOL": np.bool_,
    "I8": np.int8,
    "I16": np.int16,
    "I32": np.int32,
    "I64": np.int64,
    "U8": np.uint8,
    "U16": np.uint16,
    "U32": np.uint32,
    "U64": np.uint64,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F32": np.float32,
    "F64": np.float64,
}


def open_frame(frame):
    """Gives ({name: array}, metadata), and checks that each tensor is aligned."""
    tensors = {
        name: np.frombuffer(tensor["data"], DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
        for name, tensor in safetensors.deserialize(frame)
    }
    (length,) = struct.unpack_from("<Q", frame)
    header = json.loads(frame[8 : 8 + length])
    for name, array in tensors.items():
        assert (8 + length + header[name]["data_offsets"][0]) % array.itemsize == 0
    return tensors, header["__metadata__"]


def join_parts(frames):
    """The tensors of an update from its parts, as docs/formats.md tells a consumer to."""
    pieces, shapes = {}, {}
    for frame in frames:
        tensors, metadata = open_frame(frame)
        for name, array in tensors.items():
            pieces.setdefault(name, []).append(array)
        for entry in json.loads(metadata["entries"]):
            if "cut" in entry and "keys" not in entry:
                shapes[entry.get("name", str(entry["id"]))] = entry["shape"]
    whole = {name: np.concatenate(p) if len(p) > 1 else p[0] for name, p in pieces.items()}
    return {name: array.reshape(shapes.get(name, array.shape)) for name, array in whole.items()}


def assert_same_tensors(actual, expected):
    def bits(tensors):
        return {name: (a.dtype, a.shape, a.tobytes()) for name, a in tensors.items()}

    assert sorted(actual) == sorted(expected)
    assert bits(actual) == bits(expected)


def any_bits(dtype, *shape, seed=0):
    """Random bit patterns, and so also subnormals and NaNs."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    top = 2 if dtype is np.bool_ else 256
    return np.random.default_rng(seed).integers(0, top, size, np.uint8).view(dtype).reshape(shape)

"""A daemon whose sink writes safetensors, and a reader of its frames that shares no code."""

import json

import numpy as np

from support.training import directory_sink


def start_native(make_daemon, **more_sinks):
    daemon = make_daemon()
    native = directory_sink(daemon.archive, format="safetensors")
    daemon.config["streams"]["ctr"]["sinks"] = {"archive": native, **more_sinks}
    return daemon.start()


def frame_path(daemon, kind, step):
    return daemon.archive / f"{kind}_update_{step}.safetensors"


def read_frame(daemon, kind, step):
    """The metadata, and {name: (type, shape, bytes)}."""
    data = frame_path(daemon, kind, step).read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    metadata = header.pop("__metadata__")
    return metadata, {
        name: (it["dtype"], tuple(it["shape"]), data[start:][slice(*it["data_offsets"])])
        for name, it in header.items()
    }


def stored(word, array):
    """What `read_frame` should give for an array."""
    return word, np.shape(array), np.asarray(array).tobytes()

"""Short forms of what most daemon tests do as a trainer."""

import json
from pathlib import Path

import steprelay
from support.daemon import PATIENCE
from support.frames import dense_frame, sparse_frame, table_for


def connect(daemon, stream="ctr", **options):
    defaults = {"socket": daemon.socket, "timeout": PATIENCE, "buffer_bytes": 1 << 20}
    return steprelay.connect(stream, **{**defaults, **options})


def push_sparse(relay, steps, **table):
    """Pushes a table for each step, and returns the frames that must come out, by name."""
    frames = {}
    for step in steps:
        id_, keys, values = table_for(step, **table)
        relay.push_sparse(step, [steprelay.Rows(id_, keys, values)])
        frames[f"sparse_update_{step}"] = sparse_frame(step, [(id_, keys, values)])
    return frames


def push_dense(relay, steps, **table):
    frames = {}
    for step in steps:
        id_, _, values = table_for(step, **table)
        relay.push_dense(step, [steprelay.Tensor(id_, values)])
        frames[f"dense_update_{step}"] = dense_frame(step, [(id_, values)])
    return frames


def manifest(directory, name):
    return json.loads((Path(directory) / ".steprelay/manifests" / f"{name}.json").read_text())


def position(manifest):
    return {"run": manifest["run"], "sequence": manifest["sequence"]}


def directory_sink(path, **settings):
    return {"type": "directory", "path": str(path), **settings}

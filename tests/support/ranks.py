"""A model whose updates follow from the step, each rank's share of it, and reading it back."""

import contextlib
import json

import numpy as np
from safetensors import safe_open

import steprelay
from steprelay import Rows, Tensor
from support.daemon import eventually
from support.frames import flagged_frames, parse_frame, table_for
from support.training import connect, manifest

WORLD = 8
WIDTH = 20
TABLE_ROWS = 4000
# Uneven, and ranks 2, 4, 6 and 7 own none.
OWNERS = [0, 0, 0, 1, 3, 5]
COLUMN_EDGES = [0, 1, 4, 6, 7, 12, 14, 17, WIDTH]
LAYOUTS = {
    "tables": ["table"] * 6,
    "ranges": ["range"] * 2,
    "hashed": ["hashed"] * 2,
    "columns": ["columns", "shuffled columns"],
    "mixed": ["table", "range", "hashed", "columns", "shuffled columns", "table"],
}


def whole_tables(layout, step):
    """(id, keys, values). The values are any bits, NaNs too. Every fifth step is empty."""
    for id_ in range(len(LAYOUTS[layout])):
        random = np.random.default_rng([step, id_])
        count = 0 if step % 5 == 0 else random.integers(1, 60)
        keys = random.choice(TABLE_ROWS, count, replace=False).astype(np.int64)
        yield id_, keys, random.integers(0, 1 << 32, (count, WIDTH), np.uint32).view(np.float32)


def share(layout, step, rank):
    rows = []
    for id_, keys, values in whole_tables(layout, step):
        how = LAYOUTS[layout][id_]
        if how == "table" and OWNERS[id_] == rank:
            rows.append(Rows(id_, keys, values))
        elif how == "range":
            offset = rank * TABLE_ROWS // WORLD
            own = keys * WORLD // TABLE_ROWS == rank
            rows.append(Rows(id_, keys[own] - offset, values[own], key_offset=offset))
        elif how == "hashed":
            own = keys * 2654435761 % 1009 % WORLD == rank
            rows.append(Rows(id_, keys[own], values[own]))
        elif how.endswith("columns"):
            order = np.arange(len(keys))
            if how == "shuffled columns":
                np.random.default_rng([step, rank]).shuffle(order)
            first, end = COLUMN_EDGES[rank : rank + 2]
            rows.append(Rows(id_, keys[order], values[order, first:end], columns=(first, WIDTH)))
    return rows


def dense_for(step):
    return [Tensor(0, np.full(3, step, np.float32), name="bias")]


def _by_key(tables):
    rows = {
        (id_, int(k)): v.tobytes() for id_, keys, values in tables for k, v in zip(keys, values)
    }
    assert len(rows) == sum(len(keys) for _, keys, _ in tables)
    return rows


def easyrec_content(directory, width=WIDTH):
    """{frame's name: its rows by table and key, or its tensors' bytes}"""
    content = {}
    for name, frame in flagged_frames(directory).items():
        kind, _, entries = parse_frame(frame, dict.fromkeys(range(WORLD), width))
        content[name] = _by_key(entries) if kind == "sparse" else [v.tobytes() for _, v in entries]
    return content


def safetensors_content(directory):
    """The same, by the stock library."""
    content = {}
    for flag in directory.glob("*.done"):
        with safe_open(flag.with_suffix(""), "np") as file:
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        ids = [name[: -len(".keys")] for name in arrays if name.endswith(".keys")]
        tables = [(int(id_), arrays[f"{id_}.keys"], arrays[f"{id_}.values"]) for id_ in ids]
        name = flag.name.split(".")[0]
        content[name] = _by_key(tables) if tables else [v.tobytes() for v in arrays.values()]
    return content


def published(directory):
    """The frames' names in the order of their positions."""

    def position(name):
        found = manifest(directory, name)
        return found["run"], found["sequence"]

    return sorted((flag.stem for flag in directory.glob("*.done")), key=position)


def announcements(directory):
    return [json.loads(f.read_text()) for f in sorted(directory.glob(".steprelay/runs/*.json"))]


def stream_status(daemon):
    return daemon.status()["streams"]["ctr"]


def await_status(daemon, **wanted):
    def reached():
        status = stream_status(daemon)
        return status if wanted.items() <= status.items() else None

    return eventually(reached, f"a status with {wanted}")


def piece(step, rank, rows=4):
    """Rank r owns table r."""
    return [Rows(*table_for(step, rows, id_=rank))]


def joined(step, world_size, rows=4):
    """What easyrec_content must give for every rank's piece."""
    return _by_key([table_for(step, rows, id_=rank) for rank in range(world_size)])


def push(relay, steps, rows=4):
    for step in steps:
        relay.push_sparse(step, piece(step, relay.rank, rows))
    relay.flush("durable")


@contextlib.contextmanager
def job(daemon, world_size, ranks=None, **options):
    """Connects the ranks of one run, a new one unless `run` is given."""
    options = {"run": steprelay.new_run(), "start_step": 0, **options}
    with contextlib.ExitStack() as stack:
        relays = []
        for rank in range(world_size) if ranks is None else ranks:
            relays.append(connect(daemon, rank=rank, world_size=world_size, **options))
            stack.callback(_close, relays[-1])
        yield relays


def _close(relay):
    with contextlib.suppress(steprelay.Error):
        relay.close()

"""A trainer and replicas that are plain dictionaries, for tests of a sink's directory."""

import copy
import os
import random

import numpy as np
import safetensors.numpy

import steprelay
from support.daemon import PATIENCE, cli
from support.frames import FRAME_NAME, parse_frame
from support.training import connect

WIDTHS = {0: 2, 1: 3}
KEYS = 24


def names(directory):
    """The flagged frames. Nothing else may lie at the top."""
    files = set(os.listdir(directory)) - {".steprelay"}
    flagged = {file[: -len(".done")] for file in files if file.endswith(".done")}
    assert files == flagged | {f"{name}.done" for name in flagged}
    return {name.replace("_update", "").replace(".safetensors", "") for name in flagged}


def compact(directory, through, *options, **keywords):
    return cli("compact", directory, "--through", through, *options, **keywords)


def follow(directory, **options):
    return steprelay.follow(directory, **{"wait": False, "timeout": PATIENCE, **options})


def steps(directory, **options):
    with follow(directory, **options) as reader:
        return [f"{update.kind}_{update.step}" for update in reader]


class Replica:
    """`state` maps (table, key) to a row's bytes, and a tensor's id to its bytes."""

    def __init__(self, state=None, **start):
        self.state = dict(state or {})
        self.start = start

    def apply(self, update):
        for rows in update.rows:
            for key in [] if rows.deleted is None else rows.deleted.tolist():
                self.state.pop((rows.id, key), None)
        for rows in update.rows:
            for key, row in zip(rows.keys.tolist(), rows.values):
                self.state[rows.id, key] = row.tobytes()
        if update.kind == "dense":
            self.state.update({tensor.id: tensor.values.tobytes() for tensor in update.tensors})
        self.start = {"position": update.position}

    def catch_up(self, directory, at_most=None, **options):
        with follow(directory, **self.start, **options) as reader:
            for _, update in zip(range(at_most) if at_most else iter(int, 1), reader):
                self.apply(update)
        return self.state


def _replay_easyrec(path, state):
    kind, step, entries = parse_frame(path.read_bytes(), WIDTHS)
    assert path.name == f"{kind}_update_{step}"
    for id_, *arrays in entries:
        if kind == "dense":
            state[id_] = arrays[0].tobytes()
        else:
            state.update({(id_, int(key)): row.tobytes() for key, row in zip(*arrays)})


def _replay_safetensors(path, state):
    tensors = safetensors.numpy.load_file(path)
    if path.name.startswith("dense"):
        state.update({int(name): values.tobytes() for name, values in tensors.items()})
    for id_ in WIDTHS if path.name.startswith("sparse") else []:
        for key in tensors.get(f"{id_}.deleted", []):
            state.pop((id_, int(key)), None)
        rows = zip(tensors.get(f"{id_}.keys", []), tensors.get(f"{id_}.values", []))
        state.update({(id_, int(key)): row.tobytes() for key, row in rows})


def replay_plainly(directory, state=None, after_step=-1):
    """As a consumer that knows nothing of steprelay: flagged files, by step."""
    state = dict(state or {})
    frames = [flag.with_suffix("") for flag in directory.glob("[sd][pe]*.done")]
    for step, path in sorted((int(FRAME_NAME.match(path.name)[2]), path) for path in frames):
        if step > after_step:
            (_replay_safetensors if path.suffix else _replay_easyrec)(path, state)
    return state


class Trainer:
    """After a restore it sends again whatever any run ever touched since the checkpoint, or with
    `asks` what stale_keys names."""

    def __init__(self, daemon, seed=0, deletes=False, start_step=0, state=None):
        self.daemon = daemon
        self.dice = random.Random(seed)
        self.deletes = deletes
        self.state = dict(state or {})
        self.step = start_step
        self.owed = set()
        self.relay = connect(daemon, start_step=start_step)
        self.checkpoints = {(self.relay.run, start_step): dict(self.state)}

    def _values(self, count):
        return np.float32([self.dice.random() for _ in range(count)]).tobytes()

    def _push_sparse(self):
        touched = {(self.dice.choice([*WIDTHS]), self.dice.randrange(KEYS)) for _ in range(3)}
        for id_, key in sorted(touched):
            self.state[id_, key] = self._values(WIDTHS[id_])
            if self.deletes and self.dice.random() < 0.25:
                del self.state[id_, key]
        tables = []
        for id_, width in WIDTHS.items():
            keys = sorted(key for table, key in touched | self.owed if table == id_)
            kept = [key for key in keys if (id_, key) in self.state]
            values = np.frombuffer(b"".join(self.state[id_, key] for key in kept), np.float32)
            gone = np.int64([key for key in keys if key not in kept]) if self.deletes else None
            rows = steprelay.Rows(id_, np.int64(kept), values.reshape(-1, width), deleted=gone)
            tables.append(rows)
        self.owed = set()
        self.relay.push_sparse(self.step, tables)

    def push_dense(self, ids=(0,)):
        self.state.update({id_: self._values(4) for id_ in ids})
        tensors = [steprelay.Tensor(id_, np.frombuffer(self.state[id_], "f4")) for id_ in ids]
        self.relay.push_dense(self.step, tensors)

    def train(self, count, level="delivered"):
        """Tensor 1 is frozen after step 1."""
        for _ in range(count):
            self.step += 1
            self._push_sparse()
            self.push_dense((0, 1) if self.step == 1 else (0,))
            self.checkpoints[self.relay.run, self.step] = copy.copy(self.state)
        self.relay.flush(level)
        return self

    def restore(self, step, run=None, asks=False):
        """Without deletes, rows that the checkpoint lacks keep their later values."""
        run = run or max(known for known, at in self.checkpoints if at == step)
        self.relay.close()
        self.relay = connect(self.daemon, start_step=step, start_run=run)
        restored = self.checkpoints[run, step]
        ever = {key for state in self.checkpoints.values() for key in state}
        self.owed = {key for key in ever if isinstance(key, tuple)}
        if asks:
            stale = self.relay.stale_keys()
            self.owed = {(id_, int(key)) for id_, keys in stale.items() for key in keys}
        self.state = dict(restored) if self.deletes else {**self.state, **restored}
        self.step = step
        return self

    def close(self):
        self.relay.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

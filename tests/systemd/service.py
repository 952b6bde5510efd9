"""What an operator and a trainer do with the installed service."""

import json
import threading

import steprelay
from support.daemon import PATIENCE, eventually
from support.frames import flagged_frames, sparse_frame, table_for

CONFIG = "/etc/steprelay/steprelay.yaml"
DROP_INS = "/etc/systemd/system/steprelay.service.d"
SOCKET = "/run/steprelay/relay.sock"
JOURNAL = "/var/lib/steprelay/journal"
# Where the packaged config puts the stream `ctr`.
UPDATES = "/var/lib/steprelay/streams/ctr"


def directory(path):
    return {"type": "directory", "path": path}


def configure(machine, sinks, **sections):
    machine.write(CONFIG, json.dumps({"streams": {"ctr": {"sinks": sinks}}, **sections}))


def restart_with(machine, settings, drop_in="test.conf"):
    machine.write(f"{DROP_INS}/{drop_in}", f"[Service]\n{settings}\n")
    machine.run("systemctl daemon-reload; systemctl restart steprelay")


def sinks_of(machine):
    done = machine.run("steprelay status --json", check=False)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)["streams"]["ctr"]["sinks"]


def await_log(machine, *words):
    """The first (priority, line) that has all the words."""

    def find():
        return next((e for e in machine.log() if all(word in e[1] for word in words)), None)

    return eventually(find, f"a log line with {words}")


def connect(machine):
    """From outside the machine, as a trainer in a container would."""
    path = str(machine.path(SOCKET))
    return steprelay.connect("ctr", socket=path, timeout=PATIENCE, buffer_bytes=1 << 20)


def push(machine, steps, level="durable"):
    with connect(machine) as relay:
        for step in steps:
            relay.push_sparse(step, [steprelay.Rows(*table_for(step))])
        relay.flush(level)


def frames_for(steps):
    return {f"sparse_update_{step}": sparse_frame(step, [table_for(step)]) for step in steps}


def await_frames(machine, path, steps):
    last = machine.path(f"{path}/sparse_update_{steps[-1]}.done")
    eventually(lambda: last.exists() and last.read_text(), f"step {steps[-1]} in {path}")
    assert flagged_frames(machine.path(path)) == frames_for(steps)


class Trainer:
    """Pushes on one connection for as long as the `with` block lasts, then waits for delivery."""

    def __init__(self, machine):
        self.steps = []
        self._relay = connect(machine)
        self._stop = threading.Event()
        self._error = None
        self._thread = threading.Thread(target=self._train, daemon=True)

    def _train(self):
        try:
            with self._relay as relay:
                while not self._stop.wait(0.002):
                    step = len(self.steps) + 1
                    relay.push_sparse(step, [steprelay.Rows(*table_for(step))])
                    self.steps.append(step)
                relay.flush("delivered")
        except steprelay.Error as error:
            self._error = error

    def await_progress(self):
        goal = len(self.steps) + 50
        eventually(lambda: self._error or len(self.steps) >= goal, "the trainer's pushes")
        assert self._error is None

    def __enter__(self):
        self._thread.start()
        self.await_progress()
        return self

    def __exit__(self, failure, *_):
        self._stop.set()
        if failure is None:
            self._thread.join()
            assert self._error is None

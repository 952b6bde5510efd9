"""A trainer in a process of its own, which pushes a seeded load until its input ends."""

import os
import random
import select
import subprocess
import sys

from faults.rig.writer import Writer
from support.daemon import PATIENCE, ROOT

# The journal and the directory sink write 256 KiB at a time, and the client's buffer has 1 MiB.
SIZES = {100: 40, 3000: 30, 40_000: 20, 300_000: 7, 700_000: 2, 1_300_000: 1}


def input_has_ended():
    return bool(select.select([sys.stdin], [], [], 0)[0])


def train(writer, dice):
    for _ in range(dice.randint(5, 40)):
        step = writer.step + dice.randint(1, 3)
        for kind in dice.choice([["sparse"], ["sparse"], ["dense"], ["sparse", "dense"]]):
            (size,) = dice.choices(list(SIZES), SIZES.values())
            writer.push(dice.randint(size // 2, size), kind, step)
            writer.note_durable()
        (level,) = dice.choices([None, "durable", "delivered"], [75, 18, 7])
        if level:
            writer.flush(level)
        if input_has_ended():
            return


def load(ledger, socket, seed):
    """Each connection goes on with the run, or restores a checkpoint some steps back."""
    dice = random.Random(seed)
    while not input_has_ended():
        restored = max(ledger.last_step - dice.randint(0, 8), 0) if dice.random() < 0.5 else None
        with Writer(ledger, socket, start_step=restored, inline=dice.random() < 0.3) as writer:
            train(writer, dice)


def short_runs(ledger, socket, seed):
    """Soon takes the daemon through rotation, clean-up, a new run and setting frames aside."""
    dice = random.Random(seed)
    while True:
        with Writer(ledger, socket, start_step=max(ledger.last_step - 3, 0)) as writer:
            for _ in range(6):
                writer.push(dice.choice([100, 300_000]), dice.choice(["sparse", "dense"]))
                writer.note_durable()
            writer.flush(dice.choice(["durable", "delivered"]))
        if input_has_ended():
            return


class Trainer:
    """Runs `job(ledger, socket, argument)`, a function at the top of any module, as a process."""

    def __init__(self, ledger, socket, argument=0, job=load):
        module = job.__module__
        program = (
            f"from {module} import {job.__name__} as job; from faults.rig.ledger import Ledger; "
            f"job(Ledger({str(ledger.path)!r}), {socket!r}, {argument!r})"
        )
        paths = [ROOT / "tests", ROOT / "tests/faults", os.environ.get("PYTHONPATH", "")]
        self.process = subprocess.Popen(
            [sys.executable, "-c", program],
            stdin=subprocess.PIPE,
            env={
                **os.environ,
                "PYTHONPATH": os.pathsep.join(map(str, paths)),
                "OPENBLAS_NUM_THREADS": "1",
            },
        )

    def assert_alive(self):
        assert self.process.poll() is None, "the trainer has failed"

    def finish(self):
        """Waits until it has closed its connection, so that all it pushed is durable."""
        self.process.stdin.close()
        assert self.process.wait(PATIENCE) == 0, "the trainer has failed"

    def kill(self):
        self.process.kill()
        self.process.wait(PATIENCE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.process.stdin.close()

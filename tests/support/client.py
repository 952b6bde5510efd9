"""What the tests of the client share."""

import contextlib
import os
import signal

import steprelay
from support.daemon import PATIENCE
from support.frames import flagged_frames, sparse_frame, table_for


def push(relay, step, rows=4):
    relay.push_sparse(step, [steprelay.Rows(*table_for(step, rows))])


def frames_for(rows_by_step):
    """What `push` should leave in a directory."""
    return {
        f"sparse_update_{step}": sparse_frame(step, [table_for(step, rows)])
        for step, rows in rows_by_step.items()
    }


def delivered(relay, daemon):
    relay.flush("delivered")
    return flagged_frames(daemon.archive)


@contextlib.contextmanager
def frozen(daemon):
    """The daemon keeps its connections, and reads nothing."""
    daemon.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, daemon.process.pid, os.WSTOPPED)
    try:
        yield
    finally:
        daemon.process.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def impatient(relay):
    """For calls that cannot succeed."""
    relay.timeout = 0.05
    try:
        yield
    finally:
        relay.timeout = PATIENCE

"""A power cut took one flag, and the repair of that update meets a full disk."""

import errno

from faults.rig.inject import FAULT_DAEMON
from support.frames import flagged_frames
from support.operating import METRICS, publish


def test_a_frame_whose_repair_fails_is_not_taken_for_cleared_away(make_daemon):
    daemon = make_daemon(program=FAULT_DAEMON, metrics=METRICS).start()
    frames = publish(daemon, [1])
    cursor = daemon.journal / "ctr/archive.cursor"
    stale = cursor.read_bytes()
    frames |= publish(daemon, [2, 3])
    daemon.kill()
    cursor.write_bytes(stale)
    (daemon.archive / "sparse_update_2.done").unlink()

    fault = {"CALL": "write", "PATH": daemon.archive / "sparse_update_2", "ERRNO": errno.ENOSPC}
    daemon.start({f"STEPRELAY_FAULT_{key}": str(value) for key, value in fault.items()})
    frames |= publish(daemon, [4])
    assert flagged_frames(daemon.archive) == frames
    assert daemon.metrics()['steprelay_sink_failures_total{stream="ctr",sink="archive"}'] == 1

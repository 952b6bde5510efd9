"""steprelay pull is killed at each crash point of the directory backend, and started again."""

import os
import signal
import subprocess

import pytest

from faults.rig.inject import CRASH_POINTS, crash_at
from support.broker import new_topic
from support.daemon import BUILD, PATIENCE, Daemon, cli
from support.frames import flagged_frames
from support.reading import read_all, train, url

# These two are the daemon's own, around the backend.
POINTS = [
    point
    for point in CRASH_POINTS
    if point.startswith(("deliver.", "run.", "set_aside."))
    and point not in ("deliver.after_put", "deliver.after_confirm")
]


@pytest.fixture(scope="module")
def history(broker, tmp_path_factory):
    """A topic with three runs, and the directory that a sink made of them."""
    home, topic = tmp_path_factory.mktemp("history"), new_topic()
    sinks = {
        "serving": broker.sink(topic, max_message_bytes=6000),
        "archive": {"type": "directory", "path": str(home / "archive")},
    }
    daemon = Daemon(home, sinks=sinks)
    try:
        train(daemon.start(), range(1, 7), rows=300, start_step=0)
        train(daemon, range(3, 9), rows=5, start_step=2)
        train(daemon, range(6, 8), rows=6, start_step=5)
    finally:
        daemon.close()
    return url(broker, topic), daemon.archive


@pytest.mark.parametrize("point", POINTS)
def test_pull_resumes_after_a_kill(history, tmp_path, point):
    source, archive = history
    for nth in (1, 2, 3):
        copy = tmp_path / str(nth)
        killed = subprocess.run(
            [BUILD / "faults/steprelay", "pull", source, copy, "--no-wait"],
            env={**os.environ, **crash_at(point, nth)},
            timeout=PATIENCE,
            check=False,
        )
        # Only two of the runs set frames aside.
        assert killed.returncode == -signal.SIGKILL or (nth, killed.returncode) == (3, 0)
        cli("pull", source, copy, "--no-wait")
        assert flagged_frames(copy) == flagged_frames(archive)
        assert all(flag.read_text() == flag.stem for flag in copy.glob("*.done"))
        assert [u.position for u in read_all(copy)] == [u.position for u in read_all(archive)]
        assert len(list(copy.glob(".steprelay/set-aside/*/*.done"))) == 7
        cli("verify", copy)

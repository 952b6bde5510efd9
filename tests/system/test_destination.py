"""A directory that others change, and a journal that is not the one it knows."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.client import frozen
from support.daemon import eventually
from support.frames import flagged_frames
from support.training import connect, directory_sink, manifest, push_dense, push_sparse


def clear_away(directory, names):
    for name in names:
        for file in (f"{name}.done", name, f".steprelay/manifests/{name}.json"):
            (directory / file).unlink()


def deliver(daemon, steps, push=push_sparse, seed=0, **options):
    with connect(daemon, **options) as relay:
        frames = push(relay, steps, seed=seed)
        relay.flush("delivered")
    return frames


def test_frames_that_a_consumer_cleared_away_do_not_come_back(daemon):
    first = deliver(daemon, [1, 2], start_step=0)
    dense = deliver(daemon, [3], push_dense, start_step=2)
    clear_away(daemon.archive, first | deliver(daemon, [3, 4, 5]))
    daemon.stop()
    later = deliver(daemon.start(), [6])
    assert flagged_frames(daemon.archive) == dense | later
    assert "gap" not in manifest(daemon.archive, "sparse_update_6")
    assert not daemon.events("sink_rewound")


def test_a_directory_that_lost_its_end_gets_it_again(daemon):
    frames = deliver(daemon, range(1, 6), start_step=0)
    daemon.stop()
    clear_away(daemon.archive, ["sparse_update_4", "sparse_update_5"])
    frames |= deliver(daemon.start(), [6])
    assert flagged_frames(daemon.archive) == frames
    assert len(daemon.events("sink_rewound")) == 1


@pytest.mark.parametrize("later_run", [{}, {"start_step": 2}])
def test_a_journal_restored_from_a_copy_blocks_until_a_new_run(daemon, tmp_path, later_run):
    frames = deliver(daemon, [1, 2], start_step=0)
    daemon.stop()
    shutil.copytree(daemon.journal, tmp_path / "copy")
    lost_history = deliver(daemon.start(), [3, 4], **later_run)
    daemon.stop()
    shutil.rmtree(daemon.journal)
    shutil.copytree(tmp_path / "copy", daemon.journal)

    with connect(daemon.start()) as relay:
        push_sparse(relay, [3, 4, 5, 6], seed=1)
    daemon.stop()
    assert "start_step" in daemon.start().await_sink("blocked")["last_error"]
    assert flagged_frames(daemon.archive) == frames | lost_history

    frames |= deliver(daemon, [3], seed=2, start_step=2)
    assert flagged_frames(daemon.archive) == frames
    assert manifest(daemon.archive, "sparse_update_3")["gap"]["reason"] == "superseded"


def test_a_host_that_wakes_in_mid_batch_leaves_its_successors_frames_alone(make_daemon, tmp_path):
    shared = tmp_path / "shared"
    old, new = (make_daemon(name, sinks={"archive": directory_sink(shared)}) for name in "ab")
    frames = deliver(old.start(), [1], start_step=0)
    old.cli("sink", "pause", "ctr", "archive")
    with connect(old) as relay:
        push_sparse(relay, range(2, 200), rows=3000)
    with ThreadPoolExecutor() as pool:
        pool.submit(old.cli, "sink", "resume", "ctr", "archive")
        eventually((shared / "sparse_update_2").exists)
        with frozen(old):
            frames |= deliver(new.start(), range(2, 200), seed=1, start_step=1)
    eventually(lambda: old.sink()["state"] == "blocked" or not old.sink()["backlog_updates"])
    assert flagged_frames(shared) == frames

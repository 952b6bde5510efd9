"""A directory that others change, and a journal that is not the one it knows."""

import shutil

import pytest

from support.daemon import eventually
from support.frames import flagged_frames
from support.training import connect, directory_sink, manifest, position, push_dense, push_sparse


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


def test_a_replay_does_not_bring_back_what_a_consumer_cleared_away(daemon):
    deliver(daemon, [1], start_step=0)
    cursor = daemon.journal / "ctr/archive.cursor"
    stale = cursor.read_bytes()
    cleared, kept = deliver(daemon, range(2, 9)), deliver(daemon, [9, 10])
    clear_away(daemon.archive, ["sparse_update_1", *cleared])
    daemon.kill()
    cursor.write_bytes(stale)
    kept |= deliver(daemon.start(), [11])
    assert flagged_frames(daemon.archive) == kept


def test_another_journals_sequence_numbers_never_move_the_cursor(make_daemon, tmp_path):
    shared = tmp_path / "shared"
    old, new = (make_daemon(name, sinks={"archive": directory_sink(shared)}) for name in "ab")
    cleared = deliver(old.start(), range(1, 21), start_step=0)
    cleared |= deliver(new.start(), [21, 22], start_step=20)
    clear_away(shared, cleared)
    new.stop()
    moved = shared.rename(tmp_path / "moved")
    new.config["streams"]["ctr"]["sinks"]["archive"] = directory_sink(moved)
    frames = deliver(new.start(), range(23, 30))
    assert flagged_frames(moved) == frames


def test_a_directory_from_before_the_current_run_is_brought_up_to_date(daemon, tmp_path):
    frames = deliver(daemon, [1, 2], start_step=0)
    deliver(daemon, [3, 4, 5])
    shutil.copytree(daemon.archive, tmp_path / "snapshot")
    frames |= deliver(daemon, range(3, 8), seed=1, start_step=2)
    daemon.stop()
    shutil.rmtree(daemon.archive)
    (tmp_path / "snapshot").rename(daemon.archive)
    frames |= deliver(daemon.start(), [8])
    assert flagged_frames(daemon.archive) == frames


def test_a_standby_relay_chains_onto_where_the_directory_ends_now(make_daemon, tmp_path):
    shared = tmp_path / "shared"
    old, new = (make_daemon(name, sinks={"archive": directory_sink(shared)}) for name in "ab")
    deliver(old.start(), [1, 2], start_step=0)
    new.start()
    eventually(lambda: new.sink()["destination_run"])
    deliver(old, range(3, 9))
    deliver(new, [9], start_step=8)
    last = position(manifest(shared, "sparse_update_8"))
    assert manifest(shared, "sparse_update_9")["previous"] == last


def test_readers_are_told_of_a_superseded_backlog_also_after_a_restart(make_daemon, tmp_path):
    shared = tmp_path / "shared"
    old, new = (make_daemon(name, sinks={"archive": directory_sink(shared)}) for name in "ab")
    deliver(old.start(), [1, 2], start_step=0)
    deliver(new.start(), range(3, 20), start_step=2)
    with connect(old) as relay:
        push_sparse(relay, [3, 4, 5])
    deliver(old, [], start_step=19)
    old.stop()
    deliver(old.start(), [20])
    gap = {"reason": "superseded", "first_sequence": 3, "last_sequence": 5}
    assert manifest(shared, "sparse_update_20")["gap"] == gap

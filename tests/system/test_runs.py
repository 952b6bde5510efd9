"""Runs, writers and what a new run does to a directory."""

import os
import time

import pytest

import steprelay
from support.daemon import eventually
from support.frames import flagged_frames, sparse_frame, table_for
from support.training import connect, directory_sink, manifest, position, push_dense, push_sparse


def write_as_easyrec(directory, steps):
    directory.mkdir(parents=True, exist_ok=True)
    frames = {f"sparse_update_{n}": sparse_frame(n, [table_for(n, seed=99)]) for n in steps}
    for name, frame in frames.items():
        (directory / name).write_bytes(frame)
        (directory / f"{name}.done").write_text(name)
    return frames


def up_to(frames, step):
    return {name: frame for name, frame in frames.items() if int(name.split("_")[-1]) <= step}


def above(frames, step):
    return {name: frame for name, frame in frames.items() if name not in up_to(frames, step)}


def set_aside(directory, run):
    return flagged_frames(directory / ".steprelay/set-aside" / str(run))


def test_a_run_is_numbered_by_the_clock_and_goes_on_across_restarts(daemon):
    before = time.time() * 1000
    with connect(daemon) as relay:
        push_sparse(relay, [0, 5])
        run = relay.run
    assert before - 1 <= run <= time.time() * 1000
    daemon.kill()
    daemon.start()
    with connect(daemon) as relay:
        assert (relay.run, relay.durable_step) == (run, 5)
        with pytest.raises(steprelay.Refused, match="start_step"):
            push_sparse(relay, [5])
        push_dense(relay, [5])


def test_steps_and_shapes_outlive_the_segments_that_held_them(make_daemon):
    daemon = make_daemon(journal={"max_bytes": "64KiB"}).start()
    with connect(daemon) as relay:
        push_sparse(relay, [7], id_=3, width=6)
        first_segments = set((daemon.journal / "ctr").glob("*.segment"))
        push_dense(relay, range(1, 60), rows=512)
        relay.flush("delivered")
    daemon.stop()
    assert not any(segment.exists() for segment in first_segments)
    daemon.start()
    with connect(daemon) as relay:
        with pytest.raises(steprelay.Refused, match="last sparse step, 7"):
            push_sparse(relay, [7], id_=3, width=6)
        with pytest.raises(steprelay.Refused, match="fixed it at 6"):
            push_sparse(relay, [8], id_=3, width=5)


def test_a_new_run_sets_later_steps_aside(daemon):
    with connect(daemon, start_step=0) as relay:
        old = push_sparse(relay, [10, 20, 30]) | push_dense(relay, [10, 30])
    with connect(daemon, start_step=10) as relay:
        relay.flush("delivered")
        assert flagged_frames(daemon.archive) == up_to(old, 10)
        new = push_sparse(relay, [20], seed=1, width=9)
        relay.flush("delivered")
        assert flagged_frames(daemon.archive) == up_to(old, 10) | new
        assert set_aside(daemon.archive, relay.run) == above(old, 10)
    names = up_to(old, 10) | new
    assert set(os.listdir(daemon.archive)) == {".steprelay", *names, *(f"{n}.done" for n in names)}


def test_a_new_run_waits_behind_the_old_runs_backlog(daemon):
    daemon.cli("sink", "pause", "ctr", "archive")
    with connect(daemon, start_step=0) as relay:
        old = push_sparse(relay, [1, 2, 3])
    with connect(daemon, start_step=1) as relay:
        new = push_sparse(relay, [2], seed=1)
        daemon.cli("sink", "resume", "ctr", "archive")
        relay.flush("delivered")
        assert flagged_frames(daemon.archive) == up_to(old, 1) | new
        assert set_aside(daemon.archive, relay.run) == above(old, 1)


@pytest.mark.parametrize(("start_step", "kept"), [(10, 10), (None, 20)])
def test_easyrecs_own_files_are_set_aside_too(make_daemon, start_step, kept):
    daemon = make_daemon()
    old = write_as_easyrec(daemon.archive, [10, 20, 30, 40])
    (daemon.archive / "notes.txt").write_text("mine")
    with connect(daemon.start(), start_step=start_step) as relay:
        new = push_sparse(relay, [30])
        relay.flush("delivered")
        assert flagged_frames(daemon.archive) == up_to(old, kept) | new
        assert set_aside(daemon.archive, relay.run) == above(old, kept)
    assert (daemon.archive / "notes.txt").read_text() == "mine"


def test_another_hosts_files_are_set_aside_and_the_chain_goes_on(make_daemon, tmp_path):
    sinks = {"archive": directory_sink(tmp_path / "shared")}
    far_future = steprelay.new_run() + 10**9
    with connect(make_daemon("old", sinks=sinks).start(), start_step=0, run=far_future) as relay:
        old = push_sparse(relay, [1, 2, 3])
        relay.flush("delivered")
    last = position(manifest(tmp_path / "shared", "sparse_update_3"))

    successor = make_daemon("new", sinks=sinks).start()
    eventually(lambda: successor.sink()["destination_run"] == far_future)
    with connect(successor, start_step=1) as relay:
        new = push_sparse(relay, [2], seed=1)
        relay.flush("delivered")
        assert relay.run == far_future + 1
        assert set_aside(tmp_path / "shared", relay.run) == above(old, 1)
    assert flagged_frames(tmp_path / "shared") == up_to(old, 1) | new
    assert manifest(tmp_path / "shared", "sparse_update_2")["previous"] == last


def test_a_second_writer_is_told_the_holders_pid(daemon):
    with connect(daemon) as relay:
        with pytest.raises(steprelay.Refused, match=f"pid {os.getpid()}"):
            connect(daemon)
        frames = push_sparse(relay, [1])
        relay.flush("delivered")
    assert flagged_frames(daemon.archive) == frames


def test_a_newer_run_evicts_the_writer_and_keeps_what_it_had_queued(daemon):
    old = connect(daemon, start_step=0)
    frames = push_sparse(old, range(1, 30))
    with connect(daemon, start_step=100) as new:
        with pytest.raises(steprelay.Superseded):
            push_sparse(old, [30])
        new.flush("delivered")
        with pytest.raises(steprelay.Superseded):
            connect(daemon, run=old.run)
    assert flagged_frames(daemon.archive) == frames


def test_manifests_carry_the_chain_the_shapes_and_the_start(daemon):
    with connect(daemon, start_step=4, start_run=77) as relay:
        frames = push_sparse(relay, [5], rows=3, width=2, id_=8)
        relay.push_sparse(6, [])
        frames |= push_dense(relay, [6], rows=2, width=5)
        relay.flush("delivered")
        run = relay.run
    first, second = (manifest(daemon.archive, name) for name in frames)
    assert (first["run"], first["start_step"], first["start_run"]) == (run, 4, 77)
    assert (first["previous"], second["previous"]) == (None, position(first))
    assert second["sequence"] == first["sequence"] + 2
    assert first["entries"] == [{"id": 8, "keys": "int64", "values": "float32", "shape": [3, 2]}]
    assert second["entries"] == [{"id": 0, "values": "float32", "shape": [2, 5]}]
    assert first["part"] == {"first": 0, "end": 3, "total": 3}
    assert first["bytes"] == len(frames["sparse_update_5"])
    assert daemon.status()["streams"]["ctr"]["empty_updates"] == 1

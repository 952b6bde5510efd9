"""A sink's directory that is deleted, read-only, without rename or not mounted."""

import contextlib
import os
import shutil

import pytest

from support.client import frozen
from support.daemon import eventually
from support.frames import flagged_frames
from support.training import connect, directory_sink, manifest, position, push_sparse

pytest_plugins = ["faults.mounts"]


@contextlib.contextmanager
def in_mid_delivery(daemon, relay, directory, steps):
    """Holds the daemon still soon after it has begun on a backlog, whose frames it yields."""
    daemon.cli("sink", "pause", "ctr", "archive")
    frames = push_sparse(relay, steps, rows=4000)
    relay.flush("durable")
    daemon.cli("sink", "resume", "ctr", "archive")
    eventually((directory / f"sparse_update_{steps[0]}").exists, "the first frame")
    with frozen(daemon):
        yield frames


def test_a_deleted_directory_is_made_again_and_shows_what_it_lacks(daemon):
    with connect(daemon) as relay:
        push_sparse(relay, [1, 2])
        relay.flush("delivered")
        last = manifest(daemon.archive, "sparse_update_2")
        shutil.rmtree(daemon.archive)
        frames = push_sparse(relay, [3, 4])
        relay.flush("delivered")
        assert flagged_frames(daemon.archive) == frames
        assert manifest(daemon.archive, "sparse_update_3")["previous"] == position(last)
        assert (daemon.archive / f".steprelay/runs/{relay.run}.json").exists()


def test_a_directory_deleted_in_mid_delivery_gets_no_flag_without_its_frame(daemon, tmp_path):
    with connect(daemon) as relay:
        with in_mid_delivery(daemon, relay, daemon.archive, range(1, 200)) as frames:
            # Renaming first keeps a record of what had arrived.
            gone = daemon.archive.rename(tmp_path / "gone")
            arrived = {flag.stem for flag in gone.glob("*.done")}
            shutil.rmtree(gone)
        frames |= push_sparse(relay, [200])
        relay.flush("delivered")
    found = flagged_frames(daemon.archive)
    assert found.items() <= frames.items()
    assert found.keys() | arrived == frames.keys()


@pytest.mark.parametrize("part", ["manifests", "runs", ""])
def test_deleted_bookkeeping_is_made_again(daemon, part):
    with connect(daemon) as relay:
        frames = push_sparse(relay, [1, 2])
        relay.flush("delivered")
        shutil.rmtree(daemon.archive / ".steprelay" / part)
        frames |= push_sparse(relay, [3, 4])
        relay.flush("delivered")
    assert flagged_frames(daemon.archive) == frames


@pytest.mark.parametrize("steps_before", [[], [1, 2]], ids=["from the start", "later"])
def test_a_read_only_directory_keeps_its_backlog(mounts, make_daemon, steps_before):
    mount = mounts.bind().mount()
    daemon = make_daemon(sinks={"archive": directory_sink(mount.path)})
    frames = {}
    if steps_before:
        with connect(daemon.start()) as relay:
            frames |= push_sparse(relay, steps_before)
            relay.flush("delivered")
    mount.remount("ro")
    with connect(daemon if steps_before else daemon.start()) as relay:
        frames |= push_sparse(relay, [3, 4])
        relay.flush("durable")
        sink = daemon.await_sink("retrying")
        assert "Read-only file system" in sink["last_error"]
        assert f"{mount.path}" in sink["last_error"]
        assert sink["backlog_updates"] == 2
        mount.remount("rw")
        relay.flush("delivered")
    assert flagged_frames(mount.backing) == frames


def test_a_mount_without_rename_takes_updates_and_sets_old_ones_aside(mounts, make_daemon):
    mount = mounts.fuse().mount("--rename-deny")
    (mount.path / "probe").touch()
    with pytest.raises(PermissionError):
        (mount.path / "probe").rename(mount.path / "renamed")
    archive = mount.backing / "archive"
    daemon = make_daemon(sinks={"archive": directory_sink(mount.path / "archive")}).start()
    with connect(daemon, start_step=0) as relay:
        kept = push_sparse(relay, [1, 2])
        undone = push_sparse(relay, [3, 4, 5], rows=30_000)
        relay.flush("delivered")
        assert flagged_frames(archive) == kept | undone
        old_run = relay.run
    with connect(daemon, start_step=2) as relay:
        redone = push_sparse(relay, [3, 4], seed=1)
        relay.flush("delivered")
        aside = archive / f".steprelay/set-aside/{relay.run}"
    assert flagged_frames(archive) == kept | redone
    assert not (archive / "sparse_update_5").exists()
    assert flagged_frames(aside) == undone
    assert all(str(old_run) in (aside / f"{name}.json").read_text() for name in undone)
    assert not daemon.events("sink_failed")


def test_a_mount_whose_process_died_is_used_again_once_it_is_back(mounts, make_daemon):
    mount = mounts.fuse().mount()
    sink = directory_sink(mount.path, require_mount=True)
    daemon = make_daemon(sinks={"archive": sink}).start()
    with connect(daemon) as relay:
        with in_mid_delivery(daemon, relay, mount.backing, range(1, 40)) as frames:
            mount.kill()
        frames |= push_sparse(relay, [40])
        eventually(lambda: "not connected" in (daemon.sink()["last_error"] or ""))
        mount.unmount()
        mount.mount()
        relay.flush("delivered")
    assert flagged_frames(mount.backing) == frames


@pytest.fixture(params=["true", "named"])
def guarded_sink(request):
    def make(mount, subfolder):
        wanted = request.param == "true" or str(mount.path)
        return {"archive": directory_sink(mount.path / subfolder, require_mount=wanted)}

    return make


def await_missing_mount(daemon):
    eventually(lambda: "require_mount" in (daemon.sink()["last_error"] or ""), "the refusal")


@pytest.mark.parametrize("subfolder", ["", "models/ctr"], ids=["at the top", "below"])
def test_require_mount_writes_nothing_to_the_root_disk(
    mounts, make_daemon, guarded_sink, subfolder
):
    mount = mounts.fuse()
    archive = mount.backing / subfolder
    daemon = make_daemon(sinks=guarded_sink(mount, subfolder)).start()
    with connect(daemon) as relay:
        frames = push_sparse(relay, [1, 2])

        def resumes_once_mounted():
            await_missing_mount(daemon)
            assert daemon.sink()["state"] == "retrying"
            assert os.listdir(mount.path) == []
            mount.mount()
            relay.flush("delivered")
            assert flagged_frames(archive) == frames

        resumes_once_mounted()

        mount.unmount()
        frames |= push_sparse(relay, [3, 4])
        resumes_once_mounted()

        with in_mid_delivery(daemon, relay, archive, range(5, 100)) as backlog:
            mount.unmount()
        frames |= backlog | push_sparse(relay, [100])
        resumes_once_mounted()


def test_a_named_mount_is_not_mistaken_for_the_one_above_it(mounts, make_daemon):
    outer = mounts.tmpfs(1, "outer")
    inner = mounts.fuse("outer/inner")
    sink = directory_sink(inner.path / "ctr", require_mount=str(inner.path))
    daemon = make_daemon(sinks={"archive": sink}).start()
    with connect(daemon) as relay:
        frames = push_sparse(relay, [1])
        await_missing_mount(daemon)
        assert os.listdir(outer.path / "inner") == []
        inner.mount()
        relay.flush("delivered")
    assert flagged_frames(inner.backing / "ctr") == frames

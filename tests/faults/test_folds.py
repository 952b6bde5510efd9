"""A fold is cut short at each of its crash points and file calls, and no replica can tell."""

import os
import re
import shutil
import signal
import subprocess

import pytest

from faults.rig.inject import ALL_CRASH_POINTS, FAULT_CLI, crash_at, fail, read_trace, trace_to
from faults.rig.scale import LONG
from support.daemon import PATIENCE, cli, eventually
from support.folding import Replica, Trainer, compact, follow, names, replay_plainly

pytest_plugins = ["faults.mounts"]

POINTS = [point for point in ALL_CRASH_POINTS if point.startswith("fold.")]
WITHOUT_RENAME = ["fold.before_copy", "fold.after_copy"]
FOLDED = {"sparse_6", "dense_6", "sparse_7", "dense_7"}


class History:
    """Seven delivered steps, of which two are folded already, and a relay that is stopped."""

    def __init__(self, relay):
        self.relay = relay
        self.top = relay.archive
        self.trainer = Trainer(relay.start()).train(7)
        self.trainer.close()
        relay.stop()
        self.behind = Replica()
        self.behind.catch_up(self.top, at_most=7)
        compact(self.top, 2)
        self.copy = shutil.copytree(self.top, relay.home / "copy")

    def reset(self):
        shutil.rmtree(self.top)
        shutil.copytree(self.copy, self.top)

    def compact(self, faults):
        command = [FAULT_CLI, "compact", self.top, "--through=6"]
        options = {"capture_output": True, "text": True, "timeout": PATIENCE}
        return subprocess.run(command, env=os.environ | faults, check=False, **options)

    def faults_at(self, point, has_rename=True):
        no_rename = fail("rename", self.top, "EOPNOTSUPP", count=0)
        # A fold's files are the manifest and the frame, and each kind has one.
        nth = 2 if point in ["fold.after_removal", "fold.after_frame", *WITHOUT_RENAME] else 1
        return crash_at(point, nth) | ({} if has_rename else no_rename)

    def check(self, plainly=True):
        state = self.trainer.state
        assert Replica().catch_up(self.top) == state
        assert Replica(self.behind.state, **self.behind.start).catch_up(self.top) == state
        replayed = replay_plainly(self.top)  # every flagged frame must parse in any case
        assert replayed == state or not plainly

    def check_settled(self, *outcomes):
        self.check()
        assert names(self.top) in outcomes
        assert len(os.listdir(self.top / ".steprelay/manifests")) == len(names(self.top))
        assert not os.listdir(self.top / ".steprelay/staging")
        cli("verify", self.top)


@pytest.mark.parametrize("has_rename", [True, False])
def test_a_kill_at_each_point_is_finished_or_undone(make_relay, tally, has_rename):
    history = History(make_relay())
    untouched = names(history.top)
    for number, point in enumerate(POINTS):
        if has_rename and point in WITHOUT_RENAME:
            continue
        history.reset()
        assert history.compact(history.faults_at(point, has_rename)).returncode == -signal.SIGKILL
        history.check(plainly=has_rename)
        if (number + has_rename) % 2:
            compact(history.top, 0)
        else:
            history.relay.start()
            eventually(lambda: history.relay.sink()["destination_run"])
            history.relay.stop()
        undone = point in ("fold.in_stage", "fold.before_commit")
        history.check_settled(untouched if undone else FOLDED)
        tally["kills"] += 1


@pytest.mark.parametrize("has_rename", [True, False])
def test_a_power_cut_at_each_point(make_disk, make_relay, tally, has_rename):
    disk = make_disk("sink", 64)
    history = History(make_relay(archive=disk.path / "archive"))
    history.relay.sinks["archive"]["compact"] = {"keep_last": 1}
    for point in POINTS:
        if has_rename and point in WITHOUT_RENAME:
            continue
        history.reset()
        subprocess.run(["sync", "--file-system", disk.path], check=True)
        history.relay.spawn(history.faults_at(point, has_rename)).await_killed()
        disk.cut_power()
        disk.restore_power()
        history.check(plainly=has_rename)
        compact(history.top, 6)
        disk.cut_power()
        disk.restore_power()
        history.check_settled(FOLDED)
        tally["power cuts"] += 1


def test_a_kill_while_a_restore_lowers_a_fold(make_relay, tally):
    relay = make_relay()
    points = [point for point in POINTS if point not in WITHOUT_RENAME]
    with Trainer(relay.start()) as trainer:
        live = Replica()
        for point in [*points, "set_aside.after_record"]:
            live.catch_up(trainer.train(4).daemon.archive, at_most=5)
            compact(relay.archive, trainer.step - 1)
            relay.steer("pause")
            trainer.restore(trainer.step - 3).train(1, "durable")
            relay.stop()
            (relay.journal / "ctr/archive.paused").unlink()
            relay.spawn(crash_at(point)).await_killed()
            assert 1 in Replica().catch_up(relay.archive)  # the tensor of step 1
            relay.start()
            trainer.train(1)
            assert Replica().catch_up(relay.archive) == trainer.state
            assert replay_plainly(relay.archive) == trainer.state
            assert not os.listdir(relay.archive / ".steprelay/staging")
            tally["kills"] += 1
        assert live.catch_up(relay.archive) == trainer.state
    cli("verify", relay.archive)


@pytest.mark.parametrize("error", ["EIO", "ENOSPC"] if LONG else ["EIO"])
def test_a_failed_file_call_loses_nothing(make_relay, tmp_path, tally, error):
    """The short mode fails the last call of each sort: a kind of call on a kind of file."""
    history = History(make_relay())
    assert history.compact(trace_to(tmp_path / "trace")).returncode == 0
    top = str(history.top)
    calls = [call for call in read_trace(tmp_path / "trace") if call.path.startswith(top)]
    sorts = {
        nth if LONG else (call.kind, re.sub(r"\d+|sparse|dense", "", call.path)): nth
        for nth, call in enumerate(calls, 1)
        if LONG or call.kind not in ("close", "stat", "open")
    }
    for nth in sorts.values():
        history.reset()
        done = history.compact(fail("any", top, error, nth))
        assert done.returncode == 0 or (done.returncode == 1 and top in done.stderr), done.stderr
        history.check()
        compact(history.top, 6)
        history.check_settled(FOLDED)
        tally["failed calls"] += 1


def test_a_reader_behind_a_mount_that_caches_names_and_attributes(mounts, make_relay):
    mount = mounts.fuse().mount("-o", "entry_timeout=0.3,attr_timeout=0.3,negative_timeout=0.3")
    relay = make_relay(archive=mount.backing / "archive").start()
    replica = Replica()
    with Trainer(relay) as trainer, follow(mount.path / "archive", wait=True) as reader:
        for _ in range(3):
            trainer.train(3)
            replica.apply(next(reader))
            compact(relay.archive, trainer.step - 1)
            trainer.restore(trainer.step - 2).train(1)
        while (update := next(reader)).run != trainer.relay.run or update.kind != "dense":
            replica.apply(update)
        replica.apply(update)
    assert replica.state == trainer.state


def test_a_mount_without_locks_takes_restores_and_refuses_compaction(make_relay):
    history = History(make_relay())
    no_locks = fail("lock", history.top, "ENOLCK", count=0)
    assert "needs a mount with file locks" in history.compact(no_locks).stderr
    history.relay.start(no_locks)
    with history.trainer.restore(1) as trainer:
        trainer.train(1)
    history.check_settled({"sparse_1", "dense_1", "sparse_2", "dense_2"})

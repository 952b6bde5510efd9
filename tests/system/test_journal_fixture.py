"""A journal that version 1 wrote, which every later release must open. Its README describes it."""

import shutil

import pytest

import steprelay
from faults.rig.checker import check_directory
from faults.rig.ledger import Ledger
from faults.rig.writer import Writer
from support.daemon import ROOT, cli, eventually

FIXTURE = ROOT / "tests/data/journal-v1"
SINKS = ("archive", "mirror")


@pytest.fixture
def home(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "relay")


@pytest.fixture
def ledger(home):
    return Ledger(home / "ledger.jsonl")


@pytest.fixture
def daemon(make_daemon, home):
    sinks = {name: {"type": "directory", "path": str(home / name)} for name in SINKS}
    return make_daemon(home.name, sinks=sinks).start()


def await_drained(daemon, sink):
    eventually(lambda: daemon.sink(sink)["backlog_updates"] == 0, f"the backlog of {sink}")


def test_it_verifies(home):
    for folder, updates in [("journal", 15), ("archive", 3), ("mirror", 6)]:
        assert cli("verify", home / folder).stdout.startswith(f"{updates} sound updates")


def test_its_backlog_is_delivered(daemon, home, ledger):
    await_drained(daemon, "mirror")
    assert (daemon.sink()["state"], daemon.sink()["backlog_updates"]) == ("paused", 12)
    daemon.cli("sink", "resume", "ctr", "archive")
    await_drained(daemon, "archive")

    for sink in SINKS:
        report = check_directory(ledger, home / sink)
        assert [arrival.set_aside for arrival in report.arrivals] == [False] * 4 + [True] * 5 + [
            False
        ] * 6
    delivered = [(event["sink"], event["sequence"]) for event in daemon.events("delivered")]
    assert delivered == [("mirror", n) for n in range(7, 16)] + [
        ("archive", n) for n in range(4, 16)
    ]
    assert not daemon.events("cursor_lost")


def test_its_run_goes_on(daemon, home, ledger):
    with Writer(ledger, daemon.socket) as writer:
        assert writer.relay.run == ledger.updates[-1].run
        with pytest.raises(steprelay.Refused, match="start_step"):
            writer.relay.push_sparse(7, [])
        writer.push()
        writer.flush("delivered", sinks=["mirror"])
    assert check_directory(ledger, home / "mirror").names[-1] == "sparse_update_8"

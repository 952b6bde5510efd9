"""`steprelay verify`, with no daemon running."""

import os

import pytest

from faults.rig import journal
from support.daemon import cli


@pytest.fixture
def relay(make_relay):
    """Stopped, after two runs of which the second set a frame aside."""
    relay = make_relay().start()
    with relay.writer() as writer:
        writer.push_many(3, 100)
    with relay.writer(start_step=2) as writer:
        writer.push(100, "dense")
        writer.push_many(1, 100, "delivered")
    relay.stop()
    return relay


def snapshot(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in files}


def test_sound_folders_pass_and_are_left_alone(relay):
    before = snapshot(relay.home)
    for folder, updates in [(relay.journal, 5), (relay.journal / "ctr", 5), (relay.archive, 4)]:
        printed = cli("verify", folder).stdout
        assert printed.startswith(f"{updates} sound updates")
        assert printed.endswith(", 0 faults\n")
    assert snapshot(relay.home) == before


def test_a_flipped_byte_is_found_anywhere_in_the_synced_journal(relay):
    last = journal.pieces(relay.journal / "ctr")[-1]
    # The stride is prime to the 8 bytes of a field.
    for offset in range(0, last.end, 7):
        journal.flip(last.file, offset)
        done = cli("verify", relay.journal, check=False)
        assert done.returncode == 1 and str(last.file) in done.stdout, (offset, done.stdout)
        journal.flip(last.file, offset)


def manifest_of(frame):
    return frame.parent / ".steprelay/manifests" / f"{frame.name}.json"


def remove_update(frame):
    for file in (frame, frame.with_suffix(".done"), manifest_of(frame)):
        file.unlink()


HARMS = {
    "flipped byte": (lambda frame: journal.flip(frame, 50), "sparse_update_2: bytes 0 to"),
    "cut frame": (lambda frame: os.truncate(frame, 50), "sparse_update_2"),
    "flag alone": (lambda frame: frame.unlink(), "sparse_update_2"),
    "wrong flag": (lambda frame: journal.flip(frame.with_suffix(".done"), 0), "sparse_update_2"),
    "cut manifest": (lambda frame: os.truncate(manifest_of(frame), 50), "sparse_update_2.json"),
    "missing update": (remove_update, "sequence 2) is missing"),
}


@pytest.mark.parametrize("harm", HARMS)
def test_harm_to_a_sink_is_named(relay, harm):
    do_harm, words = HARMS[harm]
    do_harm(relay.archive / "sparse_update_2")
    done = cli("verify", relay.archive, check=False)
    assert done.returncode == 1, done.stdout
    assert any(line.startswith("damaged: ") and words in line for line in done.stdout.split("\n"))


def test_a_frame_without_a_flag_is_no_fault(relay):
    (relay.archive / "sparse_update_9").write_bytes(b"\1\0")
    assert "sparse_update_9 has no flag" in cli("verify", relay.archive).stdout


@pytest.mark.parametrize("exists", [True, False], ids=["empty", "absent"])
def test_a_wrong_folder_is_not_called_sound(tmp_path, exists):
    folder = tmp_path if exists else tmp_path / "absent"
    done = cli("verify", folder, check=False)
    assert done.returncode == 1
    assert str(folder) in done.stderr

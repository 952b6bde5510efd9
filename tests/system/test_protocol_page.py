"""docs/protocol.md is enough to write a client."""

from array import array
from pathlib import Path

import pytest

from support import plain_client
from support.frames import CASES, flagged_frames, load_case
from support.plain_client import Client


def plain_entry(entry):
    """The client knows no numpy."""
    keys = None
    if "keys" in entry:
        shifted = entry["keys"] + entry.get("key_offset", 0)
        keys = array("i" if shifted.itemsize == 4 else "q", shifted.tolist())
    return int(entry["id"]), entry["values"].shape, keys, array("f", entry["values"].tobytes())


def one_row(width=3):
    return [(0, (1, width), array("q", [7]), array("f", [0.5] * width))]


def test_the_client_is_under_60_lines():
    assert len(Path(plain_client.__file__).read_text().splitlines()) < 60


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_its_pushes_become_easyrec_frames(daemon, case):
    _kind, step, entries = load_case(case)
    client = Client(daemon.socket, "ctr")
    client.push(step, [plain_entry(entry) for entry in entries])
    client.flush()
    assert flagged_frames(daemon.archive) == flagged_frames(case)


def test_a_start_step_begins_a_newer_run(daemon):
    old = Client(daemon.socket, "ctr")
    old.push(10, one_row())
    new = Client(daemon.socket, "ctr", start_step=5)
    assert new.run > old.run
    with pytest.raises(RuntimeError) as refusal:
        old.push(11, one_row())
    assert refusal.value.args[0] == 5


@pytest.mark.parametrize(
    ("stream", "step", "width", "code"),
    [("absent", 11, 3, 2), ("ctr", 10, 3, 6), ("ctr", 11, 4, 7), ("ctr", 11, 1 << 20, 7)],
    ids=["unknown stream", "step", "shape", "in mid-send"],
)
def test_refusals_have_the_codes_on_the_page(daemon, stream, step, width, code):
    with pytest.raises(RuntimeError) as refusal:
        client = Client(daemon.socket, stream)
        client.push(10, one_row())
        client.push(step, one_row(width))
    assert refusal.value.args[0] == code

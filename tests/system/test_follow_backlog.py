"""A reader that is far enough behind in a directory to read ahead on a second thread."""

import json
import os
import shutil
from pathlib import Path

import pytest

import steprelay
from support.daemon import Daemon, cli, eventually
from support.folding import Replica, compact, follow
from support.reading import assert_trained, read_all, train

STEPS = range(1, 301)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    daemon = Daemon(tmp_path_factory.mktemp("backlog"))
    try:
        train(daemon.start(), STEPS)
    finally:
        daemon.close()
    return daemon.archive


@pytest.fixture
def top(original, tmp_path):
    return shutil.copytree(original, tmp_path / "top")


def reads_ahead():
    for thread in os.listdir("/proc/self/task"):
        try:
            if Path(f"/proc/self/task/{thread}/comm").read_text() == "prefetch\n":
                return True
        except (FileNotFoundError, ProcessLookupError):
            continue
    return False


@pytest.mark.parametrize("after_step", [None, 20, 150])
def test_each_update_comes_once_and_in_order(original, after_step):
    updates = read_all(original, after_step=after_step)
    assert [update.step for update in updates] == list(STEPS[after_step:])
    for update in updates:
        assert_trained(update)


def test_tail_reads_ahead_too(original):
    lines = cli("tail", original, "--no-wait", "--json").stdout.splitlines()
    assert [json.loads(line)["step"] for line in lines] == list(STEPS)


def test_the_thread_ends_with_the_reader(original):
    with follow(original) as reader:
        next(reader)
        assert reads_ahead()
    eventually(lambda: not reads_ahead())


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize(
    ("file", "harm", "error"),
    [
        ("sparse_update_100", flip_last_byte, steprelay.Refused),
        ("sparse_update_100", Path.unlink, steprelay.Gap),
        (".steprelay/manifests/sparse_update_100.json", flip_last_byte, steprelay.Gap),
    ],
)
def test_an_error_comes_in_its_turn(top, file, harm, error):
    harm(top / file)
    with follow(top) as reader:
        assert [next(reader).step for _ in range(99)] == list(STEPS[:99])
        for _ in range(2):
            with pytest.raises(error, match=r"sparse_update_10[01]"):
                next(reader)


def test_a_fold_may_overtake_what_was_read_ahead(top):
    replica, whole = Replica(), Replica().catch_up(top)
    with follow(top) as reader:
        replica.apply(next(reader))
        compact(top, 20)
        replica.apply(next(reader))
        compact(top, 200)
        for update in reader:
            replica.apply(update)
    assert replica.state == whole

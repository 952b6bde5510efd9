"""The directory sink of one host among several."""

import contextlib
import json

import pytest

import steprelay
from support.daemon import cli
from support.folding import compact, names, steps
from support.training import connect, directory_sink, push_sparse

SUFFIX = ".safetensors"


@pytest.fixture
def top(tmp_path):
    return tmp_path / "shared"


@pytest.fixture
def relays(make_daemon, top):
    sinks = {"archive": directory_sink(top, format="safetensors")}
    return [make_daemon(f"host{host}", sinks=sinks).start() for host in range(2)]


@contextlib.contextmanager
def job(relays, start_step):
    """Ranks 0 and 1 are on the first host, and rank 2 is on the second."""
    shared = {"run": steprelay.new_run(), "start_step": start_step, "world_size": 3, "hosts": 2}
    with contextlib.ExitStack() as cleanup:
        yield [
            cleanup.enter_context(connect(relays[rank // 2], rank=rank, host=rank // 2, **shared))
            for rank in range(3)
        ]


def push(ranks, plan):
    """Rank 2 owns no table."""
    for rank, numbers in plan:
        if rank == 2:
            for step in numbers:
                ranks[2].push_sparse(step, [])
        else:
            push_sparse(ranks[rank], numbers, id_=rank)
        ranks[rank].flush("delivered")


def pieces(**steps_of):
    return {f"sparse_{step}.{rank}" for rank, numbers in steps_of.items() for step in numbers}


def test_ranks_that_are_steps_apart_resume_and_are_set_aside(relays, top):
    with job(relays, 0) as ranks:
        push(ranks, [(0, [1, 2, 3, 4]), (1, [1, 2]), (2, [1, 2, 3])])
        assert names(top / "0") == pieces(rank0=[1, 2, 3, 4], rank1=[1, 2])
        assert names(top / "1") == pieces(rank2=[1, 2, 3])
        written = {file: file.stat().st_mtime_ns for file in top.glob("0/*" + SUFFIX)}
        relays[0].kill()
        (relays[0].journal / "ctr/archive.cursor").unlink()
        relays[0].start()
        push(ranks, [(1, [3])])
        assert {file: file.stat().st_mtime_ns for file in written} == written
        assert not relays[0].events("sink_rewound")
    assert steps(top) == ["sparse_1", "sparse_2", "sparse_3"]

    with job(relays, 2) as ranks:
        push(ranks, [(rank, [3]) for rank in range(3)])
        run = ranks[0].run
    assert names(top / "0") == pieces(rank0=[1, 2, 3], rank1=[1, 2, 3])
    assert len(list(top.glob(f"0/.steprelay/set-aside/{run}/*.done"))) == 3
    assert json.loads((top / f"1/.steprelay/runs/{run}.json").read_text())["start_step"] == 2
    assert "deleted 4 " in cli("compact", top, "--set-aside-life", "0").stdout
    assert steps(top) == ["sparse_1", "sparse_2", "sparse_3"]
    for directory in (top, top / "0"):
        assert "steprelay pull" in compact(directory, 3, check=False).stderr


def test_a_subdirectory_that_lost_a_slow_ranks_piece_gets_it_again(relays, top):
    with job(relays, 0) as ranks:
        push(ranks, [(0, [1, 2, 3]), (2, [1, 2, 3]), (1, [1, 2])])
        relays[0].stop()
        for file in top.glob("0/**/sparse_update_2.rank1*"):
            file.unlink()
        relays[0].start()
        push(ranks, [(1, [3])])
    assert len(relays[0].events("sink_rewound")) == 1
    assert steps(top) == ["sparse_1", "sparse_2", "sparse_3"]


def test_a_job_that_changes_its_number_of_hosts(relays, top):
    def train_alone(start_step, numbers):
        with connect(relays[0], start_step=start_step) as relay:
            push_sparse(relay, numbers)
            relay.flush("delivered")

    train_alone(0, [1, 2])
    with job(relays, 2) as ranks:
        push(ranks, [(rank, [3, 4]) for rank in range(3)])
    train_alone(4, [5])
    with job(relays, 5) as ranks:
        push(ranks, [(rank, [6]) for rank in range(3)])
    assert steps(top) == [f"sparse_{step}" for step in range(1, 7)]
    assert not any(relay.events("sink_rewound") for relay in relays)

"""One relay's part in a run across hosts: it joins nothing, and writes its host's share."""

import numpy as np
import pytest

import steprelay
from support.daemon import eventually
from support.operating import crash, reload, sinks_of
from support.ranks import announcements, dense_for, job, published, push, stream_status
from support.training import connect, directory_sink, manifest, position


@pytest.fixture
def shared(tmp_path):
    return tmp_path / "shared"


@pytest.fixture
def make_host(make_daemon, shared):
    sinks = {"archive": directory_sink(shared, format="safetensors")}
    return lambda name="relay": make_daemon(name, sinks=dict(sinks)).start()


def test_each_piece_goes_out_at_once_and_empty_ones_too(make_host, shared):
    daemon = make_host()
    with job(daemon, 4, ranks=[2, 3], host=1, hosts=2) as (first, second):
        eventually(lambda: list(shared.glob("1/.steprelay/runs/*.done")), "the announcement")
        push(first, [1, 2])
        first.push_dense(2, dense_for(2))
        first.flush("delivered")
        crash(daemon)
        second.push_sparse(1, [])
        second.push_dense(1, dense_for(1))
        second.push_state(1, config={}, weights=[("m", np.ones(2, np.float32))])
        second.flush("delivered")
    pieces = ["sparse_update_1.rank2", "sparse_update_2.rank2", "dense_update_2.rank2"]
    pieces += ["sparse_update_1.rank3", "dense_update_1.rank3", "state_update_1.rank3"]
    assert published(shared / "1") == [f"{name}.safetensors" for name in pieces]
    assert published(shared) == []
    assert stream_status(daemon)["waiting_updates"] == 0


def test_each_share_has_a_chain_of_its_own(make_host, shared):
    daemon = make_host()
    lanes = [(0, 1, shared), (1, 2, shared / "1"), (0, 2, shared / "0"), (1, 3, shared / "1")]
    daemon.cli("sink", "pause", "ctr", "archive")
    run = steprelay.new_run()
    for step, (host, hosts, _) in enumerate([*lanes, lanes[0]], 1):
        options = {"host": host, "hosts": hosts, "run": run + step, "start_step": step - 1}
        with job(daemon, hosts, ranks=[host], **options) as (relay,):
            push(relay, [step])
    daemon.cli("sink", "resume", "ctr", "archive")
    eventually(lambda: daemon.sink()["backlog_updates"] == 0)
    for directory, count in [(shared, 2), (shared / "1", 2), (shared / "0", 1)]:
        manifests = [manifest(directory, name) for name in published(directory)]
        assert len(manifests) == count
        assert [m["previous"] for m in manifests] == [None, *map(position, manifests[:-1])]
    assert not daemon.events("sink_rewound") + daemon.events("sink_failed")


def test_relays_may_swap_their_hosts_in_a_new_run(make_host, shared):
    """The old run's backlog is superseded by then, and must not block its sink."""
    a, b = make_host("a"), make_host("b")
    run = steprelay.new_run()
    with job(a, 2, ranks=[0], host=0, hosts=2, run=run) as (relay,):
        push(relay, [1])
        relay.flush("delivered")
        a.cli("sink", "pause", "ctr", "archive")
        push(relay, [2])
    for host, daemon in enumerate([b, a]):
        with job(daemon, 2, ranks=[host], host=host, hosts=2, run=run + 1, start_step=1) as (
            relay,
        ):
            push(relay, [2])
            daemon.cli("sink", "resume", "ctr", "archive")
            relay.flush("delivered")
    assert manifest(shared / "0", "sparse_update_2.rank0.safetensors")["run"] == run + 1
    assert published(shared / "1") == ["sparse_update_2.rank1.safetensors"]
    assert [found["run"] for found in announcements(shared / "0")] == [run, run + 1]


def test_an_easyrec_sink_refuses_the_run_and_names_the_way(daemon):
    with pytest.raises(steprelay.Refused, match=r"sink archive.*safetensors.*steprelay pull"):
        connect(daemon, run=steprelay.new_run(), rank=0, world_size=2, host=0, hosts=2)
    assert stream_status(daemon)["run"] is None


def test_an_easyrec_sink_that_a_reload_adds_gets_no_piece(make_host):
    daemon = make_host()
    with job(daemon, 2, ranks=[0], host=0, hosts=2) as (relay,):
        push(relay, [1])
        sinks_of(daemon)["plain"] = directory_sink(daemon.home / "plain")
        reload(daemon)
        with pytest.raises(steprelay.Refused, match="steprelay pull"):
            push(relay, [2])
    assert "spans 2 hosts" in daemon.await_sink("blocked", "plain")["last_error"]
    assert published(daemon.home / "plain") == []


def test_a_step_must_fit_a_readers_position(make_host):
    with job(make_host(), 2, ranks=[0], host=0, hosts=2) as (relay,):
        push(relay, [10**11])
        with pytest.raises(steprelay.Refused, match="limit for a run across hosts"):
            push(relay, [10**11 + 1])

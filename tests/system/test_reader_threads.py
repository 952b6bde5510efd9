"""The reader's own threads, through `steprelay tail`, where ThreadSanitizer can watch them."""

import json

import pytest

from support.daemon import cli
from support.ranks import WORLD, job, push, share
from support.training import directory_sink

STEPS = [1, 2, 3, 4]


def steps_in(source):
    lines = cli("tail", source, "--no-wait", "--json").stdout.splitlines()
    return [json.loads(line)["step"] for line in lines]


@pytest.mark.parametrize("kind", ["kafka", "directory"])
def test_tail_joins_the_slices_of_many_hosts(request, make_daemon, tmp_path, kind):
    source = tmp_path / "shared"
    sink = directory_sink(source, format="safetensors")
    if kind == "kafka":
        broker = request.getfixturevalue("broker")
        topic = broker.create_topic(num_partitions=WORLD)
        source, sink = f"kafka://{broker.address}/{topic}", broker.sink(topic, format="safetensors")
    for host in range(WORLD):
        daemon = make_daemon(f"host-{host}", sinks={"out": sink}).start()
        with job(daemon, WORLD, ranks=[host], run=7, host=host, hosts=WORLD) as (relay,):
            for step in STEPS:
                relay.push_sparse(step, share("columns", step, host))
            relay.flush("delivered")
        daemon.stop()
    assert steps_in(source) == STEPS


def test_tail_keeps_the_order_of_a_backlog_that_it_loads_ahead(daemon):
    with job(daemon, 1) as (relay,):
        push(relay, range(1, 21), rows=50_000)
        relay.flush("delivered")
    assert steps_in(daemon.archive) == list(range(1, 21))

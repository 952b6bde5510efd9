"""A DLRM trains through the relay and Kafka, with kills and restores, and its replicas equal it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import steprelay
import steprelay.torch
from steprelay._stale import StaleKeys
from support.broker import new_topic
from support.daemon import cli
from support.dlrm import Dlrm, differences, train_step
from support.training import connect

# The checkpoint that each run restores, and its last step.
RUNS = [(None, 35), (20, 47), (10, 40)]


def train(daemon, checkpoints, restored, last_step):
    model = Dlrm()
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1)
    resume = {"start_step": 0}
    if restored:
        saved = torch.load(checkpoints / f"{restored}.pt")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        resume = saved["relay"]
    with connect(daemon, **resume) as relay:
        tracker = steprelay.torch.Tracker(model, relay)
        for step in range(resume["start_step"] + 1, last_step + 1):
            train_step(model, optimizer)
            tracker.push(step)
            if step % 13 == 0:
                daemon.kill()
            if step % 13 == 1 and daemon.process.returncode is not None:
                daemon.start()
            if step % 10 == 0:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save({**state, "relay": tracker.checkpoint(step)}, checkpoints / f"{step}.pt")
    return model, relay.run


def serve(source, replica, may_end):
    """Returns the runs that it saw."""
    runs = []
    with steprelay.follow(source, wait=True, timeout=0.2) as reader:
        while True:
            is_last_look = may_end.is_set()
            try:
                update = next(reader)
            except steprelay.Timeout:
                if is_last_look and reader.caught_up:
                    return runs
                continue
            steprelay.torch.apply(replica, update)
            runs += [] if update.run in runs else [update.run]


@pytest.mark.parametrize("repair", [True, False])
def test_replicas_end_equal_to_a_trainer_that_restarts(
    make_daemon, broker, tmp_path, monkeypatch, repair
):
    topic, native = new_topic(), tmp_path / "native"
    sinks = {
        "serving": broker.sink(topic, format="safetensors"),
        "native": {"type": "directory", "path": str(native), "format": "safetensors"},
    }
    daemon = make_daemon(sinks=sinks).start()
    if not repair:
        monkeypatch.setattr(steprelay.Relay, "stale_keys", lambda *_, **__: StaleKeys())
    live, trained = Dlrm(), threading.Event()
    with ThreadPoolExecutor() as pool:
        serving = pool.submit(serve, f"kafka://{broker.address}/{topic}", live, trained)
        try:
            results = [train(daemon, tmp_path, *run) for run in RUNS]
        finally:
            trained.set()
        assert serving.result() == [run for _, run in results]
    model = results[-1][0]

    cli("compact", native, "--through", 33)
    assert len(list(native.glob("sparse_update_*.done"))) == 8
    newcomer = Dlrm()
    for update in steprelay.follow(native, wait=False):
        steprelay.torch.apply(newcomer, update)

    if repair:
        assert differences(model, live) == []
    else:
        assert differences(model, live) == ["user.weight", "bags.0.weight"]
    # It never saw what the restores set aside, so it needs no repair.
    assert differences(model, newcomer) == []

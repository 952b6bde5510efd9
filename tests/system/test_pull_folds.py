"""`steprelay pull` where the source, or the copy, is compacted."""

import random

import pytest

from support.daemon import cli
from support.folding import Replica, Trainer, compact, names, replay_plainly


@pytest.fixture(params=["easyrec", "safetensors"])
def trainer(request, make_daemon, tmp_path):
    sink = {"type": "directory", "path": str(tmp_path / "source"), "format": request.param}
    daemon = make_daemon(sinks={"archive": sink}).start()
    with Trainer(daemon, deletes=request.param == "safetensors") as trainer:
        yield trainer


def pull(home, *options):
    cli("pull", home / "source", home / "copy", "--no-wait", *options)
    cli("verify", home / "copy")
    return home / "copy"


def test_keep_last_folds_the_copy(trainer, tmp_path):
    replica = Replica()
    for last in (10, 20):
        trainer.train(10)
        copy = pull(tmp_path, "--keep-last", 2)
        kept = (last - 2, last - 1, last)
        assert names(copy) == {f"{kind}_{step}" for kind in ("sparse", "dense") for step in kept}
        assert replica.catch_up(copy) == Replica().catch_up(copy) == trainer.state


def test_a_copy_follows_folds_and_restores(trainer, tmp_path):
    dice = random.Random(7)
    replica = Replica()
    trainer.train(2)
    for _ in range(8):
        if dice.random() < 0.4:
            trainer.restore(dice.randint(max(1, trainer.step - 4), trainer.step))
        trainer.train(dice.randint(1, 4))
        if dice.random() < 0.5:
            compact(tmp_path / "source", dice.randint(1, trainer.step))
        if dice.random() < 0.7:
            copy = pull(tmp_path, *dice.choice([(), ("--keep-last", 1)]))
            assert replica.catch_up(copy) == trainer.state
            assert Replica().catch_up(copy) == replay_plainly(copy) == trainer.state

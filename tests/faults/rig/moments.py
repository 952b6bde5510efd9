"""When a random fault strikes."""

import time

from support.daemon import PATIENCE


def await_random_moment(relay, trainer, dice):
    """Either while a daemon that was just spawned recovers, or in the midst of the load."""
    if dice.random() < 0.15:
        time.sleep(dice.uniform(0, 0.04))
        return
    target = len(relay.ledger.updates) + dice.randint(1, 50)
    deadline = time.monotonic() + PATIENCE
    # Polled faster than `eventually` does, which would mostly find the trainer waiting.
    while len(relay.ledger.updates) < target:
        trainer.assert_alive()
        assert relay.process.poll() is None, relay.log_path.read_text()[-6000:]
        assert time.monotonic() < deadline, f"the load has stalled: {relay.status()}"
        time.sleep(0.001)
    time.sleep(dice.uniform(0, 0.005))

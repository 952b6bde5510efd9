"""A relay for a PyTorch model, and its replica."""

import steprelay
import steprelay.torch


def start_native(daemon):
    daemon.config["streams"]["ctr"]["sinks"]["archive"]["format"] = "safetensors"
    return daemon.start()


def replicate(daemon, relay, replica, **start):
    """Brings it up to date. Returns the first table's keys in each sparse update."""
    relay.flush("delivered")
    keys = []
    for update in steprelay.follow(daemon.archive, wait=False, **start):
        steprelay.torch.apply(replica, update)
        if update.kind == "sparse":
            keys.append([key for rows in update.rows if rows.id == 0 for key in rows.keys.tolist()])
    return keys

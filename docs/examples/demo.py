"""Trains a click model that pushes as it learns, then rebuilds it from the sink's files."""

from __future__ import annotations

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Iterator

import numpy as np

import steprelay
from click_model import TABLE_ROWS, Model, Update, train
from replay import replay

STREAM = "clicks"
TOPIC = "steprelay-demo"
STEPS = 1000
PUSH_EVERY = 20
TIMEOUT = 30


def push(relay: steprelay.Relay, update: Update) -> None:
    rows = [
        steprelay.Rows(id_, keys, values, name=name)
        for id_, (name, (keys, values)) in enumerate(zip(TABLE_ROWS, update.tables))
    ]
    relay.push_sparse(update.step, rows)
    relay.push_dense(update.step, [steprelay.Tensor(*entry) for entry in enumerate(update.dense)])


@contextlib.contextmanager
def running_daemon(program: str, scratch: Path, brokers: str | None) -> Iterator[None]:
    sinks = {"files": {"type": "directory", "path": str(scratch / "updates")}}
    if brokers:
        sinks["kafka"] = {"type": "kafka", "brokers": brokers, "topic": TOPIC}
    config = {
        "socket": {"path": str(scratch / "relay.sock")},
        "journal": {"dir": str(scratch / "journal")},
        "log": {"level": "warning"},
        "streams": {STREAM: {"sinks": sinks}},
    }
    config_path = scratch / "config.yaml"
    config_path.write_text(json.dumps(config, ensure_ascii=False), "utf-8")  # JSON is YAML too
    command = [program, "--config", str(config_path)]
    if subprocess.call([*command, "--check"], stdout=subprocess.DEVNULL):
        sys.exit("The daemon refused the demo's config. Is BROKERS a list of host:port?")
    with subprocess.Popen(command) as daemon:
        try:
            yield
        finally:
            daemon.terminate()
    if daemon.returncode:
        sys.exit(f"The daemon ended with status {daemon.returncode}.")


def train_and_push(model: Model, socket: Path) -> None:
    push_seconds = []
    push_bytes = []

    with steprelay.connect(STREAM, socket=str(socket), start_step=0, timeout=TIMEOUT) as relay:

        def publish(update: Update) -> None:
            began = time.perf_counter()
            push(relay, update)
            push_seconds.append(time.perf_counter() - began)
            arrays = [*(array for table in update.tables for array in table), *update.dense]
            push_bytes.append(sum(array.nbytes for array in arrays))

        print(f"Training for {STEPS} steps, with a push every {PUSH_EVERY}.", flush=True)
        began = time.perf_counter()
        losses = train(model, STEPS, PUSH_EVERY, publish)
        seconds = time.perf_counter() - began
        relay.flush("delivered")

    first, last = statistics.mean(losses[:PUSH_EVERY]), statistics.mean(losses[-PUSH_EVERY:])
    print(f"Log loss went from {first:.3f} to {last:.3f}.")
    print(
        f"{len(push_seconds)} pushes of {sum(push_bytes) / 2**20:.1f} MiB in all cost "
        f"{sum(push_seconds) * 1e3:.1f} ms: a median of "
        f"{statistics.median(push_seconds) * 1e3:.2f} ms, and "
        f"{sum(push_seconds) / seconds:.1%} of the {seconds:.1f} s of training."
    )


def rebuild_and_compare(model: Model, directory: Path) -> None:
    tables = [np.zeros_like(table) for table in model.tables]
    dense = [np.zeros_like(tensor) for tensor in model.dense]
    frames = replay(directory, tables, dense)
    pairs = list(zip(tables + dense, model.tables + model.dense))
    if any(rebuilt.tobytes() != trained.tobytes() for rebuilt, trained in pairs):
        sys.exit(f"The model rebuilt from {frames} files differs from the trainer's.")
    weights = sum(trained.size for _, trained in pairs)
    print(f"Rebuilt from {frames} files, all {weights:,} weights equal the trainer's bit for bit.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--daemon", default="steprelayd", help="the daemon's program")
    parser.add_argument("--brokers", metavar="HOST:PORT", help=f"also write the topic {TOPIC}")
    options = parser.parse_args()

    model = Model()
    with tempfile.TemporaryDirectory(prefix="steprelay-demo-") as name:
        scratch = Path(name)
        print(f"Starting steprelayd with a directory sink in {scratch}.", flush=True)
        with running_daemon(options.daemon, scratch, options.brokers):
            try:
                train_and_push(model, scratch / "relay.sock")
            except steprelay.Error as error:
                sys.exit(f"The demo failed: {error}")
        rebuild_and_compare(model, scratch / "updates")
    if options.brokers:
        print(f"Kafka at {options.brokers} confirmed the same frames in the topic {TOPIC}.")


if __name__ == "__main__":
    main()

"""The demo's training loop, publishing at every step in each way."""

import struct

import numpy as np

import steprelay
from bench import inline
from bench.harness import interleave, timed
from click_model import Model, train
from demo import push
from replay import replay

STEPS = 300


def publish_inline(directory, update):
    ids = range(len(update.tables))
    for kind, counts, arrays in (
        (1, [len(keys) for keys, _ in update.tables], [a for t in update.tables for a in t]),
        (0, [tensor.size for tensor in update.dense], update.dense),
    ):
        numbers = [
            kind,
            len(counts),
            update.step,
            *(n for pair in zip(ids, counts, strict=True) for n in pair),
        ]
        frame = inline.grow_frame(struct.pack(f"<{len(numbers)}i", *numbers), arrays)
        name = f"{'sparse' if kind else 'dense'}_update_{update.step}"
        inline.write_with_flag(directory, name, [frame])


def check_rebuilds(model, directory):
    tables, dense = ([np.zeros_like(a) for a in arrays] for arrays in (model.tables, model.dense))
    assert replay(directory, tables, dense) == 2 * STEPS
    assert all(map(np.array_equal, tables + dense, model.tables + model.dense))


def run_training(bench):
    def silent():
        return timed(train, Model(), STEPS, 1, lambda _: None)

    def with_inline():
        model = Model()
        with bench.folder() as directory:
            seconds = timed(train, model, STEPS, 1, lambda u: publish_inline(directory, u))
            check_rebuilds(model, directory)
        return seconds

    def with_relay():
        model = Model()
        with bench.daemon() as daemon, steprelay.connect("ctr", daemon.socket) as relay:
            seconds = timed(train, model, STEPS, 1, lambda update: push(relay, update))
            relay.flush("delivered")
            check_rebuilds(model, daemon.archive)
        return seconds

    sides = {"none": silent, "inline to files, unsynced": with_inline, "the relay": with_relay}
    times = interleave(bench.rounds(7), sides)
    rates = {side: {n: STEPS / t for n, t in samples.items()} for side, samples in times.items()}
    for side in list(sides)[1:]:
        measure = "demo's training, publishing every step / never"
        bench.report.ratio(
            measure, side, rates[side], rates["none"], None, lambda r: f"{r:.0f} steps/s", True
        )

"""Many trainers on one relay, each a process with a stream of its own."""

import contextlib
import multiprocessing
import os
import time

from bench.harness import MIB, Trainer, interleave
from bench.workloads import Workload
from support.training import directory_sink

TRAINERS = 16
UPDATES = 1600


def serve(pipe, daemon, workload, stream):
    """Takes (count, level) and answers when that began and ended, or takes "check" or None."""
    buffer_bytes = 256 * MIB if workload.name == "dlrm" else 64 * MIB
    with Trainer(daemon, workload, stream, buffer_bytes=buffer_bytes) as trainer:
        while order := pipe.recv():
            began = time.monotonic()
            if order == "check":
                trainer.check(daemon.home / "sinks" / stream)
            elif order == "flood":
                while not pipe.poll():
                    trainer.push()
                trainer.relay.flush("delivered")
            else:
                trainer.push(order, "delivered")
            pipe.send((began, time.monotonic()))


@contextlib.contextmanager
def trainer_process(*arguments):
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=serve, args=(theirs, *arguments))
    process.start()
    theirs.close()
    try:
        yield ours
        ours.send(None)
        process.join()
    finally:
        process.kill()


def ask(pipes, order):
    for pipe in pipes:
        pipe.send(order)
    return [pipe.recv() for pipe in pipes]


def run_neighbours(bench):
    small, large = Workload("small"), Workload("dlrm")
    with contextlib.ExitStack() as cleanup:
        daemon = cleanup.enter_context(bench.daemon())
        daemon.stop()
        daemon.config["streams"] = {
            "*": {"sinks": {"files": directory_sink(daemon.home / "sinks/{stream}")}}
        }
        daemon.start()
        pipes = [
            cleanup.enter_context(trainer_process(daemon, small, f"small-{n}"))
            for n in range(TRAINERS)
        ]
        neighbour = cleanup.enter_context(trainer_process(daemon, large, "large"))

        def side(trainers, flooded=False):
            if flooded:
                neighbour.send("flood")
                time.sleep(0.2)
            spans = ask(trainers, UPDATES // len(trainers))
            if flooded:
                ask([neighbour], "check")
                neighbour.recv()
            ask(trainers, "check")
            os.sync()
            durations.append([end - began for began, end in spans])
            return max(end for _, end in spans) - min(began for began, _ in spans)

        durations = []
        unevenness = []

        def flooded():
            seconds = side(pipes, flooded=True)
            unevenness.append(max(durations[-1]) / min(durations[-1]))
            return seconds

        sides = {"one": lambda: side(pipes[:1]), "many": lambda: side(pipes), "flooded": flooded}
        times = interleave(bench.rounds(5), sides)

    size, report = UPDATES * small.bytes, bench.report
    report.rate_ratio("16 trainers / one", "small", size, times["many"], times["one"], (">=", 1))
    measure = "16 trainers beside a dlrm flood / without it"
    report.rate_ratio(measure, "small", size, times["flooded"], times["many"])
    worst = max(unevenness[1:])
    measure = "beside that flood, the slowest trainer's time / the fastest's"
    report.add(measure, "small", f"**{worst:.3g}x** in the worst round")

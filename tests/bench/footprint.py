"""The daemon's memory, how its time grows with size, and what it costs when idle."""

import contextlib
import re
import threading
import time
from pathlib import Path

from bench import topics
from bench.harness import GIB, MIB, Trainer, cpu_seconds, interleave, timed
from bench.workloads import Workload

BASE_MEMORY_MIB = 32
KAFKA_MEMORY_MIB = 2 * 64


@contextlib.contextmanager
def peak_memory(bench, case, daemon, limit=BASE_MEMORY_MIB):
    """Samples RssAnon every 5 ms, through restarts."""
    peak = 0
    done = threading.Event()

    def watch():
        nonlocal peak
        while not done.wait(0.005):
            with contextlib.suppress(OSError):
                status = Path(f"/proc/{daemon.process.pid}/status").read_text()
                # Between fork and exec it still has this process's memory.
                if "steprelayd" in status and (found := re.search(r"RssAnon:\s+(\d+)", status)):
                    peak = max(peak, int(found[1]) / 1024)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
    figure = f"**{peak:.1f} MiB**"
    bench.report.add("daemon's peak anonymous memory", case, figure, ("<=", limit), peak)


def drain_after_restart(daemon, trainer, count):
    """Builds a backlog. Gives the time from a kill until all of it is delivered."""
    daemon.cli("sink", "pause", "ctr", "archive")
    trainer.push(count, "durable")
    daemon.kill()
    began = time.perf_counter()
    daemon.start().cli("sink", "resume", "ctr", "archive")
    trainer.relay.flush("delivered")
    seconds = time.perf_counter() - began
    trainer.check(daemon.archive)
    return seconds


def run_memory(bench):
    huge = Workload("1 GiB", (26, 16 * 4964, 128))
    for inline in (False, True):
        with bench.daemon() as daemon, Trainer(daemon, huge, inline=inline) as trainer:
            with peak_memory(bench, "a 1 GiB update" + ", inline" * inline, daemon):
                trainer.push(1, "delivered")
            trainer.check(daemon.archive)
    with (
        topics.topic(bench.broker) as topic,
        bench.daemon(sinks={"serving": bench.broker.sink(topic)}) as daemon,
        Trainer(daemon, huge) as trainer,
        contextlib.closing(topics.Consumer(bench.broker, topic)) as consumer,
    ):
        with peak_memory(
            bench, "a 1 GiB update, Kafka", daemon, BASE_MEMORY_MIB + KAFKA_MEMORY_MIB
        ):
            trainer.push(1, "delivered")
            daemon.kill()
            daemon.start()
            trainer.relay.flush("delivered")
        consumer.start()
        huge.check_parts(1, consumer.take(huge.bytes))

    tiny = Workload("tiny", (1, 16, 16))
    count = bench.rounds(100_000)
    with (
        topics.topic(bench.broker) as topic,
        bench.daemon(sinks={"serving": bench.broker.sink(topic)}) as daemon,
        Trainer(daemon, tiny) as trainer,
        contextlib.closing(topics.Consumer(bench.broker, topic)) as consumer,
    ):
        with peak_memory(
            bench,
            f"a backlog of {count:,} updates, Kafka",
            daemon,
            BASE_MEMORY_MIB + KAFKA_MEMORY_MIB,
        ):
            daemon.cli("sink", "pause", "ctr", "serving")
            trainer.push(count, "durable")
            daemon.cli("sink", "resume", "ctr", "serving")
            trainer.relay.flush("delivered")
        consumer.start()
        for step in trainer.unchecked_steps():
            tiny.check_parts(step, consumer.take(tiny.bytes))

    large = Workload("dlrm")
    for workload, count in ((large, large.count_for(10 * GIB)), (tiny, 100_000)):
        count = bench.rounds(count)
        case = f"a backlog of {count:,} updates, {count * workload.bytes / MIB:,.0f} MiB"
        with (
            bench.daemon(journal={"max_bytes": "16GiB"}) as daemon,
            Trainer(daemon, workload) as trainer,
            peak_memory(bench, case, daemon),
        ):
            drain_after_restart(daemon, trainer, count)


def growth_side(bench, cleanup, workload, backlog):
    daemon = cleanup.enter_context(bench.daemon())
    trainer = cleanup.enter_context(Trainer(daemon, workload))

    def push():
        seconds = timed(trainer.push, 4, "delivered")
        trainer.check(daemon.archive)
        return seconds

    return (lambda: drain_after_restart(daemon, trainer, backlog)) if backlog else push


def run_growth(bench):
    for case, rounds, *sizes in (
        ("rows, from easyrec", 9, ((17, 3427, 16), 0), ((17, 34270, 16), 0)),
        ("tables, from 1,600 of 32 rows", 9, ((1600, 32, 16), 0), ((16000, 32, 16), 0)),
        ("backlog, from 2,000 tiny, with a restart", 3, ((1, 16, 16), 2000), ((1, 16, 16), 20000)),
    ):
        with contextlib.ExitStack() as cleanup:
            sides = {
                name: growth_side(bench, cleanup, Workload(name, shape), backlog)
                for name, (shape, backlog) in zip(("once", "tenfold"), sizes, strict=True)
            }
            times = interleave(bench.rounds(rounds), sides)
        measure = "time to delivered at ten times the size"
        bench.report.ratio(measure, case, times["tenfold"], times["once"], ("<=", 11))


def run_idle(bench):
    seconds = bench.rounds(20)
    with topics.topic(bench.broker) as topic, bench.folder() as files:
        sinks = {
            "serving": bench.broker.sink(topic),
            "archive": {"type": "directory", "path": str(files)},
        }
        with (
            bench.daemon(sinks=sinks, metrics={"listen": "127.0.0.1:0"}) as daemon,
            Trainer(daemon, Workload("small"), buffer_bytes=MIB) as trainer,
        ):
            trainer.push(1, "delivered")
            time.sleep(2)
            before = cpu_seconds(daemon.process)
            time.sleep(seconds)
            percent = 100 * (cpu_seconds(daemon.process) - before) / seconds
    case = "a trainer, Kafka and a directory"
    bench.report.add("idle CPU", case, f"**{percent:.3f}%** of a core", ("<=", 0.1), percent)

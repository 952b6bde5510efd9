"""The reader against reading the same bytes, from a directory and from a topic."""

import contextlib
import os

import numpy as np

import steprelay
from bench import topics
from bench.harness import GIB, MIB, Trainer, interleave, timed
from support.daemon import PATIENCE
from support.reading import url

ROUNDS = 7
HISTORY_BYTES = {"small": 128 * MIB, "easyrec": 512 * MIB, "dlrm": GIB}
FORMATS = ("easyrec", "safetensors")
TARGET = ("<=", 1.5)


def follow(source, count):
    with steprelay.follow(source, wait=False, timeout=PATIENCE) as reader:
        assert sum(1 for _ in reader) == count


def check(source, workload, count):
    with steprelay.follow(source, wait=False, timeout=PATIENCE) as reader:
        for update, step in zip(reader, range(1, count + 1), strict=True):
            workload.stamp(step)
            assert update.step == step
            for rows, (id_, keys, values) in zip(update.rows, workload.tables, strict=True):
                assert rows.id == id_
                assert np.array_equal(rows.keys, keys)
                assert np.array_equal(rows.values, values)


def flagged(directory):
    return [f"{directory}/{name[:-5]}" for name in os.listdir(directory) if name.endswith(".done")]


def read_files(directory):
    for path in flagged(directory):
        with open(path, "rb", buffering=0) as file:
            file.read()


def read_files_and_manifests(directory):
    read_files(directory)
    for entry in os.scandir(directory / ".steprelay/manifests"):
        with open(entry.path, "rb", buffering=0) as file:
            file.read()


def read_files_into(directory, buffer):
    for path in flagged(directory):
        with open(path, "rb", buffering=0) as file:
            file.readinto(buffer)


def evict(directory):
    for path in directory.rglob("*"):
        fd = os.open(path, os.O_RDONLY)
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(fd)


def from_directory(bench, workload, directory, count):
    check(directory, workload, count)
    buffer = bytearray(workload.bytes + MIB)
    sides = {
        "reader": lambda: timed(follow, directory, count),
        "plain": lambda: timed(read_files, directory),
        "whole": lambda: timed(read_files_and_manifests, directory),
        "buffer": lambda: timed(read_files_into, directory, buffer),
    }
    cached = interleave(bench.rounds(ROUNDS), sides)
    uncached = interleave(
        bench.rounds(ROUNDS),
        {name: lambda name=name: evict(directory) or sides[name]() for name in ("reader", "plain")},
    )
    label = f"{workload.name}, {directory.name}"
    for measure, times, other, target in (
        ("reading a directory / read(), from disk", uncached, "plain", TARGET),
        ("reading a directory / read(), cached", cached, "plain", TARGET),
        ("reading a directory / read() of frames and manifests, cached", cached, "whole", None),
        ("reading a directory / read() into one buffer, cached", cached, "buffer", None),
    ):
        bench.report.ratio(measure, label, times["reader"], times[other], target)


def fill(bench, workload, sink):
    count = workload.count_for(HISTORY_BYTES[workload.name])
    with bench.daemon(sinks={"out": sink}) as daemon, Trainer(daemon, workload) as trainer:
        trainer.push(count, "delivered")
    os.sync()
    return count


def run_read_directory(bench):
    for workload in bench.workloads:
        for format_ in FORMATS:
            with bench.folder() as home:
                sink = {"type": "directory", "path": str(home / format_), "format": format_}
                from_directory(bench, workload, home / format_, fill(bench, workload, sink))


def consume(broker, topic, workload, count):
    """Like the reader, it connects first and closes in the end."""
    with contextlib.closing(topics.Consumer(broker, topic, wait_ms=25)) as consumer:
        consumer.start()
        for _ in range(count):
            consumer.take(workload.bytes)


def from_topic(bench, workload, topic, format_):
    broker = bench.broker
    count = fill(bench, workload, broker.sink(topic, format=format_))
    check(url(broker, topic), workload, count)
    sides = {
        "reader": lambda: timed(follow, url(broker, topic), count),
        "bare": lambda: timed(consume, broker, topic, workload, count),
    }
    times = interleave(bench.rounds(ROUNDS), sides)
    label = f"{workload.name}, {format_}"
    bench.report.ratio(
        "reading a topic / bare consumer", label, times["reader"], times["bare"], TARGET
    )


def run_read_kafka(bench):
    for workload in bench.workloads:
        for format_ in FORMATS:
            with topics.topic(bench.broker) as topic:
                from_topic(bench, workload, topic, format_)

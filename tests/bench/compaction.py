"""What compaction costs, and what it saves a new replica."""

import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np

import steprelay
from bench.footprint import peak_memory
from bench.harness import GIB, MIB, interleave, median, settled, show_time, timed
from support.daemon import BUILD, PATIENCE, cli, eventually

TABLES = 4
TABLE_ROWS = 1_000_000
WIDTH = 32
LOOKUPS = 8192
ZIPF_EXPONENT = 1.2
LIMIT = 128 * MIB


def connect(daemon):
    return steprelay.connect("ctr", daemon.socket, timeout=10 * PATIENCE)


def empty_model():
    return np.full((TABLES, TABLE_ROWS, WIDTH), 0, np.float32)


def train_with_zipf_keys(daemon, steps):
    random = np.random.default_rng(0)
    model = empty_model()
    scattered = random.permutation(TABLE_ROWS)
    with connect(daemon) as relay:
        for step in range(1, steps + 1):
            tables = []
            for id_ in range(TABLES):
                keys = np.unique(scattered[random.zipf(ZIPF_EXPONENT, LOOKUPS) % TABLE_ROWS])
                model[id_, keys] = random.random((len(keys), WIDTH), np.float32)
                tables.append(steprelay.Rows(id_, keys, model[id_, keys]))
            relay.push_sparse(step, tables)
        relay.flush("delivered")
    return model


def catch_up(directory, model):
    replica = empty_model()
    began = time.perf_counter()
    with steprelay.follow(directory, wait=False) as reader:
        for update in reader:
            for table in update.rows:
                replica[table.id][table.keys] = table.values
    seconds = time.perf_counter() - began
    assert np.array_equal(replica, model)
    return seconds


def frame_bytes(directory):
    return sum(path.stat().st_size for path in directory.glob("sparse_update_*"))


def compact_copy(directory, copy, through):
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(directory, copy)
    os.sync()
    return settled(timed(cli, "compact", copy, "--through", through))


def run_compaction(bench):
    steps = max(10, bench.rounds(1000))
    case = f"{steps:,} Zipf updates"
    with bench.daemon() as daemon, bench.folder() as copies:
        model = train_with_zipf_keys(daemon, steps)
        whole, folded = daemon.archive, copies / "all"
        sides = {
            "all": lambda: compact_copy(whole, folded, steps),
            "tenth": lambda: compact_copy(whole, copies / "tenth", steps // 10),
        }
        folding = interleave(bench.rounds(3), sides)
        sides = {path: lambda path=path: catch_up(path, model) for path in (whole, folded)}
        reading = interleave(bench.rounds(5), sides)
        sizes = f"{frame_bytes(whole) / MIB:,.0f} MiB into {frame_bytes(folded) / MIB:,.0f} MiB"
    report = bench.report
    report.ratio("catch-up, before / after compaction", case, reading[whole], reading[folded])
    report.add("compaction", case, f"**{show_time(median(folding['all']))}** ({sizes})")
    measure = "compaction of ten times the updates"
    report.ratio(measure, case, folding["all"], folding["tenth"], ("<=", 11))


class DistinctRows:
    """No key repeats, and the keys alone are larger than the limit."""

    ROWS = 1 << 19
    WIDTH = 4
    SCATTER = 0x2545F4914F6CDD1D

    def __init__(self, total_bytes):
        self.steps = max(4, total_bytes // (self.ROWS * (8 + 4 * self.WIDTH)))

    def values_of(self, keys):
        return np.repeat(np.float32(keys & 0xFFFF)[:, None], self.WIDTH, axis=1)

    def push(self, daemon):
        with connect(daemon) as relay:
            for step in range(1, self.steps + 1):
                keys = (np.arange(self.ROWS) + step * self.ROWS) * self.SCATTER
                relay.push_sparse(step, [steprelay.Rows(0, keys, self.values_of(keys))])
            relay.flush("delivered")

    def check(self, directory):
        count = 0
        for update in steprelay.follow(directory, wait=False):
            (table,) = update.rows
            assert np.array_equal(table.values, self.values_of(table.keys))
            count += len(table.keys)
        assert count == self.steps * self.ROWS


def compact_within_limit(directory, through):
    """Gives its peak resident memory in MiB. wait4 would report this process's, from the fork."""
    command = [BUILD / "steprelay", "compact", directory, "--through", str(through)]
    process = subprocess.Popen(["prlimit", f"--data={LIMIT}", *command], stdout=subprocess.DEVNULL)
    status = Path(f"/proc/{process.pid}/status")
    peak = 0
    while process.poll() is None:
        if found := re.search(r"VmHWM:\s+(\d+)", status.read_text()):
            peak = int(found[1]) / 1024
        time.sleep(0.005)
    assert process.returncode == 0
    return peak


def run_large_fold(bench):
    rows = DistinctRows(int(bench.scale * GIB))
    with bench.daemon() as daemon, bench.folder() as copies:
        rows.push(daemon)
        case = f"{frame_bytes(daemon.archive) / MIB:,.0f} MiB, all keys distinct"
        copy = shutil.copytree(daemon.archive, copies / "copy")
        os.sync()
        began = time.perf_counter()
        peak = compact_within_limit(copy, rows.steps)
        figure = f"**{peak:.1f} MiB** (in {show_time(time.perf_counter() - began)})"
        bench.report.add("compact's peak memory", case, figure, ("<=", LIMIT // MIB), peak)
        rows.check(copy)

        daemon.stop()
        daemon.config["streams"]["ctr"]["sinks"]["archive"]["compact"] = {"keep_last": 1}
        with peak_memory(bench, f"compacting {case}", daemon):
            daemon.start()
            eventually(lambda: len(list(daemon.archive.glob("*.done"))) <= 2, "the fold")
        rows.check(daemon.archive)

"""The queue, while the daemon is dead, frozen or full."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import steprelay
from steprelay import Refused, Rows, Tensor, Timeout
from support.client import delivered, frames_for, frozen, impatient, push
from support.daemon import eventually
from support.frames import flagged_frames, table_for
from support.training import connect

both_modes = pytest.mark.parametrize("inline", [False, True], ids=["shared", "inline"])


def test_connect_waits_for_the_daemon_named_by_the_environment(make_daemon, monkeypatch):
    daemon = make_daemon()
    monkeypatch.setenv("STEPRELAY_SOCKET", daemon.socket)
    daemon.spawn()
    with steprelay.connect("ctr", buffer_bytes=4096) as relay:
        push(relay, 1)
        assert delivered(relay, daemon) == frames_for({1: 4})


@both_modes
def test_what_a_killed_daemon_never_read_goes_again(daemon, inline):
    with connect(daemon, inline=inline) as relay:
        push(relay, 1)
        relay.flush()
        with frozen(daemon):
            push(relay, 2)
            daemon.kill()
        push(relay, 3)
        assert relay.durable_step == 1
        daemon.start()
        assert delivered(relay, daemon) == frames_for({1: 4, 2: 4, 3: 4})


@both_modes
def test_kills_under_a_pushing_trainer(daemon, inline):
    def restart_thrice():
        for step in (10, 40, 70):
            eventually((daemon.archive / f"sparse_update_{step}.done").exists)
            daemon.kill()
            daemon.start()

    with connect(daemon, inline=inline, buffer_bytes=65536) as relay, ThreadPoolExecutor() as pool:
        restarts = pool.submit(restart_thrice)
        rows = {}
        for step in range(120):
            rows[step] = 100 + step
            push(relay, step, rows[step])
        restarts.result()
        assert delivered(relay, daemon) == frames_for(rows)


def test_the_rules_still_cover_the_queue_after_a_reconnect(daemon):
    with connect(daemon) as relay:
        daemon.stop()
        push(relay, 5)
        daemon.start()
        _, keys, values = table_for(6)
        with pytest.raises(Refused, match="row width is 3") as refusal:
            relay.push_sparse(6, [Rows(0, keys, values[:, :3])])
        assert refusal.value.dropped == []
        with pytest.raises(Refused, match="step 5 is not above"):
            push(relay, 5)
        assert delivered(relay, daemon) == frames_for({5: 4})


def test_durable_step_waits_for_every_kind(daemon):
    with connect(daemon) as relay:
        push(relay, 10)
        eventually(lambda: relay.durable_step == 10)
        daemon.stop()
        relay.push_dense(10, [Tensor(0, np.zeros(1, np.float32))])
        assert relay.durable_step == 9
        daemon.start()
        eventually(lambda: relay.durable_step == 10)


@pytest.mark.parametrize(("rows", "fitting"), [(10_000, 4), (0, 1024)], ids=["bytes", "updates"])
def test_a_full_queue_times_out_and_the_push_can_be_made_again(daemon, rows, fitting):
    with connect(daemon) as relay:
        daemon.stop()
        for step in range(fitting):
            push(relay, step, rows)
        with impatient(relay), pytest.raises(
            Timeout, match=f"not taken.*no daemon at {daemon.socket}"
        ):
            push(relay, fitting, 10_000)
        daemon.start()
        push(relay, fitting, 10_000)
        earlier = dict.fromkeys(range(fitting), rows) if rows else {}
        assert delivered(relay, daemon) == frames_for({**earlier, fitting: 10_000})


def test_a_push_that_was_half_sent_is_not_taken(daemon):
    with connect(daemon, inline=True) as relay:
        push(relay, 1)
        with frozen(daemon), impatient(relay), pytest.raises(Timeout, match="not taken"):
            push(relay, 2, rows=1_000_000)
        push(relay, 2)
        assert delivered(relay, daemon) == frames_for({1: 4, 2: 4})


def test_a_full_journal_is_named_in_the_timeout(make_daemon):
    daemon = make_daemon(journal={"max_bytes": "4MiB"}).start()
    with connect(daemon, buffer_bytes=16 << 20) as relay:
        daemon.cli("sink", "pause", "ctr", "archive")
        steps = itertools.count()
        taken = {}

        def times_out():
            step = next(steps)
            try:
                push(relay, step, 10_000)
            except Timeout as timeout:
                return "journal" in str(timeout)
            taken[step] = 10_000
            return False

        with impatient(relay):
            eventually(times_out)
        daemon.cli("sink", "resume", "ctr", "archive")
        assert delivered(relay, daemon) == frames_for(taken)


def test_a_flush_names_the_sink_that_holds_it_and_survives_a_restart(make_daemon, tmp_path):
    sinks = {name: {"type": "directory", "path": str(tmp_path / name)} for name in ("fast", "slow")}
    daemon = make_daemon(sinks=sinks).start()
    with connect(daemon) as relay, ThreadPoolExecutor() as pool:
        daemon.cli("sink", "pause", "ctr", "slow")
        push(relay, 1)
        relay.flush("delivered", sinks=["fast"])
        assert flagged_frames(tmp_path / "fast") == frames_for({1: 4})

        def names_the_sink():
            with pytest.raises(Timeout) as timeout:
                relay.flush("delivered", timeout=0.1)
            return "slow" in str(timeout.value).split(daemon.socket)[0]

        eventually(names_the_sink)
        flush = pool.submit(relay.flush, "delivered")
        daemon.kill()
        daemon.start()
        daemon.cli("sink", "resume", "ctr", "slow", check=False)
        flush.result()
        assert flagged_frames(tmp_path / "slow") == frames_for({1: 4})


def test_close_reports_what_is_not_durable(daemon):
    relay = connect(daemon)
    daemon.stop()
    push(relay, 1)
    relay.timeout = 0
    with pytest.raises(Timeout, match=r"no daemon.*sparse step 1$") as timeout:
        relay.close()
    assert timeout.value.dropped == [("sparse", 1)]
    relay.close()
    with pytest.raises(Refused, match="closed"):
        push(relay, 2)

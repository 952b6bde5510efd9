"""`steprelay status` and `steprelay sink`."""

import json
import os
import re
import signal
import subprocess

import numpy as np
import pytest

from support.daemon import BUILD, ROOT, cli, eventually
from support.frames import dense_frame, flagged_frames
from support.terminal import Terminal

FRAMES = ROOT / "tests/data/easyrec-frames"
CLEAR_SCREEN = "\x1b[H\x1b[2J"


def row(table, name):
    (line,) = (line for line in table.splitlines() if line.startswith(f"{name} "))
    return re.split(" {2,}", line)


def push(daemon, case):
    daemon.cli("push", "ctr", FRAMES / case, "--width", 4, "--wait", "durable")


def test_a_healthy_daemon(daemon):
    daemon.cli("push", "ctr", FRAMES / "dense")
    table = daemon.cli("status").stdout
    assert f"(pid {daemon.process.pid}, " in table
    assert "is healthy\n" in table
    assert row(table, "ctr")[:5] == ["ctr", "ok", "-", "70", "1"]
    assert row(table, "ctr/archive") == ["ctr/archive", "ok", "70", "-", "-", str(daemon.archive)]


def test_the_manual_lists_the_reports_fields(daemon):
    manual = (ROOT / "docs/cli.md").read_text()
    report = daemon.status()
    for field in [*report, *report["streams"]["ctr"], *daemon.sink()]:
        assert re.search(rf"`{field}[`.]", manual), field


def test_trouble_shows_in_the_table_and_the_exit_code(make_daemon, tmp_path):
    obstacle = tmp_path / "a file\x9b\u202e"
    obstacle.touch()
    daemon = make_daemon(sinks={"archive": {"type": "directory", "path": f"{obstacle}/x"}}).start()
    push(daemon, "dense")
    eventually(lambda: daemon.sink()["last_error"] and daemon.sink()["backlog_updates"])
    done = daemon.cli("status", check=False)
    assert done.returncode == 1
    assert "NOT HEALTHY" in done.stdout
    cells = row(done.stdout, "ctr/archive")
    assert cells[1] in ("RETRYING", "BLOCKED")
    assert cells[3].startswith("1 (")
    assert cells[5] == rf"{tmp_path}/a file\xc2\x9b\xe2\x80\xae/x"
    assert re.search("^ctr/archive: .*Not a directory", done.stdout, re.MULTILINE)
    assert done.stdout.isascii()

    assert daemon.cli("status", "--json").stdout.isascii()
    assert daemon.sink()["destination"] == f"{obstacle}/x"
    assert daemon.cli("status", "--json", "--check", check=False).returncode == 1


def test_an_optional_sink_is_marked_and_leaves_the_daemon_healthy(make_daemon, tmp_path):
    (tmp_path / "file").touch()
    sinks = {"archive": {"type": "directory", "path": f"{tmp_path}/file/x", "required": False}}
    daemon = make_daemon(sinks=sinks, journal={"max_bytes": "64KiB"}).start()
    eventually(lambda: daemon.sink()["last_error"])
    assert row(daemon.cli("status").stdout, "ctr/archive")[1].endswith(" (optional)")
    for step in range(1, 9):
        (tmp_path / "frame").write_bytes(dense_frame(step, [(0, np.ones(9000, np.float32))]))
        daemon.cli("push", "ctr", tmp_path / "frame", "--wait", "durable")
    eventually(lambda: "(left behind)" in daemon.cli("status", check=False).stdout)


def test_a_rejected_reload_is_shown(daemon):
    daemon.config_path.write_text("strems:")
    daemon.process.send_signal(signal.SIGHUP)
    eventually(lambda: daemon.status()["config_error"])
    assert re.search("^config: .*:1: strems", daemon.cli("status").stdout, re.MULTILINE)


def test_the_option_wins_over_the_variable(daemon, tmp_path):
    assert cli("status", "--json", env={**os.environ, "STEPRELAY_SOCKET": daemon.socket}).stdout
    elsewhere = {**os.environ, "STEPRELAY_SOCKET": str(tmp_path / "none")}
    assert cli("status", "--json", "--socket", daemon.socket, env=elsewhere).stdout


@pytest.mark.parametrize("words", ["status", "status --json", "sink pause ctr archive"])
def test_no_answer_has_its_own_exit_code(daemon, words):
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        os.waitid(os.P_PID, daemon.process.pid, os.WSTOPPED)
        frozen = daemon.cli(*words.split(), "--timeout", "50ms", check=False)
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    assert (frozen.returncode, frozen.stdout) == (3, "")
    assert "did not answer within 0.05 s" in frozen.stderr
    daemon.stop()
    absent = daemon.cli(*words.split(), check=False)
    assert (absent.returncode, absent.stdout) == (3, "")
    assert daemon.socket in absent.stderr
    assert "start it" in absent.stderr


def test_watch_redraws_a_terminal_and_outlasts_a_restart(daemon):
    with Terminal(
        [BUILD / "steprelay", "--socket", daemon.socket, "status", "--watch=0.02"]
    ) as tty:
        assert tty.read_until("is healthy").startswith(CLEAR_SCREEN)
        daemon.stop()
        tty.read_until(f"{CLEAR_SCREEN}steprelay: no answer")
        daemon.start()
        tty.read_until(f"(pid {daemon.process.pid},")


def test_watch_into_a_pipe_gives_a_report_a_line(daemon):
    command = [BUILD / "steprelay", "--socket", daemon.socket, "status", "--json", "--watch=10ms"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
        first, second = (json.loads(watcher.stdout.readline()) for _ in range(2))
    assert first["pid"] == second["pid"] == daemon.process.pid


def test_pause_skip_and_resume(daemon):
    assert "archive" in daemon.cli("sink", "pause", "ctr", "archive").stdout
    push(daemon, "one-table")
    push(daemon, "dense")
    daemon.await_sink("paused")
    table = daemon.cli("status", check=False).stdout
    assert row(table, "ctr/archive")[1] == "PAUSED"
    assert "`steprelay sink resume ctr/archive`" in table
    daemon.cli("sink", "skip", "ctr/archive")
    daemon.cli("sink", "resume", "ctr/archive")
    eventually(lambda: daemon.sink()["last_step"] == 70)
    assert list(flagged_frames(daemon.archive)) == ["dense_update_70"]
    assert re.search("lacks the updates .* [(]skipped[)]", daemon.cli("status").stdout)


def test_skip_all_empties_the_backlog(daemon):
    daemon.cli("sink", "pause", "ctr/archive")
    push(daemon, "one-table")
    push(daemon, "dense")
    daemon.await_sink("paused")
    daemon.cli("sink", "skip", "--all", "ctr/archive")
    eventually(lambda: daemon.sink()["dropped_updates"] == 2)
    assert daemon.sink()["backlog_updates"] == 0


@pytest.mark.parametrize("target", ["nope/archive", "ctr/nope"])
def test_the_daemons_refusal_is_printed(daemon, target):
    done = daemon.cli("sink", "pause", target, check=False)
    assert done.returncode == 1
    assert "nope" in done.stderr

"""`steprelay push` and `steprelay inspect`."""

import json
import os
import re
import shutil

import numpy as np
import pytest

import steprelay
from support.daemon import BUILD, cli
from support.frames import CASES, dense_frame, flagged_frames, load_case, sparse_frame, table_for
from support.terminal import Terminal

each_case = pytest.mark.parametrize(
    "case", [case for case in CASES if flagged_frames(case)], ids=lambda case: case.name
)


def layout_options(entries):
    tables = [entry for entry in entries if "keys" in entry]
    return [f"--width={table['id']}={table['width']}" for table in tables] + [
        f"--key-type={table['id']}={table['key_type']}" for table in tables
    ]


def save(folder, name, frame):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(frame)
    (folder / f"{name}.done").write_text(name)
    return folder / name


@pytest.fixture
def saved(tmp_path):
    """An incr_save directory, whose steps sort otherwise as text."""
    folder = tmp_path / "incr save"
    for step in (100, 9, 20):
        save(folder, f"dense_update_{step}", dense_frame(step, [(0, table_for(step)[2])]))
        save(folder, f"sparse_update_{step}", sparse_frame(step, [table_for(step)]))
    return folder


def refused(daemon, *arguments):
    done = daemon.cli("push", *arguments, check=False)
    assert (done.returncode, done.stdout) == (1, ""), done.stderr
    return done.stderr


def inspected(*arguments):
    return json.loads(cli("inspect", "--json", *arguments).stdout)


@each_case
def test_easyrecs_frames_arrive_byte_for_byte(daemon, case):
    daemon.cli("push", "ctr", case, *layout_options(load_case(case)[2]))
    assert flagged_frames(daemon.archive) == flagged_frames(case)


def test_a_directory_goes_in_step_order_and_unflagged_files_are_named(daemon, saved):
    (saved / "sparse_update_110").write_bytes(b"half")
    (saved / "notes\x1b[2J").touch()
    done = daemon.cli("push", "ctr", saved, "--width", 4)
    assert re.fullmatch(r"ctr: 6 updates \(.*steps 9 to 100\) delivered in run \d+\n", done.stdout)
    assert sorted(done.stderr.splitlines()) == [
        rf"steprelay: passed over {saved}/notes\x1b[2J: not a frame's name",
        f"steprelay: passed over {saved}/sparse_update_110: it has no .done flag",
    ]
    assert flagged_frames(daemon.archive) == flagged_frames(saved)
    names = sorted(flagged_frames(saved), key=lambda n: inspected(daemon.archive / n)["sequence"])
    assert names == [f"{kind}_update_{n}" for n in (9, 20, 100) for kind in ("sparse", "dense")]


def test_a_glob_and_repeated_names_send_each_frame_once(daemon, saved):
    daemon.cli("push", "ctr", *saved.iterdir(), f"{saved}/", "--width", 4)
    assert flagged_frames(daemon.archive) == flagged_frames(saved)
    assert daemon.sink()["updates"] == 6


def test_a_frame_may_have_any_name_and_more_bytes_than_a_socket_holds(daemon, tmp_path):
    frame = sparse_frame(5, [table_for(5, rows=100_000, width=16)])
    (tmp_path / "from kafka.bin").write_bytes(frame)
    daemon.cli("push", "ctr", tmp_path / "from kafka.bin", "--width", 16)
    assert flagged_frames(daemon.archive) == {"sparse_update_5": frame}


@pytest.mark.parametrize(
    ("name", "frame", "message"),
    [
        ("sparse_update_200", sparse_frame(200, [table_for(1, width=8)]), "width 8 for table 0"),
        ("sparse_update_200", sparse_frame(200, [table_for(1)])[:-1], "cut short"),
        ("sparse_update_200", sparse_frame(7, [table_for(1)]), "header says sparse step 7"),
        ("dense_update_200", b"", "0 bytes"),
        ("dense_update_200", None, "No such file"),
    ],
    ids=["width", "cut", "name", "empty", "flag alone"],
)
def test_one_bad_file_keeps_all_from_being_sent(daemon, saved, name, frame, message):
    path = save(saved, name, frame or b"")
    if frame is None:
        path.unlink()
    complaint = refused(daemon, "ctr", saved, "--width", 4, "--start-step", 0)
    assert f"nothing was sent: {path}: " in complaint
    assert message in complaint
    assert daemon.status()["streams"]["ctr"]["run"] is None


def test_other_mistakes_are_named(daemon, saved, tmp_path):
    assert "width 4 would fit; set widths with --width" in refused(daemon, "ctr", saved)
    assert "holds no frame" in refused(daemon, "ctr", tmp_path)
    assert "only flags" in refused(daemon, "ctr", saved / "dense_update_9.done")
    assert "nope" in refused(daemon, "nope", saved, "--width", 4)
    assert "no file is above" in refused(daemon, "ctr", saved, "--start-step", 100)
    twin = shutil.copy(saved / "dense_update_9", tmp_path)
    assert "are both dense step 9" in refused(daemon, "ctr", saved, twin, "--width", 4)
    os.mkfifo(tmp_path / "pipe")
    assert "a pipe" in refused(daemon, "ctr", tmp_path / "pipe")
    daemon.stop()
    assert daemon.socket in refused(daemon, "ctr", saved, "--width", 4, "--timeout", 0.05)


def test_going_back_needs_a_start_step(daemon, saved):
    daemon.cli("push", "ctr", saved, "--width", 4)
    complaint = refused(daemon, "ctr", saved, "--width", 4)
    assert "--start-step" in complaint
    assert "durable" not in complaint
    done = daemon.cli("push", "ctr", saved, "--width", 4, "--start-step", 9)
    assert "passed over 2 files at or below --start-step 9" in done.stderr
    assert "4 updates" in done.stdout
    assert daemon.status()["streams"]["ctr"]["start_step"] == 9
    assert flagged_frames(daemon.archive) == flagged_frames(saved)


def test_a_push_that_stops_midway_says_how_far_it_came(make_daemon, saved):
    daemon = make_daemon(limits={"max_update_bytes": "1KiB"}).start()
    save(saved, "sparse_update_50", sparse_frame(50, [table_for(50, rows=100)]))
    assert "sparse_update_50: " in (complaint := refused(daemon, "ctr", saved, "--width", 4))
    assert f"durable so far: 4 of 7 files, through {saved}/dense_update_20\n" in complaint


def test_a_full_journal_times_a_push_out_with_the_cause(make_daemon, tmp_path):
    daemon = make_daemon(journal={"max_bytes": "64KiB"}).start()
    daemon.cli("sink", "pause", "ctr/archive")
    for step in range(1, 9):
        save(tmp_path / "in", f"dense_update_{step}", dense_frame(step, [(0, np.ones(9000, "f4"))]))
    complaints = (
        refused(daemon, "ctr", tmp_path / "in", "--start-step", 0, "--timeout", timeout)
        for timeout in (0.2, 1, 5, 25)
    )
    assert any("quota" in text for text in complaints)


def test_a_paused_sink_holds_up_only_the_wait_for_delivery(daemon, saved):
    daemon.cli("sink", "pause", "ctr/archive")
    done = daemon.cli("push", "ctr", saved / "dense_update_9", "--wait", "durable")
    assert " durable in run" in done.stdout
    # On a busy machine an earlier wait may use up a short timeout.
    complaints = (
        refused(daemon, "ctr", saved / "dense_update_20", "--start-step", 9, "--timeout", timeout)
        for timeout in (0.2, 1, 5, 25)
    )
    assert any("archive" in text and "do not push them again" in text for text in complaints)


@pytest.mark.parametrize("way", ["directory", "linked directory", "linked file"])
def test_a_streams_own_sink_is_refused_as_input(make_daemon, saved, tmp_path, way):
    """The stream is a pattern's and was never opened, so the first report lacks it."""
    own = shutil.copytree(saved, tmp_path / "streams/ctr")
    sinks = {"archive": {"type": "directory", "path": f"{tmp_path}/streams/{{stream}}"}}
    daemon = make_daemon(streams={"*": {"sinks": sinks}}).start()
    source = own if way == "directory" else tmp_path / "link"
    if way != "directory":
        source.symlink_to(own if way == "linked directory" else own / "dense_update_20")
    complaint = refused(daemon, "ctr", source, "--width", 4, "--start-step", 0)
    assert "lies in the sink ctr/archive" in complaint
    daemon.cli("push", "other", source, "--width", 4, "--start-step", 0)
    daemon.stop()
    assert flagged_frames(own) == flagged_frames(saved)


def test_a_push_may_be_the_first_to_open_a_patterns_stream(make_daemon, saved, tmp_path):
    sinks = {"archive": {"type": "directory", "path": f"{tmp_path}/streams/{{stream}}"}}
    daemon = make_daemon(streams={"*": {"sinks": sinks}}).start()
    daemon.cli("push", "new", saved, "--width", 4)
    assert flagged_frames(tmp_path / "streams/new") == flagged_frames(saved)
    assert "lies in the sink new/archive" in refused(daemon, "new", tmp_path / "streams/new")


def test_progress_shows_on_a_terminal_only(daemon, saved):
    command = [BUILD / "steprelay", "--socket", daemon.socket, "push", "ctr", saved, "--width=4"]
    with Terminal(command) as terminal:
        screen = terminal.read_until("delivered in run")
    assert "\r\x1b[Kpushing 6 of 6 files, step 100" in screen
    assert "\r\x1b[Kctr: 6 updates" in screen
    assert daemon.cli("push", "ctr", saved, "--width=4", "--start-step=0").stderr == ""


@each_case
def test_inspect_gives_back_easyrecs_inputs(case):
    kind, step, entries = load_case(case)
    report = inspected(case / f"{kind}_update_{step}", *layout_options(entries))
    assert (report["kind"], report["step"]) == (kind, step)
    written = [entry for entry in entries if entry["values"].size]
    assert len(report["entries"]) == len(written)
    for shown, entry in zip(report["entries"], written):
        assert shown["id"] == int(entry["id"])
        assert np.array(shown["values"], np.float32).tobytes() == entry["values"].tobytes()
        if kind == "sparse":
            keys = entry["keys"].astype(np.int64) + entry.get("key_offset", 0)
            assert shown["keys"] == keys.tolist()


def test_inspect_infers_a_lone_width_and_says_so(tmp_path):
    values = np.array([[0.1, np.nan], [-np.inf, 3], [1, 2]], np.float32)
    path = save(tmp_path, "frame", sparse_frame(3, [(7, np.array([-1, 2**62 + 1, 0]), values)]))
    done = cli("inspect", path, "--rows", 2)
    assert "inferred width 2 for table 7" in done.stderr
    assert done.stdout.endswith(
        f"table 7\n  -1: 0.1 nan\n  {2**62 + 1}: -inf 3\n  ... 1 more row (--rows all)\n"
    )
    assert inspected(path)["widths_from"] == "length"
    assert inspected(path)["entries"][0]["values"] == [[0.1, "nan"], ["-inf", 3], [1, 2]]


def test_inspect_does_not_guess_among_several_widths(tmp_path):
    tables = [table_for(1, width=2), table_for(1, width=6, id_=1)]
    path = save(tmp_path, "frame", sparse_frame(1, tables))
    assert "rows are not shown" in cli("inspect", path).stderr
    assert inspected(path)["entries"] == [{"id": 0, "count": 4}, {"id": 1, "count": 4}]
    assert inspected(path, "--width", "0=2")["entries"][1]["width"] == 6
    wrong = cli("inspect", path, "--width", "0=2,1=5", check=False)
    assert wrong.returncode == 1
    assert "width 6 for table 1 would fit" in wrong.stderr
    assert "a frame's flag" in cli("inspect", f"{path}.done", check=False).stderr


def test_json_has_a_limit(tmp_path):
    path = save(tmp_path, "frame", dense_frame(1, [(0, np.zeros(2_000_001, np.float32))]))
    assert "limit them with --rows" in cli("inspect", path, "--json", check=False).stderr
    assert inspected(path, "--rows", 1)["entries"][0]["values"] == [0] * 8


def test_a_sinks_manifests_give_widths_names_and_a_checksum(daemon, make_daemon):
    name = "用户\x1b]0;x\x07\x9b"
    keys, values = np.arange(3, dtype=np.int32), np.ones((3, 5), np.float32)
    with steprelay.connect("ctr", socket=daemon.socket, buffer_bytes=1 << 20) as relay:
        relay.push_sparse(1, [steprelay.Rows(0, keys, values, name=name)])
        relay.push_dense(1, [steprelay.Tensor(0, values)])
        relay.flush("delivered")
    path = daemon.archive / "sparse_update_1"
    assert r"0   3     5      int32  用户\x1b]0;x\x07\xc2\x9b" in cli("inspect", path).stdout

    second = make_daemon("second").start()
    second.cli("push", "ctr", daemon.archive)
    assert flagged_frames(second.archive) == flagged_frames(daemon.archive)
    assert inspected(second.archive / path.name)["entries"][0]["name"] == name
    assert inspected(second.archive / "dense_update_1")["entries"][0]["shape"] == [3, 5]

    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    assert "damaged or replaced" in cli("inspect", path).stderr
    assert "damaged or replaced" in refused(second, "ctr", path, "--start-step", 0)

"""`steprelay inspect`, `verify` and `push` on what a safetensors sink writes."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import steprelay
from steprelay import Rows, Tensor
from support.daemon import cli
from support.frames import flagged_frames, table_for
from support.stock import DTYPES, any_bits, assert_same_tensors, open_frame

SPARSE = "sparse_update_1.safetensors"


@pytest.fixture
def native(make_daemon, tmp_path):
    def start(name):
        sink = {"type": "directory", "path": f"{tmp_path}/{name}/archive", "format": "safetensors"}
        return make_daemon(name, sinks={"archive": sink}).start()

    return start


def connect(daemon, **options):
    return steprelay.connect("ctr", socket=daemon.socket, buffer_bytes=1 << 20, **options)


@pytest.fixture
def written(native):
    daemon = native("first")
    values = np.array([[0.5, -2]], np.float16)
    with connect(daemon) as relay:
        relay.push_sparse(1, [Rows(3, np.array([7]), values, name="user", deleted=[4, -5])])
        relay.push_dense(1, [Tensor(0, values, "kernel")])
        relay.push_state(1, {"lr": 0.25}, [("v", np.arange(2)), ("m", values)])
        relay.push_sparse(2**40, [Rows(3, deleted=[7], name="user")])
        relay.flush("delivered")
    return daemon.archive


def inspected(path):
    return json.loads(cli("inspect", "--json", path).stdout)


def complaint(*arguments):
    done = cli(*arguments, check=False)
    assert done.returncode == 1, done
    return done.stdout + done.stderr


def test_inspect_shows_deletes_types_and_a_config(written):
    assert cli("inspect", written / SPARSE).stdout.endswith(
        "ID  ROWS  WIDTH  TYPE     KEYS   DELETED  NAME\n"
        "3   1     2      float16  int64  2        user\n\n"
        "deleted from table 3\n  4 -5\n\n"
        "table 3\n  7: 0.5 -2\n"
    )
    (entry,) = inspected(written / f"sparse_update_{2**40}.safetensors")["entries"]
    assert (entry["keys"], entry["values"], entry["deleted"]) == ([], [], [7])
    state = written / "state_update_1.safetensors"
    assert json.loads(inspected(state)["config"]) == {"lr": 0.25}
    assert [entry["name"] for entry in inspected(state)["entries"]] == ["v", "m"]
    assert '\nconfig: {"lr"' in cli("inspect", state).stdout


def test_inspect_prints_every_type_exactly(native):
    daemon = native("first")
    arrays = [any_bits(dtype, 2000) for dtype in DTYPES.values()]
    with connect(daemon) as relay:
        relay.push_dense(1, [Tensor(id_, array) for id_, array in enumerate(arrays)])
        relay.flush("delivered")
    entries = inspected(daemon.archive / "dense_update_1.safetensors")["entries"]
    assert len(entries) == len(arrays)
    for entry, array in zip(entries, arrays):
        if "float" in entry["value_type"]:
            shown = np.array([float(value) for value in entry["values"]]).astype(array.dtype)
            with np.errstate(invalid="ignore"):
                assert np.array_equal(shown.astype("f8"), array.astype("f8"), equal_nan=True)
        else:
            assert entry["values"] == array.tolist()


def test_a_frame_needs_no_name_and_may_be_saved_again_by_the_library(written, tmp_path):
    tensors, metadata = open_frame((written / SPARSE).read_bytes())
    safetensors.numpy.save_file(tensors, tmp_path / "again", metadata)
    assert inspected(tmp_path / "again")["entries"] == inspected(written / SPARSE)["entries"]
    safetensors.numpy.save_file(tensors, tmp_path / "model")
    assert "holds tensors but no update" in complaint("inspect", tmp_path / "model")


def test_push_sends_a_directory_on_unchanged(written, native):
    second = native("second")
    assert "4 updates" in second.cli("push", "ctr", written).stdout
    copies = flagged_frames(second.archive)
    assert sorted(copies) == sorted(flagged_frames(written))
    for name, frame in flagged_frames(written).items():
        (tensors, metadata), (copied, copied_metadata) = open_frame(frame), open_frame(copies[name])
        assert_same_tensors(copied, tensors)
        assert {**copied_metadata, "run": ""} == {**metadata, "run": ""}


def test_verify_and_push_notice_a_changed_byte_and_verify_a_missing_frame(written, daemon):
    assert "4 sound updates" in cli("verify", written).stdout
    frame = (written / SPARSE).read_bytes()
    (written / SPARSE).write_bytes(frame[:-1] + b"\x01")
    assert "fail their checksum" in complaint("verify", written)
    assert "damaged or replaced" in complaint("--socket", daemon.socket, "push", "ctr", written)
    (written / SPARSE).write_bytes(frame[:-1])
    assert "cut short" in complaint("verify", written)
    (written / SPARSE).write_bytes(frame)
    for path in written.glob("dense_update_1*"):
        path.unlink()
    assert "dense_update_1" in complaint("verify", written)


def test_a_compacted_directory_is_sound_and_can_be_pushed(native):
    first, second = native("first"), native("second")
    with connect(first) as relay:
        for step in range(1, 6):
            relay.push_sparse(step, [Rows(*table_for(step), deleted=[step])])
        relay.flush("delivered")
    cli("compact", first.archive, "--through", 4)
    assert "2 sound updates" in cli("verify", first.archive).stdout
    fold = first.archive / "sparse_update_4.safetensors"
    assert inspected(fold)["fold"] == {"first_step": 1, "last_step": 4}
    assert "a fold of steps 1 to 4" in cli("inspect", fold).stdout
    second.cli("push", "ctr", first.archive)
    assert inspected(second.archive / fold.name)["entries"] == inspected(fold)["entries"]

    with connect(first, start_step=2) as relay:
        relay.push_sparse(3, [Rows(*table_for(3))])
        relay.flush("delivered")
    assert "2 sound updates" in cli("verify", first.archive).stdout
    assert "2 updates" in second.cli("push", "ctr", first.archive, "--start-step", 0).stdout
    for path in first.archive.glob("sparse_update_2.*"):
        path.unlink()
    assert "the fold of steps 1 to 4, is missing" in complaint("verify", first.archive)


def test_the_shares_of_several_hosts_are_verified_and_not_pushed(make_daemon, daemon, tmp_path):
    shared = tmp_path / "shared"
    sinks = {"archive": {"type": "directory", "path": str(shared), "format": "safetensors"}}
    run = steprelay.new_run()
    for host in range(2):
        place = {"rank": host, "world_size": 2, "host": host, "hosts": 2}
        relay_of_host = make_daemon(f"host{host}", sinks=sinks).start()
        with connect(relay_of_host, run=run, start_step=0, **place) as relay:
            relay.push_sparse(1, [Rows(*table_for(1), columns=(4 * host, 8))])
            relay.push_sparse(2, [])
            relay.flush("delivered")
    piece = shared / "1/sparse_update_1.rank1.safetensors"
    shown = cli("inspect", piece).stdout
    assert "the piece of rank 1 of 2" in shown
    assert "4 of 8, from column 4" in shown
    assert "4 sound updates" in cli("verify", shared).stdout
    for source in shared, piece:
        assert "steprelay pull" in complaint("--socket", daemon.socket, "push", "ctr", source)
    piece.write_bytes(piece.read_bytes()[:-1] + b"\x01")
    assert f"{piece}: " in complaint("verify", shared)
    shutil.rmtree(shared / "1")
    assert "nothing of host 1" in cli("verify", shared).stdout

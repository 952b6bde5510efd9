"""The safetensors format in both sinks, read with the stock library; and deletes for EasyRec."""

import json

import numpy as np
import pytest
import safetensors.numpy

import steprelay
from steprelay import Rows, Tensor
from support.broker import DEFAULT_LIMIT, await_error, new_topic
from support.daemon import PATIENCE
from support.frames import flagged_frames, sparse_frame, table_for
from support.stock import DTYPES, any_bits, assert_same_tensors, join_parts, open_frame

STEP = 2**62 + 1


def connect(daemon, **options):
    return steprelay.connect(
        "ctr", socket=daemon.socket, timeout=PATIENCE, buffer_bytes=1 << 20, **options
    )


def folder_sink(path, **options):
    return {"type": "directory", "path": str(path), **options}


@pytest.fixture
def relay_to(make_daemon, broker, tmp_path):
    """A daemon with both kinds of sink. The directory is `tmp_path / "native"`."""

    def start(topic, **options):
        sinks = {
            "serving": broker.sink(topic, format="safetensors", **options),
            "native": folder_sink(tmp_path / "native", format="safetensors"),
        }
        return make_daemon(sinks=sinks).start()

    return start


def test_both_sinks_carry_every_type_with_names_and_deletes(relay_to, broker, tmp_path):
    arrays = {word: any_bits(dtype, 3, 5) for word, dtype in DTYPES.items()}
    keys = np.array([5, 2**40, -1])
    dense = {**arrays, '"\\\n/用户': np.array(2.5), "none": np.zeros((0, 3), np.float16)}
    topic = new_topic()
    with connect(relay_to(topic)) as relay:
        tables = [Rows(i, keys, a, name=word) for i, (word, a) in enumerate(arrays.items())]
        tables.append(Rows(99, keys[:1].astype("i4"), arrays["F16"][:1], deleted=[8, 9, 10]))
        relay.push_sparse(STEP, tables)
        relay.push_dense(STEP, [Tensor(i, a, name) for i, (name, a) in enumerate(dense.items())])
        relay.push_dense(STEP + 1, [])
        relay.flush("delivered")
        run = relay.run
    frames = flagged_frames(tmp_path / "native")
    assert {record.key: record.frame for record in broker.records(topic)} == frames

    tensors, metadata = open_frame(frames[f"sparse_update_{STEP}.safetensors"])
    expected = {
        **{f"{word}.keys": keys for word in arrays},
        **{f"{word}.values": array for word, array in arrays.items()},
        "99.keys": np.array([5], "i4"),
        "99.values": arrays["F16"][:1],
        "99.deleted": np.array([8, 9, 10], "i4"),
    }
    assert_same_tensors(tensors, expected)
    assert [metadata[key] for key in ("kind", "step", "run")] == ["sparse", str(STEP), str(run)]
    assert json.loads(metadata["ids"]) == {**{word: i for i, word in enumerate(arrays)}, "99": 99}
    assert_same_tensors(open_frame(frames[f"dense_update_{STEP}.safetensors"])[0], dense)
    assert open_frame(frames[f"dense_update_{STEP + 1}.safetensors"])[0] == {}


def test_partitions_become_one_table_and_a_name_for_two_ids_is_refused(make_daemon, tmp_path):
    daemon = make_daemon(sinks={"native": folder_sink(tmp_path, format="safetensors")}).start()
    _, keys, values = table_for(1, rows=6)
    with connect(daemon) as relay:
        with pytest.raises(steprelay.Refused, match="give each id a name of its own"):
            relay.push_sparse(1, [Rows(id_, keys, values, name="emb") for id_ in (0, 1)])
        with pytest.raises(steprelay.Refused, match="keeps that name"):
            relay.push_dense(1, [Tensor(0, values, "__metadata__")])
        tables = [
            Rows(0, keys[:2], values[:2], deleted=[1]),
            Rows(1, deleted=np.array([3]), name="gone"),
            Rows(0, keys[2:] - 100, values[2:], key_offset=100, deleted=[2]),
        ]
        relay.push_sparse(1, tables)
        relay.push_dense(1, [Tensor(7, values), Tensor(7, keys)])
        relay.flush("delivered")
    expected = {
        "0.keys": keys,
        "0.values": values,
        "0.deleted": np.array([1, 102]),
        "gone.keys": np.zeros(0, "i8"),
        "gone.values": np.zeros((0, 0), "f4"),
        "gone.deleted": np.array([3]),
    }
    load = safetensors.numpy.load_file
    assert_same_tensors(load(tmp_path / "sparse_update_1.safetensors"), expected)
    assert_same_tensors(load(tmp_path / "dense_update_1.safetensors"), {"7": values, "7#2": keys})


@pytest.mark.parametrize("limit", [4096, DEFAULT_LIMIT])
def test_every_part_opens_alone_and_large_tensors_are_split(relay_to, broker, limit):
    topic = broker.create_topic(settings={"max.message.bytes": limit})
    large = any_bits(np.float32, 3, limit // 5)
    weights = {"z" * 255: large, "step": np.array(7), "a": any_bits(np.float16, limit // 8)}
    config = {"note": '"\\' * (limit // 24)}
    _, keys, values = table_for(1, rows=limit // 10)
    with connect(relay_to(topic)) as relay:
        relay.push_sparse(1, [Rows(0, keys, values, name="user", deleted=-keys)])
        relay.push_dense(1, [Tensor(0, keys), Tensor(1, large)])
        relay.push_state(1, config, weights.items())
        relay.flush("delivered")
    parts = {}
    for record in broker.records(topic):
        parts.setdefault(record.manifest["kind"], []).append(record.frame)
    assert all(3 <= len(frames) <= 20 for frames in parts.values())
    rows = {"user.keys": keys, "user.values": values, "user.deleted": -keys}
    assert_same_tensors(join_parts(parts["sparse"]), rows)
    assert_same_tensors(join_parts(parts["dense"]), {"0": keys, "1": large})
    assert_same_tensors(join_parts(parts["state"]), weights)
    first, *later = metadata = [open_frame(frame)[1] for frame in parts["state"]]
    assert json.loads(first["config"]) == config
    assert not any("config" in part for part in later)
    names = [name for part in metadata for name in json.loads(part["weight_names"])]
    assert list(dict.fromkeys(names)) == list(weights)


def test_a_config_that_cannot_fit_blocks_until_the_limit_is_raised(relay_to, broker):
    topic = broker.create_topic(settings={"max.message.bytes": 4096})
    daemon = relay_to(topic)
    with connect(daemon) as relay:
        relay.push_state(1, {"note": "x" * 5000}, [("m", np.ones(3))])
        error = await_error(daemon, "blocked", "state step 1: its config needs a record of")
        assert "raise the topic's max.message.bytes" in error
        assert broker.records(topic) == []
        broker.alter(topic, "max.message.bytes", 8192)
        relay.flush("delivered")
    assert len(broker.records(topic)) == 1


@pytest.mark.parametrize("first_format", ["safetensors", "easyrec"])
def test_an_update_resumes_within_a_tensor_but_not_in_another_format(
    make_daemon, broker, first_format
):
    """A first sink shows what a killed relay would have left in the topic of the second."""
    sample, topic = (broker.create_topic(settings={"max.message.bytes": n}) for n in (6000, 4096))
    sinks = {
        "sample": broker.sink(sample, format=first_format, max_message_bytes=3000),
        "serving": broker.sink(topic, format="safetensors"),
    }
    daemon = make_daemon(sinks=sinks).start()
    daemon.cli("sink", "pause", "ctr/serving")
    count, size = (1, 4000) if first_format == "safetensors" else (8, 500)
    tensors = {str(i): any_bits(np.float32, size, seed=i) for i in range(count)}
    with connect(daemon) as relay:
        relay.push_dense(1, [Tensor(id_, values) for id_, values in tensors.items()])
        relay.flush("delivered", sinks=["sample"])
        broker.append(topic, broker.records(sample)[:2])
        daemon.cli("sink", "resume", "ctr/serving")
        relay.flush("delivered")
    frames = [r.frame for r in broker.records(topic) if r.key.endswith(".safetensors")]
    assert_same_tensors(join_parts(frames), tensors)


def test_an_easyrec_sink_takes_deletes_only_as_rows_of_zeros(make_daemon, broker, tmp_path):
    topic = broker.create_topic()
    zeroing = {
        "serving": broker.sink(topic, deletes="zero_rows"),
        "archive": folder_sink(tmp_path / "zeroed", deletes="zero_rows"),
    }
    strict = make_daemon("strict").start()
    _, keys, values = table_for(1)
    deleted = np.array([keys[0], 3])
    with connect(strict) as relay:
        with pytest.raises(steprelay.Refused, match="deletes: zero_rows"):
            relay.push_sparse(1, [Rows(0, keys, values, deleted=deleted)])
        with pytest.raises(steprelay.Refused, match="format: safetensors"):
            relay.push_state(1, {}, [("m", values)])
    with connect(make_daemon(sinks=zeroing).start()) as relay:
        with pytest.raises(steprelay.Refused, match=r"shape \(0, width\)"):
            relay.push_sparse(1, [Rows(0, deleted=deleted)])
        relay.push_sparse(1, [Rows(0, keys, values, deleted=deleted)])
        relay.push_sparse(2, [Rows(0, deleted=deleted)])
        relay.flush("delivered")
    zeros = (0, deleted, np.zeros((2, 4), "f4"))
    expected = {
        "sparse_update_1": sparse_frame(1, [zeros, (0, keys, values)]),
        "sparse_update_2": sparse_frame(2, [zeros]),
    }
    assert flagged_frames(tmp_path / "zeroed") == expected
    assert {record.key: record.frame for record in broker.records(topic)} == expected

"""push_state: configs, names, and reading a state back."""

import json
import math
import types

import ml_dtypes
import numpy as np
import pytest
from kafka import TopicPartition

import steprelay
from steprelay import Refused, Tensor
from steprelay.optimizers import load_state
from support.client import frozen
from support.native_sink import frame_path, read_frame, start_native, stored
from support.training import connect, push_sparse

M = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def native(make_daemon):
    return start_native(make_daemon)


class Schedule:
    def __init__(self, **config):
        self.config = config

    def __call__(self, step):
        return 0.1

    def get_config(self):
        return self.config


class Variable:
    def __init__(self, name, values):
        self.name, self.values = name, values

    def __array__(self, dtype=None, copy=None):
        return self.values


def nested(depth):
    return {"a": nested(depth - 1)} if depth else np.float32(1)


def pushed(daemon, **state):
    with connect(daemon) as relay:
        relay.push_state(7, **state)
        relay.flush("delivered")
    return read_frame(daemon, "state", 7)


def test_a_config_becomes_strict_json(native):
    shared = [1]
    config = {
        "plain": [None, True, 2**70, 0.1, 'é"\0\n😀', (1, 2)],
        "scalars": [np.float32(0.1), np.int8(-3), np.bool_(True), ml_dtypes.bfloat16(1.5)],
        "arrays": [M, np.array(2), np.array(["x"]), np.empty((2, 0))],
        "schedule": Schedule(inner=Schedule(rate=np.float64(0.5))),
        "named": [math.sqrt, nested, Schedule, np.float32],
        "limits": [math.inf, np.float16("-inf")],
        "keys": types.MappingProxyType({1: 0, np.int64(2): 0, None: 0}),
        "twice": [shared, shared],
        "deep": nested(29),
    }
    text = pushed(native, config=config)[0]["config"]
    assert json.loads(text, parse_constant=pytest.fail) == {
        "plain": [None, True, 2**70, 0.1, 'é"\0\n😀', [1, 2]],
        "scalars": [float(np.float32(0.1)), -3, True, 1.5],
        "arrays": [M.tolist(), 2, ["x"], [[], []]],
        "schedule": {
            "class_name": "Schedule",
            "config": {"inner": {"class_name": "Schedule", "config": {"rate": 0.5}}},
        },
        "named": ["sqrt", "nested", "Schedule", "float32"],
        "limits": [math.inf, -math.inf],
        "keys": {"1": 0, "2": 0, "null": 0},
        "twice": [[1], [1]],
        "deep": nested(29),
    }


def test_bad_state_is_refused_with_its_place_and_value(native):
    cycle, own = [], Schedule()
    cycle.append({"back": cycle})
    own.config["me"] = own
    with connect(native) as relay:
        for state, message in [
            ({"config": {"a": [0, {3, 4}]}}, r"config\['a'\]\[1\] is \{3, 4\} \(set\)"),
            ({"config": {"a": b"raw"}}, r"is b'raw' \(bytes\)"),
            ({"config": {"a": np.zeros(2, "c8")}}, r"\['a'\]\[0\] is .*complex64"),
            ({"config": {"a": Schedule(b=1j)}}, r"\['a'\]\['config'\]\['b'\] is 1j"),
            ({"config": {"a": np.array([0, np.nan])}}, r"\['a'\]\[1\] is nan"),
            ({"config": {"a": "\ud800"}}, "lone surrogates"),
            ({"config": {(1, 2): 0}}, r"the key \(1, 2\)"),
            ({"config": {1: 0, "1": 0}}, 'two keys that JSON writes as "1"'),
            ({"config": {"a": cycle}}, r"\['a'\]\[0\]\['back'\] holds itself"),
            ({"config": own}, "holds itself"),
            ({"config": nested(31)}, "more than 30 deep"),
            ({"config": {"a": np.broadcast_to(0.123456789, 2**40)}}, "more than 524288 bytes"),
            ({"config": "{}"}, r"config is '\{\}' \(str\); give a dict"),
            ({"weights": M}, "weights is .*give a list"),
            ({"weights": [M, ("v", "text")]}, r'state step 1, weight 1 \("v"\): values are <U4'),
            ({"weights": [(b"m", M)]}, "the name is b'm'"),
            ({"weights": [("n" * 255, M)] * 2}, "repeated, and with a suffix it passes 255"),
            ({"weights": [M] * 16385}, "16385 entries"),
        ]:
            with pytest.raises(Refused, match=message):
                relay.push_state(1, **state)
        relay.push_state(1)
        with pytest.raises(Refused, match="state step 1 is not above"):
            relay.push_state(1)


def test_weights_are_named_in_order_and_never_collide(native):
    given = ["m", None, "m", "m_1", "m", "", "param_1", "m_3", "m"]
    names = ["m", "param_1", "m_1", "m_1_1", "m_2", "param_5", "param_1_1", "m_3", "m_4"]
    metadata, tensors = pushed(native, weights=[(name, M + i) for i, name in enumerate(given)])
    assert json.loads(metadata["weight_names"]) == names
    assert tensors == {name: stored("F32", M + i) for i, name in enumerate(names)}


def test_the_most_weights_may_share_one_name(native):
    metadata, _ = pushed(native, weights=[("m", M[0, 0])] * 16384)
    assert json.loads(metadata["weight_names"]) == ["m", *(f"m_{i}" for i in range(1, 16384))]


def test_every_form_of_weight(native):
    weights = [M.T, ["pair", M], Variable("var:0", M), Tensor(9, M, "t"), 2**40 + 1, (0.1, 0.2)]
    assert pushed(native, weights=iter(weights))[1] == {
        "param_0": stored("F32", M.T),
        **dict.fromkeys(["pair", "var:0", "t"], stored("F32", M)),
        "param_4": stored("I64", np.int64(2**40 + 1)),
        "param_5": stored("F64", [0.1, 0.2]),
    }


def test_a_stream_with_no_sink_for_state_refuses_it(daemon):
    with connect(daemon) as relay, pytest.raises(Refused, match="safetensors") as refusal:
        relay.push_state(1, {}, [M])
    assert refusal.value.reason == "format"


def test_state_is_read_back_from_an_update_a_file_and_a_sink(native):
    weights = {"z": M.astype(ml_dtypes.bfloat16), "a/step": np.int64(3), "none": M[:0]}
    with connect(native) as relay:
        with frozen(native):
            for step in (0, 5, 9):
                relay.push_state(step, {"step": step}, weights)
            native.kill()
        native.start()
        relay.flush("delivered")
    _, update, _ = steprelay.follow(native.archive, wait=False)
    path = frame_path(native, "state", 5)
    for state in (load_state(update), load_state(path), load_state(native.archive, 5)):
        assert (state.step, state.run, state.config) == (5, relay.run, {"step": 5})
        assert [(name, it.dtype, stored("", it)) for name, it in state.weights] == [
            (name, it.dtype, stored("", it)) for name, it in weights.items()
        ]
    assert load_state(native.archive).step == 9
    assert load_state(native.archive, 0, run=relay.run).step == 0
    with pytest.raises(steprelay.Gap, match="no state update of step 6"):
        load_state(native.archive, 6)
    with pytest.raises(Refused, match="that of step 5"):
        load_state(path, 6)
    for arguments, message in (({"step": "5"}, "step is '5'"), ({"run": -1}, "run is -1")):
        with pytest.raises(Refused, match=message):
            load_state(native.archive, **arguments)


def test_a_sink_gives_the_state_that_survived_a_restore(native):
    runs = []
    for start, steps in ((0, (2, 3, 5, 8)), (3, (5, 6)), (6, ())):
        with connect(native, start_step=start) as relay:
            for step in steps:
                relay.push_state(step, {"start": start})
            relay.flush("delivered")
        runs.append(relay.run)
    found = [load_state(native.archive, step) for step in (3, 5, 6, None)]
    assert [(state.step, runs.index(state.run)) for state in found] == [
        (3, 0),
        (5, 1),
        (6, 1),
        (6, 1),
    ]
    assert load_state(native.archive, 5, run=runs[1]).config == {"start": 3}
    for step, run in ((8, None), (5, runs[0])):
        with pytest.raises(steprelay.Gap):
            load_state(native.archive, step, run=run)


def test_a_topic_gives_a_split_state_also_once_all_before_it_has_expired(make_daemon, broker):
    topic = broker.create_topic(settings={"max.message.bytes": 20_000})
    source = f"kafka://{broker.address}/{topic}"
    weights = [(f"w{i}", np.full(3000, i, np.float32)) for i in range(3)]
    daemon = start_native(make_daemon, serving=broker.sink(topic, format="safetensors"))
    with connect(daemon) as relay:
        for step in (1, 2, 3):
            push_sparse(relay, [step])
            relay.push_state(step, {"step": step}, weights)
        relay.flush("delivered")
    keys = [record.key for record in broker.records(topic)]
    assert keys.count("state_update_2.safetensors") == 3
    with broker.admin() as admin:
        admin.delete_records({TopicPartition(topic, 0): keys.index("state_update_2.safetensors")})
    for step, found in ((2, 2), (3, 3), (None, 3)):
        state = load_state(source, step)
        assert (state.step, state.run, state.config) == (found, relay.run, {"step": found})
        assert [(name, stored("", it)) for name, it in state.weights] == [
            (name, stored("", it)) for name, it in weights
        ]
    with pytest.raises(steprelay.Gap, match="no state update of step 1"):
        load_state(source, 1)


def test_a_file_that_is_no_whole_state_is_refused(native, tmp_path):
    with connect(native) as relay:
        relay.push_state(1, {}, [M])
        relay.push_dense(1, [Tensor(0, M)])
        relay.flush("delivered")
    whole = frame_path(native, "state", 1).read_bytes()
    for data, message in [
        (whole[:-1], "cut short"),
        (whole[:20], "cut short"),
        (b"", "cut short"),
        (whole.replace(b'"shape":[2,3]', b'"shape":[9,3]'), "does not match its size"),
        (whole.replace(b'"steprelay":"1"', b'"steprelay":"2"'), "later release"),
        (whole.replace(b"__metadata__", b"__________ab"), "lacks '__metadata__'"),
        (frame_path(native, "dense", 1).read_bytes(), "it is a dense update"),
    ]:
        (tmp_path / "frame").write_bytes(data)
        with pytest.raises(Refused, match=message):
            load_state(tmp_path / "frame")
    with pytest.raises(Refused, match="No such file"):
        load_state(tmp_path / "absent")

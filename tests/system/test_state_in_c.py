"""steprelay_push_state, whose config is text that the caller wrote."""

import json
import subprocess

import numpy as np
import pytest

import steprelay
from steprelay.optimizers import load_state
from support.daemon import BUILD, PATIENCE
from support.native_sink import start_native, stored

GOOD = [
    "",
    ' {"a": [0, -0.5e+10, 1E5, true, false, null, {}, [ ]], "\\u00e9\\n": "é\\"\\\\"}\n',
    '{"a":' + "[" * 29 + "9" * 4300 + "]" * 29 + "}",
]
BAD = ["[1]", '{"a"}', '{"a":', '{"a":1,}', '{"a":[1}}', '{"a":1} x', '{"a":"b', '{"a":"\\x"}']
BAD += ['{"a":' + "[" * 40 + "]" * 40 + "}"]
# json-c takes these, and Python does not.
SLIPS = ["{'a':1}", '{"a":1.}', '{"a":"\n"}', '{"a":' + "9" * 4301 + "}"]


def push_states(daemon, configs):
    command = [BUILD / "tests/state_case", daemon.socket, *configs]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=PATIENCE)
    return done.stdout.splitlines()


def test_a_config_that_python_cannot_parse_stops_no_reader(make_daemon):
    daemon = start_native(make_daemon)
    assert push_states(daemon, [*SLIPS, "{}"]) == ["delivered"] * (len(SLIPS) + 1)
    *slipped, good = steprelay.follow(daemon.archive, wait=False)
    assert good.config == {}
    assert [update.config_text for update in slipped] == SLIPS
    for update in slipped:
        with pytest.raises(steprelay.Refused, match=f"config of state step {update.step} is not"):
            _ = update.config


def test_a_config_must_be_a_json_object(make_daemon):
    daemon = start_native(make_daemon)
    lines = push_states(daemon, [*BAD, *GOOD])
    assert all("the config is not a JSON object" in line for line in lines[: len(BAD)])
    assert lines[len(BAD) :] == ["delivered"] * len(GOOD)
    moment = stored("", np.arange(6, dtype=np.float32).reshape(2, 3))
    for step, text in enumerate(GOOD, len(BAD) + 1):
        state = load_state(daemon.archive, step)
        assert state.config == json.loads(text or "{}")
        assert [(name, stored("", it)) for name, it in state.weights] == [
            ("m", moment),
            ("param_1", stored("", np.int64(7))),
            ("m_1", moment),
        ]

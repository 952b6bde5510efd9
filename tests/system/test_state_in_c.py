"""steprelay_push_state, whose config is text that the caller wrote."""

import json
import subprocess

import numpy as np

from steprelay.optimizers import load_state
from support.daemon import BUILD, PATIENCE
from support.native_sink import start_native, stored

GOOD = [
    "",
    ' {"a": [0, -0.5e+10, 1E5, true, false, null, {}, [ ]], "\\u00e9\\n": "é\\"\\\\"}\n',
    '{"a":' + "[" * 29 + "9" * 4300 + "]" * 29 + "}",
]
# With the offset of the fault.
BAD = {
    "[1]": 0,
    "{'a':1}": 1,
    '{"a"}': 4,
    '{"a":': 5,
    '{"a":NaN}': 5,
    '{"a":-.5}': 6,
    '{"a":-01}': 7,
    '{"a":1.}': 7,
    '{"a":1e}': 7,
    '{"a":1,}': 7,
    '{"a":[1}}': 7,
    '{"a":1} x': 8,
    '{"a":"b': 7,
    '{"a":"\n"}': 6,
    '{"a":"\\x"}': 7,
    '{"a":"\\u12"}': 10,
    '{"a":' + "9" * 4301 + "}": 4305,
    '{"a":' + "[" * 30 + "]" * 30 + "}": 34,
}


def test_only_a_config_that_readers_can_parse_is_taken(make_daemon):
    daemon = start_native(make_daemon)
    command = [BUILD / "tests/state_case", daemon.socket, *BAD, *GOOD]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=PATIENCE)
    lines = done.stdout.splitlines()
    for line, offset in zip(lines, BAD.values()):
        assert f"not a JSON object, from offset {offset} on" in line
        assert "Dropped" not in line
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

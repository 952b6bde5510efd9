"""Names from clients stay text, and secrets stay secret."""

import json
import re

import pytest

from support import raw_client as raw
from support.broker import free_ports, kafka_sink
from support.daemon import eventually
from support.operating import METRICS, publish, reload
from support.raw_client import RawClient, push, tensor
from support.training import directory_sink, manifest

ODD_NAMES = [
    "..",
    "../escaped",
    "a/b",
    'a"} 1',
    "a\nevent=forged",
    "a\r\x1b[2J",
    "%s%n",
    "a\\",
    "é",
]
NOT_TEXT = [b"\xff\xfe", b"a\0b", b"\xed\xa0\x80"]
FIELD = re.compile(r'(\w+)=("(?:[^"\\]|\\.)*"|[^ "]+)(?: |$)')
SAMPLE = re.compile(r'steprelay_\w+(\{(\w+="[\w.+-]*",?)+\})?')


def parse_line(line, style):
    if style == "json":
        return json.loads(line)
    assert not FIELD.sub("", line), line
    return {
        key: json.loads(value) if value[0] == '"' else value for key, value in FIELD.findall(line)
    }


def refused(daemon, stream, data):
    with RawClient(daemon, stream) as client:
        return client.send(data).refusal()


@pytest.mark.parametrize("style", ["text", "json"])
def test_odd_names_stay_text(make_daemon, tmp_path, style):
    streams = {"*": {"sinks": {"archive": directory_sink(tmp_path / "out/{stream}")}}}
    daemon = make_daemon(streams=streams, log={"format": style, "level": "debug"}).start()
    reasons = set()
    for name in ODD_NAMES:
        for stream, data in [
            (None, raw.hello(name)),
            ("ctr", raw.flush(name)),
            ("ctr", push(1, [tensor(1, name, value_type=4)])),
            (None, raw.steer(1, stream=name)),
            (None, raw.steer(1, sink=name)),
        ]:
            reasons.add(reason := refused(daemon, stream, data).text)
            assert name in reason
    for name in NOT_TEXT:
        for stream, data in [(None, raw.hello(name)), ("ctr", push(1, [tensor(1, name)]))]:
            refusal = refused(daemon, stream, data)
            assert refusal.code == raw.PROTOCOL
            reasons.add(refusal.text)
    with RawClient(daemon, "ctr") as client:
        client.send(push(1, [tensor(2, name) for name in ODD_NAMES]) + bytes(8 * len(ODD_NAMES)))
        client.send(raw.flush()).receive(raw.DELIVERED)

    entries = manifest(tmp_path / "out/ctr", "dense_update_1")["entries"]
    assert [entry["name"] for entry in entries] == ODD_NAMES
    assert list(daemon.status()["streams"]) == ["ctr"]
    assert {path.name for path in tmp_path.iterdir()} == {"out", "relay"}
    for folder in (tmp_path / "out", daemon.journal):
        assert [path.name for path in folder.iterdir() if path.is_dir()] == ["ctr"]
    daemon.stop()
    events = [parse_line(line, style) for line in daemon.log_path.read_text().split("\n")[:-1]]
    logged = {event["error"] for event in events if event["event"] == "refused"}
    assert len(logged) >= 10  # the log takes 20 a second
    assert logged <= reasons
    assert "forged" not in {event["event"] for event in events}


def test_odd_names_make_no_metric_label(make_daemon):
    daemon = make_daemon(metrics=METRICS).start()
    before = daemon.metrics()
    for name in [*ODD_NAMES, *NOT_TEXT, "unknown"]:
        refused(daemon, None, raw.hello(name))
    after = daemon.metrics()
    assert all(SAMPLE.fullmatch(series) for series in after)
    assert set(re.findall(r'stream="([^"]*)"', "".join(after))) <= {"", "ctr"}
    assert after != before


def test_secrets_reach_no_log_error_status_or_metric(make_daemon, tmp_path):
    (tmp_path / "password").write_text("hush-in-a-file\n")
    properties = {
        "debug": "all",
        "security.protocol": "sasl_plaintext",
        "sasl.mechanism": "PLAIN",
        "sasl.username": "relay",
        "ssl.key.password": "hush-key",
        "ssl.keystore.password": "hush-keystore",
        "sasl.oauthbearer.config": "hush-token",
    }
    files = {"sasl.password": str(tmp_path / "password")}
    nowhere = f"127.0.0.1:{free_ports()}"
    sink = kafka_sink(nowhere, "updates", properties=properties, property_files=files)
    daemon = make_daemon(sinks={"serving": sink}, log={"level": "debug"}, metrics=METRICS).start()
    publish(daemon, [1], level="durable")
    eventually(lambda: daemon.sink("serving")["last_error"], "the sink's error")
    assert daemon.events("librdkafka")
    shown = [daemon.status(), daemon.get("/metrics"), daemon.cli("status", check=False)]
    for good, bad in [
        ('"PLAIN"', '"PLAIN", "linger.ms": "hush-wrong-key"'),
        ('"hush-key"', '["hush-list"]'),
        ('"hush-key"', "hush-one,hush-two"),
        ('"hush-key"', '"hush-\\q"'),
        ('"hush-key"', "*hush-alias"),
        ('"hush-key"', "!hush-tag"),
        (str(tmp_path / "password"), "hush-not-a-file"),
        (nowhere, f"relay:hush-url@{nowhere}"),
    ]:
        outcome = reload(daemon, json.dumps(daemon.config).replace(good, bad))
        assert outcome["event"] == "reload_rejected"
        shown.append(daemon.status())
    daemon.kill()
    assert not re.findall(r".{0,200}hush.{0,40}", f"{shown}\n{daemon.log_path.read_text()}")

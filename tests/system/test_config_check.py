"""The config as steprelayd takes it. The unit tests have every key and error."""

import re
import subprocess

import pytest

from support.daemon import BUILD, PATIENCE, ROOT

SAMPLE = (ROOT / "conf/steprelay.yaml").read_text()
EXAMPLES = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/configuration.md").read_text(), re.DOTALL)
KAFKA = """streams:
  ctr:
    sinks:
      serving:
        type: kafka
        brokers: 127.0.0.1:1
        topic: t
        properties:
          {}
"""


@pytest.fixture
def check(tmp_path):
    (tmp_path / "kafka-password").write_text("hunter2\n")

    def run(text, encoding="utf-8"):
        (tmp_path / "relay.yaml").write_bytes(text.encode(encoding))
        command = [BUILD / "steprelayd", "--config", "relay.yaml", "--check"]
        return subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE, check=False
        )

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_the_sample_is_valid_however_it_is_saved(check, encoding, line_end):
    done = check(SAMPLE.replace("\n", line_end), encoding)
    assert done.returncode == 0, done.stderr


def test_the_samples_comments_are_valid_settings(check):
    text = re.sub(r"^( *)# (?= *[a-z_.]+:( |$))", r"\1", SAMPLE, flags=re.MULTILINE)
    assert "\nlimits:\n" in text
    assert "\n  ctr:\n" in text
    done = check(text.replace("group: trainers", "group: root"))
    assert done.returncode == 0, done.stderr


def test_the_manuals_examples_are_valid(check):
    assert EXAMPLES
    for example in EXAMPLES:
        done = check(example)
        assert done.returncode == 0, example + done.stderr


def test_an_error_gives_file_line_and_key(check):
    done = check("# mine\r\njournal:\r\n  max_byets: 1GiB\r\n")
    assert done.returncode != 0
    assert "relay.yaml:3: journal.max_byets: unknown key; did you mean" in done.stderr


@pytest.mark.parametrize("key", ["sasl.pasword", "security.protocol"])
def test_librdkafkas_properties_are_checked_without_showing_values(check, key):
    done = check(KAFKA.format(f"{key}: hunter2"))
    assert done.returncode != 0
    assert f"relay.yaml:9: streams.ctr.sinks.serving.properties.{key}: " in done.stderr
    assert "hunter2" not in done.stdout + done.stderr


def test_checking_creates_nothing(check, tmp_path):
    done = check("journal: {dir: j}\nstreams: {s: {sinks: {a: {type: directory, path: a}}}}")
    assert done.returncode == 0, done.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"relay.yaml", "kafka-password"}


def test_relative_paths_and_patterns_lead_beside_the_config(make_daemon):
    sinks = {"archive": {"type": "directory", "path": "out/{stream}"}}
    daemon = make_daemon(streams={"team-*": {"sinks": sinks}}).start(cwd="/")
    frames = ROOT / "tests/data/easyrec-frames/dense"
    daemon.cli("push", "team-a", frames)
    delivered = daemon.home / "out/team-a/dense_update_70"
    assert delivered.read_bytes() == (frames / "dense_update_70").read_bytes()

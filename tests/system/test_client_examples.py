"""The manual's examples work as printed."""

import os
import re
import subprocess

import pytest

from support.daemon import BUILD, PATIENCE, ROOT
from support.frames import flagged_frames

NAMES = {f"{kind}_update_{step}" for kind in ("sparse", "dense") for step in (1, 2, 3)}


def test_the_python_example(daemon, monkeypatch):
    monkeypatch.setenv("STEPRELAY_SOCKET", daemon.socket)
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/clients.md").read_text(), re.S)[1], {})
    assert flagged_frames(daemon.archive).keys() == NAMES


@pytest.mark.unsanitized
def test_the_c_example(daemon, tmp_path):
    program = tmp_path / "push"
    flags = ["-std=c99", "-pedantic", "-Wall", "-Werror", f"-I{ROOT}/include", "-o", program]
    sources = [ROOT / "docs/examples/push.c", BUILD / "libsteprelay.a"]
    subprocess.run(["cc", *flags, *sources], check=True)
    environment = {**os.environ, "STEPRELAY_SOCKET": daemon.socket}
    subprocess.run([program], env=environment, check=True, timeout=PATIENCE)
    assert flagged_frames(daemon.archive).keys() == NAMES

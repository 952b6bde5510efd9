import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tomllib

import steprelay
from support.daemon import BUILD, ROOT
from support.frames import dense_frame

TRAINER = """
import pathlib, sys, steprelay
assert steprelay.__file__.startswith(sys.prefix)
assert all(pathlib.Path(*steprelay.__path__, f).is_file() for f in ("py.typed", "_native.pyi"))
with steprelay.connect("ctr") as relay:
    relay.push_dense(1, [steprelay.Tensor(0, [1.5])])
    relay.flush("delivered")
try:
    print([update.step for update in steprelay.follow(sys.argv[1], wait=False)])
except steprelay.Error as error:
    print(error)
"""


def test_the_package_and_the_library_have_one_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["version"] == steprelay.__version__


def test_the_extensions_list_every_file_that_they_need():
    def built(source, suffix):
        return (BUILD / "obj" / source).with_suffix(suffix)

    def symbols(which, sources):
        objects = {str(built(source, ".o")): source for source in sources}
        listing = subprocess.check_output(["nm", "-gAP", which, *objects], text=True)
        rows = (line.rsplit(": ", 1) for line in listing.splitlines())
        return {rest.split()[0]: objects[path] for path, rest in rows}

    everything = [str(path.relative_to(ROOT)) for path in ROOT.glob("src/**/*.c")]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for module in project["tool"]["setuptools"]["ext-modules"]:
        sources, listed = module["sources"], {*module["sources"], *module["depends"]}
        assert not [file for file in listed if not (ROOT / file).exists()], "remove these"
        others = symbols("--defined-only", set(everything) - listed)
        called = symbols("-u", sources).keys() - symbols("--defined-only", sources).keys()
        needed = {others[name] for name in called if name in others}
        for source in sources:
            words = built(source, ".d").read_text().split()
            needed |= {word for word in words if word.endswith(".h") and word[0] != "/"}
        missing = sorted(needed - listed)
        assert not missing, f"add {missing} to {module['name']} in pyproject.toml"


@pytest.mark.unsanitized
def test_pip_installs_from_a_git_url_with_or_without_the_readers_libraries(make_daemon, tmp_path):
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))
    }

    # Optimizing would take most of this test's time.
    compiler = tmp_path / "cc"
    compiler.write_text('#!/bin/sh\nexec cc "$@" -O0 -g0 -U_FORTIFY_SOURCE\n')
    compiler.chmod(0o755)
    environment["CC"] = str(compiler)

    def run(*command, **more):
        return subprocess.check_output(
            command, cwd=tmp_path, env={**environment, **more}, text=True, timeout=600
        )

    # A repository of its own, so that the test sees uncommitted work and needs no .git here.
    source = tmp_path / "source"
    litter = shutil.ignore_patterns("__pycache__", "*.egg-info", "*.so")
    for folder in ("src", "include"):
        shutil.copytree(ROOT / folder, source / folder, ignore=litter)
    shutil.copy(ROOT / "pyproject.toml", source)
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost")
    run(*git, "init", "--quiet")
    run(*git, "add", ".")
    run(*git, "commit", "--quiet", "--no-gpg-sign", "--message=Source")

    run(sys.executable, "-m", "venv", "venv")
    hidden = tmp_path / "hidden"
    for header in ("librdkafka/rdkafka.h", "json-c/json.h", "xxhash.h"):
        (hidden / header).parent.mkdir(parents=True, exist_ok=True)
        (hidden / header).write_text("#error not installed\n")
    install = ("venv/bin/pip", "install", "--quiet", f"git+{source.as_uri()}")
    for name, options, variables, expected in (
        ("bare", (), {"CPATH": str(hidden)}, "install the Debian packages librdkafka-dev"),
        ("whole", ("--force-reinstall", "--no-deps"), {}, "[1]"),
    ):
        daemon = make_daemon(name).start()
        run(*install, *options, **variables)
        trainer = ("venv/bin/python", "-c", TRAINER, daemon.archive)
        assert expected in run(*trainer, STEPRELAY_SOCKET=daemon.socket)
        frame = (daemon.archive / "dense_update_1").read_bytes()
        assert frame == dense_frame(1, [(0, np.float32(1.5))])

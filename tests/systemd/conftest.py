import os
import shutil

import pytest
from machine import Machine, debian_root

from support.daemon import BUILD


@pytest.fixture(scope="session")
def package():
    (path,) = BUILD.glob("steprelay_*.deb")
    return path


@pytest.fixture(scope="session")
def root(package):
    assert os.geteuid() == 0, "systemd-nspawn needs root: run `sudo make test-systemd`"
    return debian_root(package)


@pytest.fixture
def machine(root, package, tmp_path):
    """Freshly booted, with the package installed from /root/steprelay.deb."""
    machine = Machine(root, tmp_path / "console.log")
    try:
        machine.await_boot()
        shutil.copy(package, machine.path("/root/steprelay.deb"))
        machine.run("dpkg --install /root/steprelay.deb")
        yield machine
        # pytest shows it if the test failed.
        print(machine.run("journalctl --unit steprelay --lines 60").stdout)
    finally:
        machine.close()

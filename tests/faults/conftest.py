import collections
import contextlib

import pytest

from faults.rig.disk import Disk, keep_mounts_private
from faults.rig.relay import Relay

TALLIES = collections.defaultdict(collections.Counter)


@pytest.fixture(scope="session")
def private_mounts():
    keep_mounts_private()


@pytest.fixture
def make_disk(tmp_path, private_mounts):
    """Makes mounted disks, which go when the test ends."""
    with contextlib.ExitStack() as cleanup:

        def make(name, megabytes=256):
            disk = Disk(tmp_path / name, megabytes)
            cleanup.callback(disk.close)
            return disk.mount()

        yield make


# It names make_disk so that the daemons stop before their disks go.
@pytest.fixture
def make_relay(tmp_path, make_disk):
    """Makes relays, not yet started, that are stopped when the test ends."""
    with contextlib.ExitStack() as cleanup:

        def make(name="relay", **options):
            relay = Relay(tmp_path / name, **options)
            cleanup.callback(relay.close)
            return relay

        yield make


@pytest.fixture
def tally(request):
    """Counts that are summed over a test's rounds, and printed at the end."""
    return TALLIES[request.node.originalname]


def pytest_terminal_summary(terminalreporter):
    for test, counts in TALLIES.items():
        terminalreporter.line(f"{test}: " + ", ".join(f"{n} {what}" for what, n in counts.items()))

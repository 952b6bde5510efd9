import contextlib

import pytest

from support.broker import broker  # noqa: F401 (a fixture)
from support.daemon import Daemon


@pytest.fixture
def make_daemon(tmp_path):
    """Makes daemons, not yet started, that are stopped when the test ends."""
    with contextlib.ExitStack() as cleanup:

        def make(name="relay", **options):
            daemon = Daemon(tmp_path / name, **options)
            cleanup.callback(daemon.close)
            return daemon

        yield make


@pytest.fixture
def daemon(make_daemon):
    return make_daemon().start()

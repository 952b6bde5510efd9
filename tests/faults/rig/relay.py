"""The daemon's fault build, with a ledger and a watch on its directory sink."""

import signal
from pathlib import Path

from faults.rig.checker import check_directory
from faults.rig.inject import FAULT_DAEMON
from faults.rig.ledger import Ledger
from faults.rig.trainer import Trainer
from faults.rig.watch import FlagWatch
from faults.rig.writer import Writer
from support.daemon import PATIENCE, Daemon, eventually


class Relay(Daemon):
    """The ledger is that of the stream `ctr`. `archive` moves its sink of that name."""

    def __init__(self, home, archive=None, **options):
        super().__init__(home, program=FAULT_DAEMON, **options)
        if archive:
            self.archive = Path(archive)
            self.sinks["archive"]["path"] = str(archive)
        self.ledger = Ledger(self.home / "ledger")
        self.watch = None

    @property
    def sinks(self):
        return self.config["streams"]["ctr"]["sinks"]

    def watch_flags(self, earlier=()):
        """Makes the archive's directory. From now on `check` also judges the order of flags."""
        self.stop_watching()
        self.watch = FlagWatch(self.archive, earlier)
        return self

    def stop_watching(self):
        if self.watch:
            self.watch.close()
        self.watch = None

    def writer(self, **options):
        return Writer(self.ledger, self.socket, **options)

    def trainer(self, argument=0, **options):
        return Trainer(self.ledger, self.socket, argument, **options)

    def steer(self, action, sink="archive", *options):
        return self.cli("sink", action, "ctr", sink, *options).stdout

    def await_killed(self):
        assert self.process.wait(PATIENCE) == -signal.SIGKILL, self.log_path.read_text()[-6000:]

    def drain(self):
        """Waits until the writer has left, and every sink has all that the journal holds."""

        def drained():
            stream = self.status()["streams"]["ctr"]
            sinks = stream["sinks"].values()
            return (
                stream["state"] == "ok"
                and stream["writer_pid"] is None
                and all(sink["state"] == "ok" and sink["backlog_updates"] == 0 for sink in sinks)
            )

        eventually(drained, "the backlog to drain")

    def check(self, owed="queued", gaps=False):
        return check_directory(self.ledger, self.archive, owed, self.watch, gaps)

    def close(self):
        self.stop_watching()
        super().close()

"""A relay whose journal and sink each have a disk of their own."""

from faults.rig.checker import Broken
from support.daemon import cli

PLACES = {"both": ("journal", "sink"), "journal": ("journal",), "sink": ("sink",)}


class Host:
    def __init__(self, make_disk, make_relay):
        self.disks = {name: make_disk(f"{name}-disk", 512) for name in PLACES["both"]}
        self.relay = make_relay(
            archive=self.disks["sink"].path / "archive",
            journal={"dir": str(self.disks["journal"].path / "journal"), "max_bytes": "2MiB"},
        )
        self.relay.sinks["archive"]["require_mount"] = str(self.disks["sink"].path)
        self.relay.watch_flags().start().drain()
        self.relay.stop()
        self.flags_lost = 0

    def cut_power(self, where, trainer=None):
        """The trainer dies too, since its resend would hide a loss. Nothing is started again."""
        processes = [self.relay.process] + ([trainer.process] if trainer else [])
        # The signal comes first: a dead host acknowledges nothing, whatever its last sync returns.
        for process in processes:
            process.kill()
        for name in PLACES[where]:
            self.disks[name].cut_power()
        self.relay.await_killed()
        if trainer:
            trainer.kill()
        self.relay.ledger.forgive_queued()
        self.restore_power(where)
        verified = cli("verify", self.relay.journal, check=False)
        if verified.returncode != 0:
            raise Broken([("damaged journal", verified.stdout + verified.stderr)])

    def restore_power(self, where):
        """A flag that was not yet synced may be gone, and is then rightly raised again."""
        raised, touched = self.relay.watch.seen()
        self.relay.stop_watching()
        for name in PLACES[where]:
            self.disks[name].restore_power()
        kept = self.relay.check("delivered").names
        if touched or raised[: len(kept)] != kept:
            raise Broken([("repeated", f"flags {raised}, changes to {touched}, frames {kept}")])
        self.flags_lost += len(raised) - len(kept)
        self.relay.watch_flags(kept)

    def recover(self):
        self.relay.start().drain()
        self.relay.stop()
        return self.relay.check()

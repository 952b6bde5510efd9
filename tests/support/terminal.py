"""A program on a real terminal."""

import contextlib
import os
import pty
import select
import subprocess

from support.daemon import PATIENCE


class Terminal:
    def __init__(self, command, **options):
        self.master, slave = pty.openpty()
        self.process = subprocess.Popen(
            command, stdin=slave, stdout=slave, stderr=slave, start_new_session=True, **options
        )
        os.close(slave)
        self.unread = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait(PATIENCE)
        os.close(self.master)

    def type(self, keys):
        os.write(self.master, keys.encode())

    def read_until(self, text):
        """What the program wrote since the last call, up to and with `text`."""
        while text.encode() not in self.unread:
            more = b""
            if select.select([self.master], [], [], PATIENCE)[0]:
                # Reading fails once the program has ended.
                with contextlib.suppress(OSError):
                    more = os.read(self.master, 65536)
            assert more, f"no {text!r} in {self.unread[-2000:]!r}"
            self.unread += more
        before, found, self.unread = self.unread.partition(text.encode())
        return (before + found).decode()

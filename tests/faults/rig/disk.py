"""An ext4 file system on a loop image, whose power can be cut. It needs root."""

import ctypes
import fcntl
import os
import struct
import subprocess

from support.daemon import eventually

SHUTDOWN = 0x8004587D
WITHOUT_LOG_FLUSH = 2
CLONE_NEWNS = 0x20000


def keep_mounts_private():
    """Else a container that starts meanwhile takes a copy of a mount, and keeps a stopped file
    system alive past its unmount. This way the mounts also end with the tests, however they end."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNS) != 0:
        raise OSError(ctypes.get_errno(), "cannot make a mount namespace; these tests need root")
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)


class Disk:
    def __init__(self, path, megabytes=256):
        self.path = path
        self.image = path.with_name(f"{path.name}.img")
        self._mounted = False
        path.mkdir(parents=True)
        with self.image.open("wb") as image:
            image.truncate(megabytes << 20)
        subprocess.run(["mkfs.ext4", "-q", "-b", "4096", "-m", "0", self.image], check=True)

    def mount(self):
        # With a long commit interval, nothing but the daemon's own syncs saves its data.
        options = "loop,commit=300,noinit_itable"
        subprocess.run(["mount", "-o", options, self.image, self.path], check=True)
        self._mounted = True
        return self

    def unmount(self, lazily=False):
        if self._mounted:
            subprocess.run(["umount", *["--lazy"] * lazily, self.path], check=True)
        self._mounted = False

    def cut_power(self):
        """From here on nothing reaches the image, and every call fails."""
        # The call stops whichever file system it is aimed at.
        assert self._mounted and os.path.ismount(self.path)
        top = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.ioctl(top, SHUTDOWN, struct.pack("I", WITHOUT_LOG_FLUSH))
        finally:
            os.close(top)

    def restore_power(self):
        """What was not synced is gone. It waits until no process has a file open."""
        command = ["umount", self.path]
        eventually(lambda: subprocess.run(command, check=False).returncode == 0, "the unmount")
        self._mounted = False
        self.mount()

    def close(self):
        self.unmount(lazily=True)
        self.image.unlink()

"""Watches a sink's directory as a consumer would, since its end state cannot show a repeat."""

import ctypes
import os
import select
import struct
import threading

MODIFY, MOVED_FROM, MOVED_TO, CREATE, DELETE, OVERFLOW = 0x2, 0x40, 0x80, 0x100, 0x200, 0x4000
EVENT = struct.Struct("iIII")
libc = ctypes.CDLL(None, use_errno=True)


class FlagWatch:
    """`earlier` names the frames that were flagged before the watch began."""

    def __init__(self, directory, earlier=()):
        directory.mkdir(parents=True, exist_ok=True)
        self._raised = list(earlier)
        self._touched = []
        self._standing = {flag.stem for flag in directory.glob("*.done")}
        self._overflowed = False
        self._lock = threading.Lock()
        self._events = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        mask = MODIFY | MOVED_FROM | MOVED_TO | CREATE | DELETE
        if libc.inotify_add_watch(self._events, bytes(directory), mask) < 0:
            raise OSError(ctypes.get_errno(), "cannot watch", str(directory))
        self._stop = os.eventfd(0)
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def seen(self):
        """(frames in the order of their flags, frames that changed while they had one)"""
        self._drain()
        assert not self._overflowed, "the watch has missed events"
        return list(self._raised), list(self._touched)

    def close(self):
        os.eventfd_write(self._stop, 1)
        self._thread.join()
        os.close(self._stop)
        os.close(self._events)

    def _follow(self):
        while not select.select([self._stop], [], [], 0.05)[0]:
            self._drain()

    def _drain(self):
        with self._lock:
            while select.select([self._events], [], [], 0)[0]:
                events = os.read(self._events, 1 << 20)
                at = 0
                while at < len(events):
                    _, mask, _, length = EVENT.unpack_from(events, at)
                    at += EVENT.size + length
                    self._note(mask, events[at - length : at].rstrip(b"\0").decode())

    def _note(self, mask, name):
        frame, suffix = os.path.splitext(name)
        self._overflowed |= bool(mask & OVERFLOW)
        if suffix != ".done":
            if name in self._standing:
                self._touched.append(name)
        elif mask & (CREATE | MOVED_TO):
            self._raised.append(frame)
            self._standing.add(frame)
        elif mask & (DELETE | MOVED_FROM):
            self._standing.discard(frame)

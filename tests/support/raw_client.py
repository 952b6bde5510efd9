"""A client that checks nothing, for sending what the real one never would."""

import contextlib
import fcntl
import json
import os
import socket
import struct
from typing import NamedTuple

from support.daemon import PATIENCE, eventually
from support.operating import await_frames, publish
from support.training import directory_sink

HELLO, BUFFER, PUSH, FLUSH, STATUS, STEER = range(1, 7)
WELCOME, DURABLE, DELIVERED, WAITING, REFUSED, REPORT = range(101, 107)
PROTOCOL, UNKNOWN_STREAM, DENIED, FORMAT, LIMIT, INVALID, SYSTEM, TIMEOUT = (
    1,
    2,
    3,
    8,
    9,
    10,
    12,
    14,
)
INLINE = 2**64 - 1


class Refusal(NamedTuple):
    code: int
    text: str


def text(name):
    data = name.encode() if isinstance(name, str) else name
    return struct.pack("<H", len(data)) + data


def message(kind, body=b""):
    return struct.pack("<IHH", len(body), kind, 1) + body


def hello(stream="ctr"):
    return message(HELLO, struct.pack("<IQQqQ4I", 1, 0, 0, -1, 0, 0, 1, 0, 1) + text(stream))


def tensor(elements, name="", value_type=3):
    return struct.pack("<qQII3BQ", 0, 0, 0, 0, 0, value_type, 1, elements) + text(name)


def push(step, tensors, offset=INLINE):
    """A dense update, whose number is its step."""
    return message(
        PUSH, struct.pack("<QQIIq", step, offset, 0, len(tensors), step) + b"".join(tensors)
    )


def flush(*sinks):
    return message(FLUSH, struct.pack("<QI", 1, len(sinks)) + b"".join(map(text, sinks)))


def steer(action, stream="ctr", sink="archive"):
    return message(STEER, struct.pack("<I", action) + text(stream) + text(sink))


@contextlib.contextmanager
def memfd(size, seals=fcntl.F_SEAL_SHRINK):
    with open(os.memfd_create("buffer", os.MFD_ALLOW_SEALING), "r+b", buffering=0) as file:
        file.truncate(size)
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, seals)
        yield file


class RawClient:
    """With a `stream` it is a writer that has been welcomed."""

    def __init__(self, daemon, stream=None):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(PATIENCE)
        self.socket.connect(daemon.socket)
        self._replies = self.socket.makefile("rb")
        if stream:
            self.send(hello(stream)).receive(WELCOME)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._replies.close()
        self.socket.close()

    def send(self, data, files=()):
        with contextlib.suppress(ConnectionError):  # the refusal says why
            if files:
                socket.send_fds(self.socket, [data], [file.fileno() for file in files])
            else:
                self.socket.sendall(data)
        return self

    def receive(self, wanted):
        while header := self._replies.read(8):
            size, kind, _ = struct.unpack("<IHH", header)
            body = self._replies.read(size)
            if kind == wanted:
                return body
            assert kind not in (REFUSED, WELCOME, REPORT), (kind, body)
        raise AssertionError(f"the daemon closed the connection without a reply of type {wanted}")

    def refusal(self):
        body = self.receive(REFUSED)
        return Refusal(struct.unpack_from("<I", body, 8)[0], body[14:].decode())

    def expect_refusal(self, code, words):
        refusal = self.refusal()
        assert refusal.code == code, refusal
        assert words in refusal.text

    def await_durable(self, number):
        while struct.unpack("<Q", self.receive(DURABLE))[0] < number:
            pass

    def report(self):
        return json.loads(self.receive(REPORT).decode())


def add_neighbour(daemon):
    sinks = {"archive": directory_sink(daemon.home / "neighbour")}
    daemon.config["streams"]["neighbour"] = {"sinks": sinks}
    return daemon


def assert_neighbour_delivers(daemon):
    await_frames(daemon.home / "neighbour", publish(daemon, [1, 2], stream="neighbour"))


def assert_no_client_descriptor_is_left(daemon):
    """Waits until the daemon's only socket is the one that it listens on."""
    folder = f"/proc/{daemon.process.pid}/fd"

    def only_its_own():
        targets = []
        for name in os.listdir(folder):
            with contextlib.suppress(FileNotFoundError):
                targets += [os.readlink(f"{folder}/{name}")] if int(name) > 2 else []
        marks = ("socket:", "memfd:", "/upload", "/passed")
        return sum(any(mark in target for mark in marks) for target in targets) == 1

    eventually(only_its_own, "the daemon to close its clients' descriptors")

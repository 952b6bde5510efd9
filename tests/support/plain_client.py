"""A client in plain Python, written from docs/protocol.md alone."""

import socket
import struct

HELLO, PUSH, FLUSH, WELCOME, DURABLE, DELIVERED, REFUSED = 1, 3, 4, 101, 102, 103, 105
TYPES = {"i": 1, "q": 2, "f": 3}  # by the type code of an array.array


def text(string):
    return struct.pack("<H", len(string.encode())) + string.encode()


class Client:
    def __init__(self, path, stream, start_step=-1):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(path)
        self.replies = self.socket.makefile("rb")
        self.pushes = 0
        self.send(HELLO, struct.pack("<IQQqQ4I", 1, 0, 0, start_step, 0, 0, 1, 0, 1) + text(stream))
        self.run = self.receive(WELCOME)

    def send(self, kind, body, payload=b""):
        try:
            self.socket.sendall(struct.pack("<IHH", len(body), kind, 1) + body + payload)
        except ConnectionError:
            self.receive(REFUSED)

    def receive(self, wanted):
        """Gives the u64 that opens the next reply of that type."""
        while header := self.replies.read(8):
            size, kind, _version = struct.unpack("<IHH", header)
            body = self.replies.read(size)
            if kind == REFUSED:
                _number, code, length = struct.unpack_from("<QIH", body)
                raise RuntimeError(code, body[14 : 14 + length].decode())
            if kind == wanted:
                return struct.unpack_from("<Q", body)[0]
        raise ConnectionError("the daemon went away")

    def push(self, step, entries):
        """Each entry is (id, shape, keys or None, values). Returns once they are durable."""
        self.pushes += 1
        sparse, payload = entries[0][2] is not None, b""
        body = struct.pack("<QQIIq", self.pushes, 2**64 - 1, sparse, len(entries), step)
        for id_, shape, keys, values in entries:
            types = (TYPES[keys.typecode] if sparse else 0, TYPES[values.typecode])
            body += struct.pack(f"<qQII3B{len(shape)}Q", id_, 0, 0, 0, *types, len(shape), *shape)
            body += text("")
            for data in map(bytes, (keys, values) if sparse else (values,)):
                payload += data + bytes(-len(data) % 8)
        self.send(PUSH, body, payload)
        while self.receive(DURABLE) < self.pushes:
            pass

    def flush(self):
        self.send(FLUSH, struct.pack("<QI", self.pushes, 0))
        self.receive(DELIVERED)

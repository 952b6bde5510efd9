"""Finds the records in a journal's files, so that tests can damage chosen bytes."""

import struct
from pathlib import Path
from typing import NamedTuple

SEGMENT_HEADER_BYTES = 32
HEADER = struct.Struct("<4sIIIQQQ24x")
TYPES = {1: "memory", 2: "run", 3: "piece", 4: "mark", 5: "join", 6: "end", 7: "copy", 8: "floor"}


class Record(NamedTuple):
    file: Path
    type: str
    sequence: int
    start: int
    body: int
    payload: int
    end: int

    def middle_of(self, part):
        bounds = [self.start, self.body, self.payload, self.end]
        index = ["header", "body", "payload"].index(part)
        return (bounds[index] + bounds[index + 1]) // 2


def segments(folder):
    return sorted(folder.glob("*.segment"))


def records(folder):
    """It checks nothing, so the files must be sound and not reused."""
    found = []
    for file in segments(folder):
        data = file.read_bytes()
        start = SEGMENT_HEADER_BYTES
        while data[start : start + 4] == b"SRr1":
            _, type_, _, body_bytes, payload_bytes, sequence, _ = HEADER.unpack_from(data, start)
            body = start + HEADER.size
            payload = body + -(-body_bytes // 8) * 8
            end = payload + payload_bytes
            found.append(Record(file, TYPES[type_], sequence, start, body, payload, end))
            start = end
    return found


def pieces(folder):
    return [record for record in records(folder) if record.type == "piece"]


def overwrite(file, offset, data):
    with file.open("r+b") as opened:
        opened.seek(offset)
        opened.write(data)


def flip(file, offset):
    """Flipping again undoes it."""
    overwrite(file, offset, bytes([file.read_bytes()[offset] ^ 0x10]))

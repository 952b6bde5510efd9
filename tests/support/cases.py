"""Pushes one of frames.CASES, as a new run from the step before it, and waits for delivery."""

import json
import subprocess

import steprelay
from support.daemon import BUILD, PATIENCE
from support.frames import load_case


def push_from_python(socket, stream, folder, inline=False):
    kind, step, entries = load_case(folder)
    options = {"start_step": step - 1, "timeout": PATIENCE, "buffer_bytes": 1 << 20}
    with steprelay.connect(stream, socket, inline=inline, **options) as relay:
        if kind == "sparse":
            tables = [
                steprelay.Rows(e["id"], e["keys"], e["values"], key_offset=e["key_offset"])
                for e in entries
            ]
            relay.push_sparse(step, tables)
        else:
            relay.push_dense(step, [steprelay.Tensor(e["id"], e["values"]) for e in entries])
        relay.flush("delivered")


def push_from_c(socket, stream, folder, inline=False):
    case = json.loads((folder / "input.json").read_text())
    arguments = [socket, stream, "inline" if inline else "shared", case["kind"], case["step"]]
    for entry in case["entries"]:
        if case["kind"] == "sparse":
            fields = ("id", "rows", "width", "key_type", "key_offset", "keys", "values")
            arguments += [entry[field] for field in fields]
        else:
            arguments += [entry["id"], ",".join(map(str, entry["shape"])), entry["values"]]
    command = [BUILD / "tests/push_case", *map(str, arguments)]
    subprocess.run(command, cwd=folder, check=True, timeout=PATIENCE)

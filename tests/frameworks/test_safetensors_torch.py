"""The stock safetensors library opens both sinks' frames for PyTorch."""

import safetensors.torch
import torch

import steprelay
from support.daemon import PATIENCE

DTYPES = [
    torch.bfloat16,
    torch.float16,
    torch.float32,
    torch.float64,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
]


def described(tensors):
    return {name: (t.dtype, t.shape, t.double().tolist()) for name, t in tensors.items()}


def test_every_frame_and_part_opens(make_daemon, broker, tmp_path):
    topic = broker.create_topic(settings={"max.message.bytes": 20_000})
    sinks = {
        "serving": broker.sink(topic, format="safetensors"),
        "native": {"type": "directory", "path": str(tmp_path / "native"), "format": "safetensors"},
    }
    daemon = make_daemon(sinks=sinks).start()
    keys, rows = torch.tensor([4, 9, 1]), torch.arange(15).reshape(3, 5)
    dense = {str(dtype): rows.to(dtype) for dtype in DTYPES}
    large = torch.arange(30_000).reshape(3, -1).bfloat16()
    with steprelay.connect("ctr", daemon.socket, timeout=PATIENCE, buffer_bytes=1 << 20) as relay:
        relay.push_sparse(1, [steprelay.Rows(0, keys, rows.bfloat16(), name="user")])
        relay.push_sparse(2, [steprelay.Rows(0, deleted=keys, name="user")])
        relay.push_dense(2, [steprelay.Tensor(i, dense[n], n) for i, n in enumerate(dense)])
        relay.push_state(2, {"lr": 0.1}, [("m", large)])
        relay.flush("delivered")
    expected = {
        "sparse_update_1": {"user.keys": keys, "user.values": rows.bfloat16()},
        "sparse_update_2": {
            "user.keys": keys[:0],
            "user.values": rows[:0].bfloat16(),
            "user.deleted": keys,
        },
        "dense_update_2": dense,
        "state_update_2": {"m": large},
    }
    for name, tensors in expected.items():
        loaded = safetensors.torch.load_file(tmp_path / f"native/{name}.safetensors")
        assert described(loaded) == described(tensors)
    records = [safetensors.torch.load(record.frame) for record in broker.records(topic)]
    assert list(map(described, records[:3])) == list(map(described, expected.values()))[:3]
    parts = [part["m"] for part in records[3:]]
    assert len(parts) > 3
    assert torch.equal(torch.cat(parts), large.flatten())

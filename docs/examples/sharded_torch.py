"""Embedding tables that are cut by columns over the ranks, with an all-to-all in every step.

    torchrun --nproc-per-node 3 sharded_torch.py CHECKPOINTS LAST_STEP

Each rank pushes only its own columns, and the relay publishes whole rows. At the end each saves its
share in that folder. The stream `ctr` is at $STEPRELAY_SOCKET.
"""

from __future__ import annotations

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.nn.functional import all_to_all_single

import steprelay

TABLE_ROWS, WIDTH, BATCH = (1000, 300), 16, 32


def exchange(slices: torch.Tensor, widths: list[int]) -> torch.Tensor:
    """From this rank's columns for every rank's batch, to every column for this rank's batch."""
    sizes = [BATCH * width for width in widths]
    sent = [sizes[dist.get_rank()]] * len(widths)
    received = all_to_all_single(torch.empty(sum(sizes)), slices.flatten(), sizes, sent)
    return torch.cat([part.view(BATCH, -1) for part in received.split(sizes)], dim=1)


def train(checkpoints: Path, last_step: int) -> None:
    rank, world_size = dist.get_rank(), dist.get_world_size()
    widths = [len(share) for share in torch.arange(WIDTH).tensor_split(world_size)]
    columns = (sum(widths[:rank]), WIDTH)
    torch.manual_seed(rank)
    tables = [torch.nn.Embedding(rows, widths[rank], sparse=True) for rows in TABLE_ROWS]
    top = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(WIDTH * len(tables), 1))
    optimizer = torch.optim.SGD([*top.parameters(), *(table.weight for table in tables)], lr=0.1)

    run = [steprelay.new_run()]
    dist.broadcast_object_list(run)  # one number ties the ranks together
    with steprelay.connect("ctr", start_step=0, run=run[0], rank="env") as relay:
        for step in range(1, last_step + 1):
            own = torch.stack([torch.randint(rows, (BATCH,)) for rows in TABLE_ROWS], dim=1)
            batches = [torch.empty_like(own) for _ in range(world_size)]
            dist.all_gather(batches, own)
            looked_up = torch.cat(batches).T
            rows = [exchange(table(keys), widths) for table, keys in zip(tables, looked_up)]
            logits = top(torch.cat(rows, dim=1))[:, 0]
            labels = (own.sum(dim=1) % 2).float()
            optimizer.zero_grad()
            torch.nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
            optimizer.step()

            pieces = []
            for id_, (table, keys) in enumerate(zip(tables, looked_up)):
                # The first push carries every row, since replicas have nothing yet.
                changed = keys.unique() if step > 1 else torch.arange(table.num_embeddings)
                values = table.weight.detach()[changed]
                pieces.append(steprelay.Rows(id_, changed, values, columns=columns))
            relay.push_sparse(step, pieces)
            if rank == 0:
                relay.push_dense(step, [steprelay.Tensor(*p) for p in enumerate(top.parameters())])
        relay.flush("delivered")

    share = {"tables": [table.weight for table in tables], "top": list(top.parameters())}
    checkpoints.mkdir(parents=True, exist_ok=True)
    torch.save(share, checkpoints / f"rank{rank}.pt")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(Path(sys.argv[1]), int(sys.argv[2]))
    dist.destroy_process_group()

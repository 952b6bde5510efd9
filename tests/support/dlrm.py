"""A small DLRM: embedding bags, a bottom and a top network, and pairwise interactions."""

import torch
from torch import nn

TABLE_ROWS = (3000, 800, 50)
WIDTH = 8
BATCH = 16


class Dlrm(nn.Module):
    def __init__(self, sparse=True):
        super().__init__()
        self.user = nn.Embedding(TABLE_ROWS[0], WIDTH, sparse=sparse)
        self.bags = nn.ModuleList(
            nn.EmbeddingBag(rows, WIDTH, mode="sum", sparse=sparse) for rows in TABLE_ROWS[1:]
        )
        self.bottom = nn.Sequential(nn.Linear(4, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(WIDTH + 6, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, numbers, user, bags):
        dense = self.bottom(numbers)
        looked_up = [bag(keys) for bag, keys in zip(self.bags, bags)]
        features = torch.stack([dense, self.user(user), *looked_up], dim=1)
        above, right = torch.triu_indices(4, 4, 1)
        pairs = (features @ features.transpose(1, 2))[:, above, right]
        return self.top(torch.cat([dense, pairs], dim=1))[:, 0]


def backward(model):
    """On a new batch. Returns the users in it."""
    user = torch.randint(TABLE_ROWS[0], (BATCH,))
    bags = [torch.randint(rows, (BATCH, 3)) for rows in TABLE_ROWS[1:]]
    logits = model(torch.randn(BATCH, 4).to(model.user.weight.dtype), user, bags)
    nn.functional.binary_cross_entropy_with_logits(logits.float(), (user % 2).float()).backward()
    return user


def train_step(model, optimizer):
    optimizer.zero_grad()
    user = backward(model)
    optimizer.step()
    return user


def differences(one, other):
    """The names of what is not the same, bit for bit."""

    def bits(tensor):
        return tensor.contiguous().view(-1).view(torch.uint8)

    theirs = other.state_dict()
    return [
        name for name, mine in one.state_dict().items() if not bits(mine).equal(bits(theirs[name]))
    ]

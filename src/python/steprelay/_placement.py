from __future__ import annotations

from typing import SupportsIndex, TypedDict

from . import _convert, _native
from ._errors import Refused


class Placement(TypedDict):
    rank: int
    world_size: int
    host: int
    hosts: int


def _pair(names: tuple[str, str], index: object, count: object) -> tuple[int, int]:
    """A count of 0 says that none was given."""
    number = 0 if count is None else _convert.integer(names[1], count, 1)
    if index is None and number > 1:
        raise Refused(f"{names[1]} is {number}, but {names[0]} is not given; give both")
    return 0 if index is None else _convert.integer(names[0], index, 0), number


def placement(host: SupportsIndex | None = None, hosts: SupportsIndex | None = None) -> Placement:
    """This process's place in its job, from the variables of torchrun, Horovod, MPI or Slurm.

    It is rank 0 of 1 without a launcher. Give `host` and `hosts` where those do not number the
    hosts, or where ranks do not push to one relay on each.
    """
    if host is not None and hosts is None:
        raise Refused(f"host is {host!r}, but hosts is not given; give both")
    rank, world_size, host, hosts = _native.place_from_env(*_pair(("host", "hosts"), host, hosts))
    return {"rank": rank, "world_size": world_size, "host": host, "hosts": hosts}


def resolve(
    rank: object, world_size: object, host: SupportsIndex | None, hosts: SupportsIndex | None
) -> tuple[int, int, int, int]:
    if not isinstance(rank, str):
        ranks = _pair(("rank", "world_size"), rank, world_size)
        return (*ranks, *_pair(("host", "hosts"), host, hosts))
    if rank != "env":
        raise Refused(f'rank is {rank!r}; give an int, or "env" for the launcher\'s')
    found = placement(host, hosts)
    if world_size not in (None, "env", found["world_size"]):
        raise Refused(
            f"world_size is {world_size!r}, but the launcher's variables say "
            f'{found["world_size"]}; leave it out with rank="env"'
        )
    return found["rank"], found["world_size"], found["host"], found["hosts"]

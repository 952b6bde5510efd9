from typing import Any

from ._source import Plain

class Follower:
    def __init__(
        self,
        source: Plain,
        position: tuple[int, int],
        after_step: int,
        after_run: int,
        from_oldest: bool,
        wait: bool,
        kinds: int,
        timeout: float,
        /,
    ) -> None: ...
    def peek(self) -> tuple[Any, ...] | None: ...
    def advance(self) -> None: ...
    def at_end(self) -> bool: ...
    def caught_up(self) -> bool: ...
    def close(self) -> None: ...

def same_destination(location: bytes, destination: bytes, /) -> bool: ...
def find_stale(
    source: Plain,
    run: int,
    start_step: int,
    start_run: int,
    silent_start_step: int,
    hosts: int,
    timeout: float,
    /,
) -> tuple[list[tuple[int, int, memoryview]], bool]: ...

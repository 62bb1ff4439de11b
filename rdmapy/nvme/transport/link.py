"""All that the target's protocol code knows of a connection."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Protocol, TypeAlias

# The most bytes for `send` and `write`.
SHORT_SIZE = 4096

Data: TypeAlias = bytes | bytearray | memoryview
# Memory of the host: its address, length and key.
Remote: TypeAlias = tuple[int, int, int]
Fill: TypeAlias = Callable[[memoryview], bool]
Then: TypeAlias = Callable[[memoryview | None], object]


class Link(Protocol):
    """The target's end of a queue. Only the target's thread uses it, except for `end` and `ended`.

    What is sent and written is copied at once, and reaches the host in that order. It leaves when
    the queue's `serve` returns, or at `flush`.

    Attributes:
        address: the local host and port.
        capsules: iterating takes those that have arrived.
        stalled: no more capsules should be taken, because the host is behind or the link has ended.
    """

    address: tuple[str, int]
    capsules: Iterable[bytes]
    stalled: bool

    @property
    def ended(self) -> str | None:
        """None while it works, else why it does not."""

    def end(self, reason: str) -> None: ...

    def send(self, data: bytes, invalidate: int | None) -> None:
        """Send a completion, which may `invalidate` a key of the host's."""

    def write(self, data: Data, remote: Remote) -> None: ...

    def transfer(self, remote: Remote, fill: Fill | None, then: Then) -> None:
        """Read `remote` into a buffer, or with `fill` write it from one, when a buffer is free.

        `fill` returns False to give up. Otherwise `then` gets the buffer after the transfer, or
        None if there is no memory for one.
        """

    def flush(self) -> None: ...

    def wake(self) -> None:
        """Flush, and have `serve` called soon. For whoever finishes a command outside of it."""

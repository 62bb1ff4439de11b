"""The classes of objects.c and leases.c, and what their subclasses in `rdmapy.verbs` inherit."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Generic, TypeVar

from rdmapy._native import lib
from rdmapy.errors import RdmaUnavailable

if TYPE_CHECKING:
    from typing_extensions import Self

    class HoldBase:
        users: int
        closed: bool

        def __enter__(self) -> Any: ...

        def __exit__(self, *exception: object) -> None: ...

    class TrackerBase:
        unclaimed: dict[Any, None]
        _eventful: list[Any]

        def collect(self) -> None:
            """Finish the work that the device has completed, keeping it for `poll`."""

        def poll(self) -> list[Any]:
            """Collect, and hand over what is unclaimed."""

        def _address(self) -> int: ...

    _W = TypeVar("_W")

    class QueueBase(Generic[_W]):
        def post(
            self,
            opcode: int,
            buffer: Any,
            remote: Any,
            hold: HoldBase | tuple[HoldBase, ...],
            request: bytes,
            report: int,
            context: object,
            on_finish: Any = None,
            /,
        ) -> _W:
            """Post the packed `request`, and return its new Work. Calls `_refuse` if it cannot."""

        def _address(self) -> int: ...

    class WorkBase:
        _packed_details: bytes | None
        _batch: int

        def _claim(self) -> bool: ...

        def _post_batch(self) -> Self: ...

        @staticmethod
        def _configure(work_class: type, statuses: tuple[int, ...], /) -> None: ...

    class BufferBase:
        def close(self) -> None:
            """Deregister the region, or give the buffer back to its pool or cache.

            May be repeated.
            """

        def release(self) -> None:
            """Like `close`, but a second release raises ClosedError."""

        @staticmethod
        def _address_of(memory: memoryview, /) -> int: ...

        @staticmethod
        def _configure(buffer_class: type, handle_class: type, rank: int, /) -> None: ...

    class Entry(Generic[_W]):
        """Registered memory on a shelf. It is idle while nobody has a lease on it."""

        extent: object

        def __call__(self) -> None:
            """End a lease."""

        def lend(self, length: int, lender: object, /) -> _W | None:
            """A lease from its start. None if it has been evicted, or its region is closed."""

        def index(self, owner: object, access: int, readonly: bool, extent: object, /) -> None:
            """Let `find` find it, and retire the entries of `owner` that lie inside it."""

        def retire(self) -> None:
            """Lend it no more, and close its region as soon as it is idle."""

    class ShelfBase(Generic[_W]):
        entries: dict[Entry[_W], None]
        index: dict[int, list[Entry[_W]]]  # by the id of their owner
        lease_name: str
        array_type: type | None
        hits: int
        evictions: int
        idle: int
        busy: int
        idle_bytes: int
        busy_bytes: int
        max_idle_bytes: int
        max_bytes: int
        max_entries: int
        smallest: int  # the smallest size class

        def take(self, length: int, lender: object, /) -> _W | None:
            """A lease on the entry of that size class that was last to become idle."""

        def find(self, memory: object, access: int, lender: object, /) -> _W | None:
            """A lease on `memory`, if an entry of its owner covers it with that access."""

        def owner_of(self, memory: object, /) -> object:
            """The object behind any memoryviews and arrays of `array_type`."""

        def round_up(self, size: int, /) -> int:
            """The largest size of the same class."""

        def evict_oldest(self) -> int:
            """Retire the entry that has been idle longest. Returns its size, or 0."""

        def trim(self) -> None:
            """Evict until the limits hold, or nothing is idle."""

        def _add(self, region: object, parents: tuple[HoldBase], packed: bytes, /) -> Entry[_W]: ...

else:
    _types = []
    try:
        lib.rp_make_types(id(_types))
    except RdmaUnavailable:
        # The subclasses can still be imported. Nothing gets as far as making one.
        _members = {"__slots__": (), "_configure": lambda *_: None}
        _types = [type("Absent", (), _members) for _ in range(7)]
    HoldBase, TrackerBase, QueueBase, WorkBase, BufferBase, ShelfBase, Entry = _types

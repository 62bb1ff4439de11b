"""The classes of objects.c, with what they add to their subclasses in `rdmapy.verbs`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Generic, TypeVar

from rdmapy._native import lib
from rdmapy.errors import RdmaUnavailable

if TYPE_CHECKING:
    from typing_extensions import Self

    class HoldBase:
        users: int
        closed: bool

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

else:
    _types = []
    try:
        lib.rp_make_types(id(_types))
    except RdmaUnavailable:
        # The subclasses can still be imported. Nothing gets as far as making one.
        _types = [type("Absent", (), {"_configure": lambda *_: None}) for _ in range(4)]
    HoldBase, TrackerBase, QueueBase, WorkBase = _types

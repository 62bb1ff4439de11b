"""Lifetimes: what is destroyed when, in any order of closing, from any thread.

A public object owns a `Handle`. Handles form the tree of parents and children, and refer to no
public object, so dropping one of those is enough to have it collected. Closing only marks a handle;
whoever is last to stop using it destroys it. Nothing here blocks, so finalizers and signal handlers
can close things too.

There are no locks. CPython switches threads and runs signal handlers only at calls and taken jumps,
so a statement such as `users += 1` is atomic. A user counts itself in before it looks at `closed`,
and a closer sets `closed` before it looks at `users`: one of the two always sees the other.
"""

from __future__ import annotations

import atexit
import enum
import errno
import logging
import operator
import os
import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from rdmapy._base.host import errno_error, explain_locked_memory
from rdmapy._base.waiting import Signal
from rdmapy._native import Pointer, error_number, objects
from rdmapy.errors import ClosedError, VerbsError
from rdmapy.verbs import idle_memory

if TYPE_CHECKING:
    from typing_extensions import Self

_log = logging.getLogger("rdmapy.verbs")
_EVICTED_FOR_A_TRY = 1 << 20
_R = TypeVar("_R", bound="Resource")

insist = objects.insist


class Rank(enum.IntEnum):
    """The order in which a parent closes its children."""

    WINDOW = objects.RANK_WINDOW
    QUEUE_PAIR = objects.RANK_QUEUE_PAIR
    SHARED_QUEUE = objects.RANK_SHARED_QUEUE
    MEMORY = objects.RANK_MEMORY
    COMPLETION_QUEUE = objects.RANK_COMPLETION_QUEUE
    DOMAIN = objects.RANK_DOMAIN


class Handle(objects.HoldBase):
    """The life of an object. `with handle as pointer` keeps it from being destroyed meanwhile.

    The handle comes first, and then takes the native object, so that one always has an owner.

    Args:
        destroy: runs when the handle is closed and has neither users nor children, before the
            native object is destroyed. If it is interrupted it runs again, so it must bear that.
        parents: None leaves them to `attach`.
        signal: notified on closing.
    """

    __slots__ = ("__weakref__",)

    def __init__(
        self,
        name: str,
        destroy: Callable[[], object] | None = None,
        parents: tuple[Handle, ...] | None = (),
        rank: Rank = Rank.MEMORY,
        signal: Signal | None = None,
    ) -> None:
        self.name, self.destroy, self.rank, self.signal = name, destroy, rank, signal
        if parents:
            self.attach(parents)
        elif parents is not None:
            _roots.add(self)

    def create(self, action: str, constructor: Any, *arguments: object, destructor: Any) -> Pointer:
        """`try_making_room`, which on a failure closes the handle and raises VerbsError."""
        if not (code := self.try_making_room(constructor, arguments, destructor)):
            return self.pointer
        self.close()
        advice = explain_locked_memory() if code == errno.ENOMEM else ""
        raise errno_error(VerbsError, code, action, advice)

    def try_making_room(
        self, constructor: Any, arguments: tuple[object, ...], destructor: Any
    ) -> int:
        """`try_create` for a queue, which an adapter pins like a region. Returns the errno."""
        while not self.try_create(constructor, arguments, destructor):
            code = error_number(-1)
            if code != errno.ENOMEM or not idle_memory.evict(_EVICTED_FOR_A_TRY):
                return code
        return 0

    def check_open(self) -> None:
        if self.closed:
            raise self.closed_error()

    def closed_error(self) -> ClosedError:
        if self.inherited:
            return ClosedError(
                f"the {self.name} belongs to the parent process; open a new one after fork"
            )
        return ClosedError(f"the {self.name} is closed")

    def _not_destroyed(self, result: int) -> None:
        # EIO: the device was removed, and the kernel has destroyed everything on it.
        if (code := error_number(result)) == errno.EIO:
            self.stuck = False
        else:
            _undestroyed.append((self, self.destroy))
            _log.warning("cannot destroy the %s: %s", self.name, os.strerror(code))


objects.introduce(handle=Handle)

_roots: weakref.WeakSet[Handle] = weakref.WeakSet()
# Keeps memory alive that the device may still reach.
_undestroyed: list[object] = []


@atexit.register
def _close_at_exit() -> None:
    for root in list(_roots):
        root.close()


def _disown(handle: Handle) -> None:
    handle.closed = handle.inherited = True
    for child in handle.children.copy():
        _disown(child)


def _disown_after_fork() -> None:
    for root in list(_roots):
        _disown(root)


os.register_at_fork(after_in_child=_disown_after_fork)


class Resource:
    """A public object with a handle: closable, a context manager, and cleaned up when dropped."""

    __slots__ = ()
    _handle: Handle

    @property
    def closed(self) -> bool:
        """Whether this object, or one that it was made from, has been closed."""
        return self._handle.closed

    def close(self) -> None:
        """Close this object and all that was made from it. Closing again does nothing."""
        self._handle.close()

    def __enter__(self) -> Self:
        self._handle.check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self, warn: Callable[..., None] = warnings.warn) -> None:
        handle: Handle | None = getattr(self, "_handle", None)  # construction may have failed
        if handle is None:
            return
        if handle.closed:
            handle.settle()  # its closing may have been interrupted
            return
        self.close()
        if not handle.quiet:
            warn(f"unclosed {handle.name}", ResourceWarning, stacklevel=2, source=self)

    def __repr__(self) -> str:
        return f"<{'closed ' if self.closed else ''}{self._handle.name}>"

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} cannot be copied or pickled")


handle_of: Callable[[Resource], Handle] = operator.attrgetter("_handle")


def quiet(resource: _R) -> _R:
    """For an object that the library made, which the program need not close."""
    handle_of(resource).quiet = True
    return resource

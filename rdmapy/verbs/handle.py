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
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from rdmapy._base.waiting import Signal
from rdmapy._native import Pointer, error_number
from rdmapy._native.bases import HoldBase
from rdmapy.errors import ClosedError

if TYPE_CHECKING:
    from typing_extensions import Self

_log = logging.getLogger("rdmapy.verbs")


class Rank(enum.IntEnum):
    """The order in which a parent closes its children."""

    WINDOW = 0
    QUEUE_PAIR = 1
    SHARED_QUEUE = 2
    MEMORY = 3
    COMPLETION_QUEUE = 4
    DOMAIN = 5


class Handle(HoldBase):
    """A native object. `with handle as pointer` keeps it from being destroyed meanwhile.

    `destroy` runs once, when the handle is closed and has neither users nor children. It may return
    the result of an rdma-core call. `signal` is notified on closing.
    """

    __slots__ = ("__weakref__",)

    def __init__(
        self,
        name: str,
        pointer: Pointer,
        destroy: Callable[[], int | None],
        parents: tuple[Handle, ...] = (),
        rank: Rank = Rank.MEMORY,
        signal: Signal | None = None,
    ) -> None:
        self.name = name
        self.pointer = pointer
        self.destroy: Callable[[], int | None] | None = destroy
        self.parents = parents
        self.rank = rank
        self.signal = signal
        self.children: dict[Handle, None] = {}
        self.inherited = False
        if not parents:
            _roots.add(self)
        for parent in parents:
            parent.children[self] = None
        for parent in parents:
            if parent.closed:
                self.close()
                raise parent.closed_error()

    def check_open(self) -> None:
        if self.closed:
            raise self.closed_error()

    def closed_error(self) -> ClosedError:
        if self.inherited:
            return ClosedError(
                f"the {self.name} belongs to the parent process; open a new one after fork"
            )
        return ClosedError(f"the {self.name} is closed")

    def close(self) -> None:
        self.closed = True
        if self.inherited:
            return
        if self.signal is not None:
            self.signal.notify()
        if self.children:
            for child in sorted(self.children.copy(), key=_rank_of):
                child.close()
        self.settle()

    def settle(self) -> None:
        """Destroy the object if it is closed and nothing needs it any more."""
        if self.users or self.children or not self.closed or self.inherited:
            return
        destroy, self.destroy = self.destroy, None
        if destroy is None:
            return
        try:
            result = destroy()
            # EIO: the device was removed, and the kernel has destroyed everything on it.
            if result and (code := error_number(result)) != errno.EIO:
                _undestroyed.append(destroy)
                _log.warning("cannot destroy the %s: %s", self.name, os.strerror(code))
        except BaseException:
            _undestroyed.append(destroy)  # Ctrl-C: it may not have got as far as the device
            raise
        finally:
            for parent in self.parents:
                del parent.children[self]
            for parent in self.parents:
                if parent.closed:
                    parent.settle()


# What a piece of work keeps from being destroyed.
Hold: TypeAlias = Handle | tuple[Handle, ...]


def handles_in(hold: Hold) -> tuple[Handle, ...]:
    return hold if isinstance(hold, tuple) else (hold,)


def hold_of(handles: Iterable[Handle]) -> Hold:
    distinct = tuple(dict.fromkeys(handles))
    return distinct[0] if len(distinct) == 1 else distinct


_rank_of = operator.attrgetter("rank")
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
    # Set where the library made the object for the program, which need not close it.
    _closes_quietly = False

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
        if handle is not None and not handle.closed:
            self.close()
            if not self._closes_quietly:
                warn(f"unclosed {handle.name}", ResourceWarning, stacklevel=2, source=self)

    def __repr__(self) -> str:
        return f"<{'closed ' if self.closed else ''}{self._handle.name}>"

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} cannot be copied or pickled")

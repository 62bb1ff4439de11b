"""Checks on a caller's arguments, with messages that name the argument."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from rdmapy._base.owners import anchored

if TYPE_CHECKING:
    from typing_extensions import Buffer as _SupportsBuffer

    BytesLike: TypeAlias = _SupportsBuffer
else:
    BytesLike = Any

_T = TypeVar("_T")


def integer(name: str, value: int, low: int, high: int, *, limit: str = "") -> int:
    """`value` as an int from `low` to `high`. `limit` says where `high` comes from."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if not low <= number <= high:
        source = f" ({limit})" if limit else ""
        raise ValueError(f"{name} must be from {low} to {high}{source}, but is {number}")
    return number


def unsigned(name: str, value: int, bits: int) -> int:
    return integer(name, value, 0, (1 << bits) - 1)


def instance(name: str, value: _T, kind: type[Any]) -> _T:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
    return value


def byte_view(name: str, memory: BytesLike, *, writable: bool = False) -> memoryview:
    """A flat view of `memory`, which must be contiguous and hold plain data."""
    try:
        view = memoryview(memory)
    except TypeError:
        raise TypeError(
            f"{name} must be bytes, a bytearray, an array or some other buffer, "
            f"not {type(memory).__name__}"
        ) from None
    with view:
        if writable and view.readonly:
            raise ValueError(f"{name} is read-only, but has to be written to")
        if type(view.obj) in (bytes, bytearray) and view.c_contiguous and view.nbytes:
            return view.cast("B")
        return anchored(name, view)


@contextlib.contextmanager
def ignoring_system_errors() -> Iterator[None]:
    """Suppress the failure of a system call, but not a signal handler's TimeoutError."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise

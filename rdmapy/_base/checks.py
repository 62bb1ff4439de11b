"""Checks on a caller's arguments, with messages that name the argument."""

from __future__ import annotations

import contextlib
import operator
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

if TYPE_CHECKING:
    from typing_extensions import Buffer as _SupportsBuffer

    BytesLike: TypeAlias = _SupportsBuffer
else:
    BytesLike = Any

_T = TypeVar("_T")

_FIELD_NAME = re.compile(r":[^:]*:")
_POINTER_CODE = re.compile(r"[OPXz&]|Z(?![efdg])")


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
        if _holds_pointers(view):
            raise TypeError(f"{name} holds Python objects or pointers, which RDMA must not touch")
        if not view.c_contiguous:
            raise ValueError(f"{name} is not contiguous in C order; pass a copy that is")
        if writable and view.readonly:
            raise ValueError(f"{name} is read-only, but has to be written to")
        return view.cast("B") if view.nbytes else memoryview(bytearray())


def _holds_pointers(view: memoryview) -> bool:
    owner = view.obj  # a cast hides the format, so ask the object that the memory belongs to
    if type(owner) in (bytes, bytearray):
        return False
    ctypes = sys.modules.get("ctypes")
    if ctypes and isinstance(owner, ctypes.Array | ctypes.Structure | ctypes.Union):
        return _ctype_holds_pointers(type(owner), ctypes)
    with memoryview(view if owner is None else owner) as whole:
        return whole.format != "B" and bool(_POINTER_CODE.search(_FIELD_NAME.sub("", whole.format)))


def _ctype_holds_pointers(kind: Any, ctypes: Any) -> bool:
    """Unions, packed structures and inherited fields do not show in a buffer's format."""
    if issubclass(kind, ctypes.Array):
        return _ctype_holds_pointers(kind._type_, ctypes)
    if issubclass(kind, ctypes.Structure | ctypes.Union):
        fields = (field for base in kind.__mro__ for field in vars(base).get("_fields_", ()))
        return any(_ctype_holds_pointers(field[1], ctypes) for field in fields)
    return not issubclass(kind, ctypes._SimpleCData) or kind._type_ in "OPXzZ"


@contextlib.contextmanager
def ignoring_system_errors() -> Iterator[None]:
    """Suppress the failure of a system call, but not a signal handler's TimeoutError."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise

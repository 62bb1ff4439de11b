"""Loads the extension, and turns rdma-core's ways of failing into one."""

from __future__ import annotations

import errno
import importlib
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

from rdmapy._base.host import explain_locked_memory, explain_missing_extension
from rdmapy.errors import RdmaUnavailable, VerbsError

Pointer: TypeAlias = Any


class _Unavailable:
    """Stands in for `ffi` and `lib`, so that importing works and the first call explains."""

    def __init__(self, error: ImportError) -> None:
        self._error = error

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        def refuse(*arguments: object) -> NoReturn:
            raise RdmaUnavailable(explain_missing_extension(self._error)) from self._error

        return refuse


ffi: Any
lib: Any
try:
    _extension = importlib.import_module("rdmapy._native._cffi")
    ffi, lib = _extension.ffi, _extension.lib
except ImportError as _error:
    ffi = lib = _Unavailable(_error)


def error_number(result: int) -> int:
    """The errno of a call that returns it, returns its negative, or returns -1 and sets it."""
    return (ffi.errno or errno.EIO) if result == -1 else abs(result)


def check(result: int, action: str) -> None:
    """Raise VerbsError unless `result` is 0."""
    if result:
        raise VerbsError._from_errno(error_number(result), action)


def created(pointer: Pointer, action: str) -> Pointer:
    """Raise VerbsError if `pointer` is NULL."""
    if not pointer:
        code = error_number(-1)
        # An adapter's queues are pinned, and count towards the limit as regions do.
        advice = explain_locked_memory() if code == errno.ENOMEM else ""
        raise VerbsError._from_errno(code, action, advice)
    return pointer


def address_of(pointer: Pointer) -> int:
    return int(ffi.cast("uintptr_t", pointer))

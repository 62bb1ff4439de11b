"""Loads the extension, and turns rdma-core's ways of failing into one."""

from __future__ import annotations

import errno
import importlib
import os
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

from rdmapy._base.host import errno_error, explain_missing_extension
from rdmapy.errors import RdmaUnavailable, VerbsError

Pointer: TypeAlias = Any


class _Unavailable:
    """Stands in for `ffi` and `lib`, so that importing works and the first call explains."""

    def __init__(self, error: ImportError) -> None:
        self._error = error

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        def refuse(*arguments: object, **options: object) -> NoReturn:
            raise RdmaUnavailable(explain_missing_extension(self._error)) from self._error

        return refuse


ffi: Any
lib: Any
try:
    _extension = importlib.import_module("rdmapy._native._cffi")
    ffi, lib = _extension.ffi, _extension.lib
except ImportError as _error:
    if any(os.strerror(code) in str(_error) for code in (errno.EMFILE, errno.ENFILE, errno.ENOMEM)):
        raise  # that may pass, and then the next use imports this again
    ffi = lib = _Unavailable(_error)


def error_number(result: int) -> int:
    """The errno of a call that returns it, returns its negative, or returns -1 and sets it."""
    return (ffi.errno or errno.EIO) if result == -1 else abs(result)


def check(result: int, action: str) -> None:
    """Raise VerbsError unless `result` is 0."""
    if result:
        raise errno_error(VerbsError, error_number(result), action)


def address_of(pointer: Pointer) -> int:
    return int(ffi.cast("uintptr_t", pointer))

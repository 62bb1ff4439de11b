"""Members of an asyncio face that take their signatures and documentation from the blocking one."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar

from rdmapy.aio.driver import drive
from rdmapy.aio.face import Opening, _AsyncContext
from rdmapy.nvme.host.methods import exchange_of

_P = ParamSpec("_P")
_T = TypeVar("_T")
_F = TypeVar("_F")
_C = TypeVar("_C", bound=_AsyncContext)

if TYPE_CHECKING:

    class _Property(Generic[_T]):
        def __get__(self, face: object, kind: object = None) -> _T: ...

    def shared(original: Callable[[Any], _T]) -> _Property[_T]: ...

else:

    def shared(original):
        """A property that the face has as it is."""
        return property(_like(original.fget, lambda face: original.fget(face._blocking)))


def _like(original: Callable[..., Any], derived: Callable[..., Any]) -> Any:
    functools.update_wrapper(derived, original)
    derived.__module__ = "rdmapy.aio.nvme"
    vars(derived)["__signature__"] = inspect.signature(original)
    return derived


def _same(value: _T) -> _T:
    return value


def called_as(
    wrap: Callable[[_T], _F], method: Callable[Concatenate[Any, _P], _T]
) -> Callable[Concatenate[Any, _P], _F]:
    """A method that does not wait, and whose result needs a face."""

    def call(face: Any, /, *arguments: _P.args, **options: _P.kwargs) -> _F:
        return wrap(method(face._blocking, *arguments, **options))

    return _like(method, call)  # type: ignore[no-any-return]


def called(method: Callable[Concatenate[Any, _P], _T]) -> Callable[Concatenate[Any, _P], _T]:
    return called_as(_same, method)


def awaited_as(
    wrap: Callable[[_T], _F], method: Callable[Concatenate[Any, _P], _T]
) -> Callable[Concatenate[Any, _P], Coroutine[Any, Any, _F]]:
    """A method that waits, and whose result needs a face."""
    exchange = exchange_of(method)

    async def call(face: Any, /, *arguments: _P.args, **options: _P.kwargs) -> _F:
        return wrap(await drive(exchange(face._blocking, *arguments, **options)))

    return _like(method, call)  # type: ignore[no-any-return]


def awaited(
    method: Callable[Concatenate[Any, _P], _T],
) -> Callable[Concatenate[Any, _P], Coroutine[Any, Any, _T]]:
    return awaited_as(_same, method)


def awaited_function(function: Callable[_P, _T]) -> Callable[_P, Coroutine[Any, Any, _T]]:
    async def call(*arguments: _P.args, **options: _P.kwargs) -> _T:
        return await drive(exchange_of(function)(*arguments, **options))

    return _like(function, call)  # type: ignore[no-any-return]


def opening(wrap: Callable[[_T], _C], function: Callable[_P, _T]) -> Callable[_P, Opening[_C]]:
    """A function whose result can be had with `await` or with `async with`."""

    async def open_it(*arguments: _P.args, **options: _P.kwargs) -> _C:
        return wrap(await drive(exchange_of(function)(*arguments, **options)))

    def call(*arguments: _P.args, **options: _P.kwargs) -> Opening[_C]:
        return Opening(open_it(*arguments, **options))

    return _like(function, call)  # type: ignore[no-any-return]

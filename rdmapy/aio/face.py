"""How an asyncio face is derived from a blocking class.

Each member takes its signature, its documentation and its exchange from the blocking one.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Coroutine, Generator
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar

from rdmapy._base.core import core_of
from rdmapy._base.waiting import exchange_of
from rdmapy.aio.driver import drive

if TYPE_CHECKING:
    from typing_extensions import Self


class _Closable(Protocol):
    @property
    def closed(self) -> bool: ...

    def close(self) -> None: ...


class AsyncContext(Protocol):
    async def __aexit__(self, *exception: object) -> None: ...


_P = ParamSpec("_P")
_T = TypeVar("_T")
_U = TypeVar("_U")
_B = TypeVar("_B", bound=_Closable)
_F = TypeVar("_F", bound=AsyncContext)


class Face(Generic[_T]):
    """Its core is the blocking object."""

    def __init__(self, blocking: _T) -> None:
        self._core = blocking

    def __repr__(self) -> str:
        return f"<asyncio {repr(self._core)[1:]}"


class ClosableFace(Face[_B]):
    """For an object whose `close` does not wait. Takes `with` and `async with`."""

    @property
    def closed(self) -> bool:
        """Whether it has been closed."""
        return self._core.closed

    def close(self) -> None:
        """Close it, and wake the tasks that wait on it. Closing again does nothing."""
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()


class Opening(Coroutine[Any, Any, _F]):
    """A coroutine whose result can be had with `await`, or for a block with `async with`."""

    def __init__(self, coroutine: Coroutine[Any, Any, _F]) -> None:
        self._coroutine = coroutine

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *exception: Any) -> Any:
        return self._coroutine.throw(*exception)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, _F]:
        return self._coroutine.__await__()

    async def __aenter__(self) -> _F:
        self._opened = await self._coroutine
        return self._opened

    async def __aexit__(self, *exception: object) -> None:
        await self._opened.__aexit__(*exception)


if TYPE_CHECKING:

    class _Property(Generic[_T]):
        def __get__(self, face: object, kind: object = None) -> _T: ...

    def shared(original: Callable[[Any], _T]) -> _Property[_T]: ...

else:

    def shared(original):
        """A property that the face has as it is."""
        return property(_like(original.fget, lambda face: original.fget(core_of(face))))


def _like(original: Callable[..., Any], derived: Callable[..., _T]) -> Callable[..., _T]:
    functools.update_wrapper(derived, original)
    vars(derived)["__signature__"] = inspect.signature(original)
    return derived


def _same(value: _T) -> _T:
    return value


def called_as(
    wrap: Callable[[_T], _U], method: Callable[Concatenate[Any, _P], _T]
) -> Callable[Concatenate[Any, _P], _U]:
    """A method that does not wait, and whose result needs a face."""

    def call(face: Any, /, *arguments: _P.args, **options: _P.kwargs) -> _U:
        return wrap(method(core_of(face), *arguments, **options))

    return _like(method, call)


def called(method: Callable[Concatenate[Any, _P], _T]) -> Callable[Concatenate[Any, _P], _T]:
    return called_as(_same, method)


def awaited_function_as(
    wrap: Callable[[_T], _U], function: Callable[_P, _T]
) -> Callable[_P, Coroutine[Any, Any, _U]]:
    """A function that waits. Its timeout starts when it is awaited."""
    exchange = exchange_of(function)

    async def call(*arguments: _P.args, **options: _P.kwargs) -> _U:
        return wrap(await drive(exchange(*arguments, **options)))

    return _like(function, call)


def awaited_function(function: Callable[_P, _T]) -> Callable[_P, Coroutine[Any, Any, _T]]:
    return awaited_function_as(_same, function)


def awaited_as(
    wrap: Callable[[_T], _U], method: Callable[Concatenate[Any, _P], _T]
) -> Callable[Concatenate[Any, _P], Coroutine[Any, Any, _U]]:
    """A method that waits, and whose result needs a face."""
    exchange = exchange_of(method)

    async def call(face: Any, /, *arguments: _P.args, **options: _P.kwargs) -> _U:
        return wrap(await drive(exchange(core_of(face), *arguments, **options)))

    return _like(method, call)


def awaited(
    method: Callable[Concatenate[Any, _P], _T],
) -> Callable[Concatenate[Any, _P], Coroutine[Any, Any, _T]]:
    return awaited_as(_same, method)


def opening(start: Callable[_P, Coroutine[Any, Any, _F]]) -> Callable[_P, Opening[_F]]:
    """For a result that can be had with `await` or with `async with`."""

    def call(*arguments: _P.args, **options: _P.kwargs) -> Opening[_F]:
        return Opening(start(*arguments, **options))

    return _like(start, call)

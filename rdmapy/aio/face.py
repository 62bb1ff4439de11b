"""What the asyncio faces of blocking objects have in common."""

from __future__ import annotations

from collections.abc import Coroutine, Generator
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

if TYPE_CHECKING:
    from typing_extensions import Self


class _Closable(Protocol):
    @property
    def closed(self) -> bool: ...

    def close(self) -> None: ...


class _AsyncContext(Protocol):
    async def __aexit__(self, *exception: object) -> None: ...


_B = TypeVar("_B", bound=_Closable)
_F = TypeVar("_F", bound=_AsyncContext)


class Face(Generic[_B]):
    """Wraps a blocking object whose `close` does not wait. Takes `with` and `async with`."""

    def __init__(self, blocking: _B) -> None:
        self._blocking = blocking

    @property
    def closed(self) -> bool:
        """Whether it has been closed."""
        return self._blocking.closed

    def close(self) -> None:
        """Close it, and wake the tasks that wait on it. Closing again does nothing."""
        self._blocking.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<asyncio {repr(self._blocking)[1:]}"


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

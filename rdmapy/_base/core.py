"""The one way from a public object to the internal object behind it."""

from __future__ import annotations

from typing import Protocol, TypeVar

_C = TypeVar("_C", covariant=True)


class HasCore(Protocol[_C]):
    @property
    def _core(self) -> _C: ...


def core_of(public: HasCore[_C]) -> _C:
    return public._core  # noqa: SLF001

"""The one way from a public object to its inside.

A public class has no plain-named member that is not public. What other modules need of it is on an
internal object, its core.
"""

from __future__ import annotations

from typing import Protocol, TypeVar

_C = TypeVar("_C", covariant=True)


class HasCore(Protocol[_C]):
    @property
    def _core(self) -> _C: ...


def core_of(public: HasCore[_C]) -> _C:
    return public._core  # noqa: SLF001

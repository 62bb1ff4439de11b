"""Keeps the text of a secret out of tracebacks, in which pytest prints each frame's arguments."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

from rdmapy._base.waiting import Exchange, blocking, blocking_form_of, seconds_until
from rdmapy.nvme.wire.dhchap import secret_or_error

_P = ParamSpec("_P")
_T = TypeVar("_T")
_F = TypeVar("_F", bound=Callable[..., Any])


def _hide(options: dict[str, Any]) -> None:
    for name in options:
        if name.endswith("secret"):  # misspelt ones too
            options[name] = secret_or_error(name, options[name])


def hiding_secrets(function: _F) -> _F:
    """For the outermost function: each `*secret` option reaches it as `secret_or_error` left it."""

    def call(*arguments: object, **options: Any) -> Any:
        _hide(options)
        return function(*arguments, **options)

    async def call_async(*arguments: object, **options: Any) -> Any:
        _hide(options)
        return await function(*arguments, **options)

    wrapper = call_async if inspect.iscoroutinefunction(function) else call
    return cast(_F, functools.wraps(function)(wrapper))


def blocking_with_secrets(exchange: Callable[_P, Exchange[_T]]) -> Callable[_P, _T]:
    """`blocking` and `hiding_secrets`, for an exchange that takes `timeout`."""
    start: Callable[..., Exchange[_T]] = exchange

    def until(*arguments: object, deadline: float, **options: object) -> Exchange[_T]:
        return start(*arguments, timeout=seconds_until(deadline), **options)

    call = hiding_secrets(blocking(exchange))
    call.__kwdefaults__ = exchange.__kwdefaults__
    return blocking_form_of(until)(call)

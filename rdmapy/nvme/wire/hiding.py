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


def _hidden(name: str, value: Any) -> object:
    """A secret that is given by position or under a wrong name is about to cause a traceback."""
    if name.endswith("secret") or (isinstance(value, str) and value.lstrip().startswith("DHHC-")):
        return secret_or_error(name, value)
    return value


def _hide(arguments: tuple[object, ...], options: dict[str, Any]) -> tuple[object, ...]:
    """Changes `options`, and returns what is to replace `arguments`."""
    for name in options:
        options[name] = _hidden(name, options[name])
    return tuple(_hidden("an argument", each) for each in arguments)


def hiding_secrets(function: _F) -> _F:
    """For the outermost function: each secret reaches it as `secret_or_error` left it."""

    def call(*arguments: object, **options: Any) -> Any:
        arguments = _hide(arguments, options)
        return function(*arguments, **options)

    async def call_async(*arguments: object, **options: Any) -> Any:
        arguments = _hide(arguments, options)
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

"""Methods that are written once, as exchanges, for both the blocking and the asyncio face."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from rdmapy._base.waiting import Exchange, run

_P = ParamSpec("_P")
_T = TypeVar("_T")

DEFAULT_TIMEOUT = 30


def blocking(exchange: Callable[_P, Exchange[_T]]) -> Callable[_P, _T]:
    """Make a function that runs `exchange` to its end. `exchange_of` gives the original back."""

    @functools.wraps(exchange)
    def call(*arguments: _P.args, **options: _P.kwargs) -> _T:
        return run(exchange(*arguments, **options))

    signature = inspect.signature(exchange)
    result = signature.return_annotation.removeprefix("Exchange[").removesuffix("]")
    call.__annotations__ = {**exchange.__annotations__, "return": result}
    vars(call)["__signature__"] = signature.replace(return_annotation=result)
    return call


def exchange_of(function: Callable[_P, _T]) -> Callable[_P, Exchange[_T]]:
    """What `blocking` made `function` from."""
    original: Any = vars(function)["__wrapped__"]
    return original  # type: ignore[no-any-return]

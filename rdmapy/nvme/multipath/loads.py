"""A load that goes on from path to path."""

from __future__ import annotations

import contextlib
import dataclasses

from rdmapy._base.core import core_of
from rdmapy._base.waiting import Exchange, deadline_after
from rdmapy.errors import RdmaError
from rdmapy.nvme.load.engine import Engine
from rdmapy.nvme.load.result import LoadResult
from rdmapy.nvme.multipath.connection import Leg
from rdmapy.nvme.multipath.router import Effect, Router


class _Unanswered(Exception):
    """Tells a connection that a load has left commands with it."""


def carry_load(router: Router, engine: Engine) -> Exchange[LoadResult]:
    """The engine's timeout also limits each wait for a path."""
    effect = Effect.REPEATABLE if engine.writes else Effect.NONE
    while True:
        try:
            leg = yield from router.wait_for_leg(effect, deadline_after(engine.timeout))
        except RdmaError as error:
            if not engine.stretches:
                raise
            return dataclasses.replace(engine.result(), error=error)
        before, stretch = engine.stretches, _stretch(router, engine, leg)
        try:
            yield from leg.connection.changing_by(stretch) if engine.writes else stretch
        except _Unanswered:
            pass
        except RdmaError as error:
            if engine.stretches > before:  # then `progress` has raised it
                raise
            router.excuse(leg, error, Effect.NONE)
            continue
        try:
            for failure in filter(None, [*engine.refusals(), engine.loss()]):
                router.excuse(leg, failure, effect)
        except RdmaError as error:
            result = engine.result()
            return result if result.bad_blocks else dataclasses.replace(result, error=error)
        if not engine.has_more:
            return engine.result()


def _stretch(router: Router, engine: Engine, leg: Leg) -> Exchange[None]:
    """On `leg`, for as long as that is the one to use."""
    board = router.board
    with contextlib.closing(engine.run(core_of(leg.namespace))) as steps:
        for wait in steps:
            if board.chosen.get(router) is not leg and not _is_chosen(router, leg):
                engine.drain()
            yield wait
    if engine.loss() is not None:
        raise _Unanswered


def _is_chosen(router: Router, leg: Leg) -> bool:
    return not router.multipath.handle.closed and router.choose() is leg

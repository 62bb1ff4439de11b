"""I/O on a namespace by several paths. Each call is that of `Namespace`, made on one of them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from rdmapy._base.checks import BytesLike
from rdmapy._base.core import core_of
from rdmapy._base.waiting import (
    Exchange,
    blocking,
    blocking_form_of,
    deadline_after,
    exchange_of,
    run,
)
from rdmapy.errors import RdmaError
from rdmapy.nvme.host.namespace import Namespace
from rdmapy.nvme.host.request import DEFAULT_TIMEOUT, Request
from rdmapy.nvme.host.reservations import Reservations
from rdmapy.nvme.load import runs
from rdmapy.nvme.load.result import LoadResult
from rdmapy.nvme.multipath.loads import carry_load
from rdmapy.nvme.multipath.path import ControllerPath
from rdmapy.nvme.multipath.request import Errand, MultipathRequest
from rdmapy.nvme.multipath.reservations import ReservationSender
from rdmapy.nvme.multipath.router import Effect, Router
from rdmapy.nvme.transport import Buffer
from rdmapy.nvme.wire.identify import NamespaceInfo

if TYPE_CHECKING:
    from rdmapy.nvme.multipath.multipath import Multipath

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _like(
    method: Callable[Concatenate[Namespace, _P], _T], exchange: Callable[..., Exchange[_T]]
) -> Callable[Concatenate[MultipathNamespace, _P], _T]:
    """A blocking call of `exchange`, with the signature and the words of `method`."""
    return functools.update_wrapper(blocking(exchange), method)


def _carried(
    effect: Effect, method: Callable[Concatenate[Namespace, _P], _T]
) -> Callable[Concatenate[MultipathNamespace, _P], _T]:
    start: Callable[..., Exchange[_T]] = exchange_of(method)

    def exchange(
        self: MultipathNamespace, *arguments: Any, timeout: Any = DEFAULT_TIMEOUT, **options: Any
    ) -> Exchange[_T]:
        return core_of(self).carry(
            lambda namespace, left: start(namespace, *arguments, timeout=left, **options),
            effect, deadline_after(timeout),
        )  # fmt: skip

    return _like(method, exchange)


def _submitted(
    effect: Effect, method: Callable[Concatenate[Namespace, _P], Request]
) -> Callable[Concatenate[MultipathNamespace, _P], MultipathRequest]:
    signature = inspect.signature(method)

    def submit(self: MultipathNamespace, /, *arguments: Any, **options: Any) -> MultipathRequest:
        router = core_of(self)
        errand = Errand(router, effect, lambda namespace: method(namespace, *arguments, **options))
        if not errand.send():
            signature.bind(self, *arguments, **options)
            errand.put_off()
        return MultipathRequest(errand, self)

    functools.update_wrapper(submit, method)
    vars(submit)["__signature__"] = signature.replace(return_annotation="MultipathRequest")
    return submit


def _load(
    method: Callable[Concatenate[Namespace, _P], LoadResult],
    load: Callable[..., Exchange[LoadResult]],
) -> Callable[Concatenate[MultipathNamespace, _P], LoadResult]:
    signature = inspect.signature(method)

    def exchange(self: MultipathNamespace, *arguments: Any, **options: Any) -> Exchange[LoadResult]:
        (bound := signature.bind(self, *arguments, **options)).apply_defaults()
        router, check = core_of(bound.arguments.pop("self")), bound.arguments.pop("check")
        leg = yield from router.wait_for_leg(
            Effect.NONE, deadline_after(bound.arguments["timeout"])
        )
        carrier = functools.partial(carry_load, router)
        result = yield from load(core_of(leg.namespace), **bound.arguments, carrier=carrier)
        return runs.checked(result, check)

    return _like(method, exchange)


class MultipathNamespace:
    """Made by `Multipath.namespace`. It has the calls of `Namespace`, which outlast a path.

    A call's `timeout` covers all its tries, and any wait for a path. If that wait is what takes
    too long, it raises `NoUsablePath`. `compare_and_write` and changes of a reservation are never
    sent twice: if their path is lost, they raise `Disconnected`.
    """

    def __init__(self, router: Router, multipath: Multipath) -> None:
        self._core, self._board = router, router.board
        self._multipath = multipath  # which is closed when it is dropped

    @property
    def nsid(self) -> int:
        """Its id."""
        return self._core.nsid

    @property
    def block_size(self) -> int:
        """The bytes in a block, with any metadata that travels inside it."""
        return self._core.latest.namespace.block_size

    @property
    def blocks(self) -> int:
        """How many blocks it has. This follows a resize."""
        return self._core.as_last_seen().blocks

    @property
    def info(self) -> NamespaceInfo:
        """Identify Namespace, from the path that I/O takes, or took last."""
        return self._core.as_last_seen().info

    @property
    def path(self) -> ControllerPath | None:
        """The path that I/O takes now, or None if none is usable."""
        leg = self._core.choose()
        return self._multipath.paths[leg.connection.reporter.index] if leg else None

    @property
    def reservations(self) -> Reservations:
        """The calls that register this host, and reserve the namespace."""
        return Reservations(ReservationSender(self._core), self)

    def _read(
        self, lba: int, blocks: int, queue_id: int | None, deadline: float
    ) -> Exchange[bytes]:
        def call(namespace: Namespace, left: float | None) -> Exchange[bytes]:
            read = exchange_of(Namespace.read)
            return read(namespace, lba, blocks=blocks, queue_id=queue_id, timeout=left)

        return self._core.carry(call, Effect.NONE, deadline)

    @blocking_form_of(_read)
    def read(
        self,
        lba: int,
        *,
        blocks: int = 1,
        queue_id: int | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> bytes:
        """The contents of `blocks` blocks."""
        leg = self._board.chosen.get(self._core)
        if leg is None:
            return run(self._read(lba, blocks, queue_id, deadline_after(timeout)))
        # As `Namespace.read` begins. One more frame would cost a tenth of the whole.
        ns, sent = leg.core, None
        try:
            core = ns.queue(queue_id)
            sent = core.send_blocks(
                ns.read, ns.block_size, ns.plain_blocks, lba, blocks, None, timeout
            )
            if sent is not None:
                deadline = sent.deadline
                return (sent if sent.linger(deadline) else run(core.wait(sent, deadline))).data
        except RdmaError as error:
            self._core.excuse(leg, error, Effect.NONE)
        deadline = deadline_after(timeout) if sent is None else sent.deadline
        return run(self._read(lba, blocks, queue_id, deadline))

    def _write(
        self,
        lba: int,
        data: BytesLike | Buffer,
        force_unit_access: bool,
        queue_id: int | None,
        deadline: float,
    ) -> Exchange[None]:
        def call(namespace: Namespace, left: float | None) -> Exchange[None]:
            return exchange_of(Namespace.write)(
                namespace, lba, data,
                force_unit_access=force_unit_access, queue_id=queue_id, timeout=left,
            )  # fmt: skip

        return self._core.carry(call, Effect.REPEATABLE, deadline)

    @blocking_form_of(_write)
    def write(
        self,
        lba: int,
        data: BytesLike | Buffer,
        *,
        force_unit_access: bool = False,
        queue_id: int | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:
        """Write all of `data`. With `force_unit_access` it is on the media when this returns."""
        deadline = deadline_after(timeout)
        if leg := self._core.ready(Effect.REPEATABLE):
            try:
                return leg.connection.changing(
                    leg.namespace.write, lba, data,
                    force_unit_access=force_unit_access, queue_id=queue_id, timeout=timeout,
                )  # fmt: skip
            except RdmaError as error:
                self._core.excuse(leg, error, Effect.REPEATABLE)
        return run(self._write(lba, data, force_unit_access, queue_id, deadline))

    descriptors = _carried(Effect.NONE, Namespace.descriptors)
    read_into = _carried(Effect.NONE, Namespace.read_into)
    compare = _carried(Effect.NONE, Namespace.compare)
    verify_blocks = _carried(Effect.NONE, Namespace.verify_blocks)
    flush = _carried(Effect.NONE, Namespace.flush)  # a late one does no harm
    write_zeroes = _carried(Effect.REPEATABLE, Namespace.write_zeroes)
    deallocate = _carried(Effect.REPEATABLE, Namespace.deallocate)
    copy = _carried(Effect.REPEATABLE, Namespace.copy)  # which never overwrites its source
    compare_and_write = _carried(Effect.ONCE, Namespace.compare_and_write)
    submit_read = _submitted(Effect.NONE, Namespace.submit_read)
    submit_read_into = _submitted(Effect.NONE, Namespace.submit_read_into)
    submit_write = _submitted(Effect.REPEATABLE, Namespace.submit_write)
    run_load = _load(Namespace.run_load, runs.run_load)
    verify = _load(Namespace.verify, runs.read_back)

    def __repr__(self) -> str:
        return f"<Multipath{repr(self._core.latest.namespace)[1:]}"

"""Requests that are built once and posted many times."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING

from rdmapy._native import address_of, ffi, lib
from rdmapy.verbs.buffer import Buffer
from rdmapy.verbs.enums import CompletionStatus, Opcode, SendFlags
from rdmapy.verbs.handle import handles_in, hold_of
from rdmapy.verbs.refusals import refusal_error
from rdmapy.verbs.remote import RemoteBuffer
from rdmapy.verbs.requests import Read, Send, Write, buffers_of
from rdmapy.verbs.tracker import CLAIMED
from rdmapy.verbs.work import Work

if TYPE_CHECKING:
    from typing_extensions import Self

    from rdmapy.verbs.posting import Posting

_UNSIGNALED = int(SendFlags.UNSIGNALED)


class Batch(Work):
    """A chain of requests that is posted with one call and finishes as one piece of work.

    `length` is the total, and `opcode` and `buffer` are those of the last request. Until its first
    post a batch counts as finished.
    """

    __slots__ = ("_arrays", "_given", "_native", "_qp", "_requests")

    def __init__(
        self, qp: Posting, requests: Iterable[Send | Write | Read], context: object
    ) -> None:
        queue = qp._send
        self._qp = qp
        most = min(queue.native.depth, queue.tracker.capacity, lib.RP_MAX_BATCH)
        self._given = list(itertools.islice(requests, most + 1))  # these own the address handles
        if not 0 < len(self._given) <= most:
            raise ValueError(
                f"a batch takes from 1 to {most} requests (max_send_wr, or the size of the "
                f"completion queue), but has {'more' if self._given else 'none'}"
            )
        self._requests = []
        for request in self._given:
            if not isinstance(request, (Send, Write, Read)):
                raise TypeError(f"a batch takes Send, Write and Read, not {type(request).__name__}")
            self._requests.append(request._encode(qp._pd))
            if int(request.flags) & _UNSIGNALED:
                raise ValueError("a batch signals its last request only, so leave out UNSIGNALED")

        self._hold = hold_of(h for request in self._requests for h in handles_in(request.hold))
        self._queue = queue
        self._report = CLAIMED
        self.status, self.length, self.context = CompletionStatus.SUCCESS, 0, context
        self._build()

    def _build(self) -> None:
        entries = sum(len(buffers_of(request.buffer)) for request in self._requests)
        self._arrays = (
            ffi.new("struct ibv_send_wr[]", len(self._requests)),
            ffi.new("struct ibv_sge[]", entries + 1),
        )
        self._native = native = ffi.new("struct rp_batch *")
        native.requests, native.entries = self._arrays
        native.queue = self._queue.native
        for handle in handles_in(self._hold):
            handle.check_open()
        for request in self._requests:
            self.opcode, self.buffer, self._remote = request[:3]
            if refusal := lib.rp_batch_add(native, request.request):
                raise refusal_error(refusal, self)
        self._batch = address_of(native)

    def __len__(self) -> int:
        return len(self._requests)

    def post(self) -> Self:
        """Post every request, and return the batch. It may be posted again once it has finished.

        Raises:
            QueueFull: it is still in flight, or its queue or completion queue has no room.
        """
        return self._post_batch()

    def _culprit(self) -> tuple[Opcode, Buffer | tuple[Buffer, ...], RemoteBuffer | None]:
        if self._details is None:
            return super()._culprit()
        return self._requests[self._details.place][:3]

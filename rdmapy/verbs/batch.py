"""Requests that are built once and posted many times."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING

from rdmapy._base.core import core_of
from rdmapy._native import lib
from rdmapy.verbs.enums import SendFlags
from rdmapy.verbs.requests import Read, Send, Write, buffers_of, encode_request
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

    __slots__ = ("_count", "_given", "_qp")

    def __init__(
        self, qp: Posting, requests: Iterable[Send | Write | Read], context: object
    ) -> None:
        queue, domain = core_of(qp).send, core_of(qp).domain.handle
        self._qp = qp
        most = min(queue.native.depth, queue.tracker.capacity, lib.RP_MAX_BATCH)
        given = list(itertools.islice(requests, most + 1))
        if not 0 < len(given) <= most:
            raise ValueError(
                f"a batch takes from 1 to {most} requests (what the send queue and its "
                f"completion queue hold), but has {'more' if given else 'none'}"
            )
        encoded = tuple(encode_request(domain, request) for request in given)
        if any(int(request.flags) & _UNSIGNALED for request in given):
            raise ValueError("a batch signals its last request only, so leave out UNSIGNALED")
        # A list of the caller's may change, and the batch must keep what it names alive.
        buffers = [tuple(buffers_of(request.local)) for request in given]
        self._count, self._given, self.context = len(given), (given, buffers), context
        self._prepare(queue, encoded, sum(map(len, buffers)))

    def __len__(self) -> int:
        return self._count

    if TYPE_CHECKING:

        def post(self) -> Self: ...

    else:
        # A Python frame would add a fifth to its cost. Without the extension there is no batch.
        post = getattr(Work, "_post_batch", None)

"""What both ends of a ping need of their connection."""

from __future__ import annotations

import functools
import mmap
import time
from collections.abc import Callable
from typing import TypeAlias

from rdmapy._base.waiting import Exchange
from rdmapy.cm.session import QueueSizes, Session
from rdmapy.errors import ProtocolError, TimedOut
from rdmapy.ping.protocol import MESSAGE_SIZE
from rdmapy.verbs.buffer import Buffer
from rdmapy.verbs.enums import Access, Opcode, SendFlags
from rdmapy.verbs.handle import handle_of
from rdmapy.verbs.remote import RemoteBuffer
from rdmapy.verbs.requests import Encoded, encode_send
from rdmapy.verbs.work import Work
from rdmapy.verbs.work_queue import CLAIMED

Post: TypeAlias = Callable[[], Work]

QUEUE_SIZES = QueueSizes(max_send_wr=64, max_recv_wr=1, max_send_sge=1)
# More than a message, so that a longer one can be named instead of failing the queue pair.
_INBOX_SIZE = 1024
# A peer whose host has vanished never disconnects, so a silent one is checked on this often.
_IDLE_SECONDS = 60.0
_SILENT_SECONDS = 60.0
_NOWHERE = RemoteBuffer(0, 0, 0)


class Channel:
    """The two sides take turns, so one receive is enough, and one page holds all messages."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._memory, self._page = self.allocate(_INBOX_SIZE + 2 * MESSAGE_SIZE, Access.NONE)
        session.on_close(self._page.close)
        receive = Encoded(Opcode.RECEIVE, self._page[:_INBOX_SIZE])
        self._post_receive = functools.partial(session.queues.recv.post, *receive, CLAIMED, None)
        self.incoming = self._post_receive()

    def allocate(self, size: int, access: Access) -> tuple[mmap.mmap, Buffer]:
        """Like `pd.allocate`, but with the mapping too, which searches and compares quickly."""
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        return memory, self.session.pd.register(memory, access)

    def message(self, slot: int, data: bytes, flags: SendFlags = SendFlags.UNSIGNALED) -> Post:
        """A send of `data`, good until `slot` (0 or 1) is filled with something else."""
        start = _INBOX_SIZE + slot * MESSAGE_SIZE
        self._memory[start : start + MESSAGE_SIZE] = data
        local = self._page[start : start + MESSAGE_SIZE]
        return self.prepare(encode_send(handle_of(self.session.pd), local, None, None, None, flags))

    def prepare(self, request: Encoded) -> Post:
        """Unlike a batch, it can be unsignaled. A failure ends the session, so none goes unseen."""
        return functools.partial(self.session.queues.send.post, *request, CLAIMED, None)

    def knock(self) -> Work:
        """An empty write, which needs no key: the peer's adapter answers, unseen by its program."""
        return self.prepare(Encoded(Opcode.WRITE, self._page[:0], _NOWHERE))()

    def finish(self, work: Work, deadline: float) -> Exchange[bool]:
        """Wait for `work` to succeed. Returns False if the deadline comes first."""
        return self.session.finish(work, deadline)

    def take(self) -> bytes:
        """The message that `incoming` has finished with. It is then posted again."""
        if (length := self.incoming.length) != MESSAGE_SIZE:
            raise ProtocolError(
                f"it sent a message of {length} bytes, but those of a ping have {MESSAGE_SIZE}"
            )
        message = self._memory[:MESSAGE_SIZE]
        self.incoming = self._post_receive()
        return message

    def receive(self) -> Exchange[bytes]:
        """The peer's next message, however late, for as long as its adapter answers."""
        while not (yield from self.finish(self.incoming, time.monotonic() + _IDLE_SECONDS)):
            yield from self.insist(self.knock())
        return self.take()

    def insist(self, work: Work) -> Exchange[None]:
        """Wait for work that needs only the peer's adapter. Soft-RoCE may retry it for ever."""
        if not (yield from self.finish(work, time.monotonic() + _SILENT_SECONDS)):
            raise TimedOut(f"no answer for {_SILENT_SECONDS:g} s: it has gone, or the MTUs differ")

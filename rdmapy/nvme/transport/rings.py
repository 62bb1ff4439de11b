"""The registered memory through which a queue's commands leave and its completions arrive."""

from __future__ import annotations

import itertools

from rdmapy.cm.session import QueueSizes, Session
from rdmapy.nvme.wire.command import Command
from rdmapy.nvme.wire.completion import Completion
from rdmapy.verbs.buffer import Buffer
from rdmapy.verbs.context import DeviceLimits
from rdmapy.verbs.enums import Opcode, SendFlags
from rdmapy.verbs.posting import PLAIN_SEND
from rdmapy.verbs.requests import NO_REMOTE, pack_header
from rdmapy.verbs.tracker import CLAIMED
from rdmapy.verbs.work import Work

# Twice a completion, so that one which is too long is seen as that, and not as a transport error.
RECEIVE_SIZE = 32
# The answer shows that a command arrived, so a send's own completion is only a needless wake-up.
# Some must have one all the same, or the send queue would never empty.
_SIGNAL_EVERY = 16
_SEND = Opcode.SEND


def queue_sizes(depth: int) -> QueueSizes:
    """A command may take a bind and a send, and its answer may overtake their completions."""
    return QueueSizes(
        max_send_wr=3 * depth + 2 * _SIGNAL_EVERY,
        max_recv_wr=depth + 1,
        max_send_sge=1,
        max_inline_data=Command.SIZE,
    )


def deepest_queue(limits: DeviceLimits) -> int:
    """The greatest depth for which a device can have `queue_sizes`."""
    spare = 2 * _SIGNAL_EVERY + 1
    return max(min((limits.max_qp_wr - spare) // 3, (limits.max_cq_size - spare) // 4), 1)


def capsule_flags(session: Session) -> SendFlags:
    fits = session.qp.capacity.max_inline_data >= Command.SIZE
    return SendFlags.INLINE if fits else SendFlags.NONE


def allocate(session: Session, size: int) -> Buffer:
    """Memory that lasts as long as the session."""
    memory = session.pd.allocate(size)
    session.on_close(memory.close)
    return memory


class CommandRing:
    """Sends capsules that hold a command and nothing else."""

    def __init__(self, session: Session) -> None:
        # One more than the send queue holds, so the next slot is free even when that is full.
        count = session.qp.capacity.max_send_wr + 1
        self._memory = allocate(session, count * Command.SIZE)
        self._post = session.qp._send.post
        flags = int(capsule_flags(session))
        self._signaled = pack_header(Opcode.SEND, flags, 1, 0, 0, 0, 0) + NO_REMOTE
        flags |= int(SendFlags.UNSIGNALED)
        self._silent = pack_header(Opcode.SEND, flags, 1, 0, 0, 0, 0) + NO_REMOTE
        self._slots: list[tuple[Buffer, memoryview] | None] = [None] * count
        self._sent = 0

    def send(self, command: bytearray) -> None:
        index = self._sent % len(self._slots)
        slot, view = self._slots[index] or self._make_slot(index)
        view[:] = command
        header = self._silent if (self._sent + 1) % _SIGNAL_EVERY else self._signaled
        self._post(_SEND, slot, None, slot._handle, header + slot._local, CLAIMED, None)
        self._sent += 1

    def _make_slot(self, index: int) -> tuple[Buffer, memoryview]:
        slot = self._memory[index * Command.SIZE : (index + 1) * Command.SIZE]
        self._slots[index] = made = slot, slot.view
        return made


class CompletionRing:
    """Receives finish in the order of their posts, so all that is new is one run of the ring."""

    def __init__(self, session: Session) -> None:
        self._count = count = session.qp.capacity.max_recv_wr
        memory = allocate(session, count * RECEIVE_SIZE)
        self._view, self._size = memory.view, len(memory)
        slots = [memory[at : at + RECEIVE_SIZE] for at in range(0, self._size, RECEIVE_SIZE)]
        self._views = [slot.view[: Completion.SIZE] for slot in slots]
        posts = [
            (Opcode.RECEIVE, slot, None, slot._handle, PLAIN_SEND + slot._local, CLAIMED, None)
            for slot in slots
        ]
        self._posts = posts * 2  # so that a run past the end is still one slice
        self._post = session.qp._recv.post
        self._next = 0
        self.posted: list[Work] = list(itertools.starmap(self._post, posts))

    def take(self) -> bytes:
        """The completion in `posted[0]`, which must have finished. Its slot is posted again."""
        index = self._next
        completion = self._views[index].tobytes()
        self.posted.append(self._post(*self._posts[index]))
        del self.posted[0]
        self._next = (index + 1) % self._count
        return completion

    def peek(self) -> bytes:
        """The slots of the messages that have been collected, if all are whole completions."""
        lengths = [work.length for work in self.posted]
        count = len(lengths) if lengths[-1] else lengths.index(0)
        if lengths.count(Completion.SIZE) != count:
            return b""
        start, stop = self._next * RECEIVE_SIZE, (self._next + count) * RECEIVE_SIZE
        slots = self._view[start:stop].tobytes()
        return slots if stop <= self._size else slots + self._view[: stop - self._size]

    def skip(self, count: int) -> None:
        """Post again the first `count` slots of `peek`."""
        start = self._next
        self.posted += itertools.starmap(self._post, self._posts[start : start + count])
        del self.posted[:count]
        self._next = (start + count) % self._count

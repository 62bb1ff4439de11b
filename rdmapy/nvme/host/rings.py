"""The registered memory through which a queue's commands leave and its completions arrive."""

from __future__ import annotations

import itertools
import operator

from rdmapy.cm.session import QueueSizes, Session
from rdmapy.nvme.wire.command import Command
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

_length_of = operator.attrgetter("length")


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

    def send(self, command: bytearray | memoryview) -> None:
        index = self._sent % len(self._slots)
        slot, view = self._slots[index] or self._make_slot(index)
        view[:] = command
        header = self._silent if (self._sent + 1) % _SIGNAL_EVERY else self._signaled
        self._post(Opcode.SEND, slot, None, slot._handle, header + slot._local, CLAIMED, None)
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
        self._view = memory.view
        slots = (memory[at : at + RECEIVE_SIZE] for at in range(0, len(memory), RECEIVE_SIZE))
        posts = [
            (Opcode.RECEIVE, slot, None, slot._handle, PLAIN_SEND + slot._local, CLAIMED, None)
            for slot in slots
        ]
        self._posts = posts * 2  # so that a run past the end is still one slice
        self._post = session.qp._recv.post
        self._next = 0
        self.posted: list[Work] = list(itertools.starmap(self._post, posts))

    def take(self) -> tuple[list[int], list[Work], bytes]:
        """The lengths, the work and the slots of the messages that have been collected.

        It stops at a receive that failed or was empty, which stays first in `posted`. Nothing here
        loops in Python, which is what lets the load generator share it.
        """
        posted, start = self.posted, self._next
        lengths = list(itertools.takewhile(bool, map(_length_of, posted)))
        count = len(lengths)
        stop = start + count
        slots = self._view[start * RECEIVE_SIZE : stop * RECEIVE_SIZE].tobytes()
        if stop >= self._count:
            self._next = wrapped = stop - self._count
            slots += self._view[: wrapped * RECEIVE_SIZE]
        else:
            self._next = stop
        works = posted[:count]
        del posted[:count]
        posted += itertools.starmap(self._post, self._posts[start:stop])
        return lengths, works, slots

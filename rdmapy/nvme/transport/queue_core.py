"""The inside of a queue: commands go out, and each answer finds its command.

It is apart from the public `Queue` so that the session and the keep-alive timer can hold it without
keeping that alive. Submitting and pumping take a lock. Ending and closing do not, since finalizers
and the service thread do those.
"""

from __future__ import annotations

import collections
import struct
import threading
import time
from collections.abc import Callable

from rdmapy._base.waiting import Exchange
from rdmapy.cm.session import Session
from rdmapy.errors import ClosedError, Disconnected, QueueFull, RdmaError, TimedOut
from rdmapy.nvme.host.errors import BrokenProtocol, queue_name
from rdmapy.nvme.host.request import Entry, Request
from rdmapy.nvme.transport.memory import Data, Lender, Loan
from rdmapy.nvme.transport.rings import CommandRing, CompletionRing
from rdmapy.nvme.wire.command import Command
from rdmapy.nvme.wire.completion import Completion
from rdmapy.nvme.wire.sgl import IN_CAPSULE
from rdmapy.verbs.tracker import CLAIMED

HISTORY_LENGTH = 16
# 0xFFFF stands for "no command" in the error log.
_COMMAND_IDS = 0xFFFF
# What a post raises when the device has not taken it. A signal handler may raise anything else.
_REFUSALS = (RdmaError, ValueError)
_pack_id = struct.Struct("<H").pack
_pack_in_capsule = struct.Struct("<QI3xB").pack

# Each sees the queue and the bytes of a command before it is sent, and may raise. With one of
# these the pytest plugin keeps tests from writing to a real target.
guards: list[Callable[[QueueCore, bytes], None]] = []


class Capsule:
    """What to send. The queue fills in the id and the SGL unless the script chose them."""

    __slots__ = ("data", "keeps_id", "keeps_sgl", "packed")

    def __init__(
        self,
        packed: bytes,
        data: Data | None = None,
        keeps_id: bool = False,
        keeps_sgl: bool = False,
    ) -> None:
        self.packed, self.data, self.keeps_id, self.keeps_sgl = packed, data, keeps_id, keeps_sgl

    @classmethod
    def of(cls, command: Command, data: Data | None = None) -> Capsule:
        return cls(command.pack(), data, command.command_id is not None, command.sgl is not None)


class QueueCore:
    """Takes over `session`, and posts its receives.

    Attributes:
        depth: how many commands a caller may have outstanding.
        family: the queues that end together, and through which the target can use our keys.
        borrowed: the load generator has the rings to itself.
        closer: the thread that is shutting the controller down. No other may go on waiting.
        violation: how the target broke the protocol, if it did.
        advice: what the error for an ended queue adds.
    """

    def __init__(self, session: Session, queue_id: int, depth: int) -> None:
        self.session, self.tracker = session, session.tracker
        self.queue_id, self.depth = queue_id, depth
        self.family = [self]
        self.borrowed = False
        self.closer: int | None = None
        self.advice = ""
        self.outstanding = 0
        self.history: collections.deque[Entry] = collections.deque(maxlen=HISTORY_LENGTH)
        self.lock = threading.RLock()
        # A script may give several commands one id.
        self._pending: dict[int, list[Request]] = {}
        self._last_id = 0
        self.violation: str | None = None
        self.completions = CompletionRing(session)
        self.commands = CommandRing(session)
        self.lender = Lender(session, depth)
        session.on_close(self._fail_pending)
        session.on_end.append(self.end_family)

    @property
    def connected(self) -> bool:
        return self.session.ended is None and not self.session.handle.closed

    @property
    def has_room(self) -> bool:
        return self.outstanding < self.depth and not self.borrowed

    def describe_history(self) -> tuple[str, ...]:
        return tuple(entry.describe(self.queue_id) for entry in self.history.copy())

    def submit(self, capsule: Capsule, *, reserved: bool = False) -> Request:
        """Send at once. `reserved` is for keep-alives, which have a place beyond `depth`."""
        for guard in guards:
            guard(self, capsule.packed.ljust(Command.SIZE, b"\0"))
        if not self.has_room:
            self.pump()
        if not self.connected or self.session._ending:
            raise self.error()
        with self.lock:
            if not (reserved or self.has_room):
                why = "a load is running" if self.borrowed else f"{self.depth} are outstanding"
                raise QueueFull(f"{queue_name(self.queue_id)} takes no more commands: {why}")
            try:
                request = self._send(capsule)
            except _REFUSALS:
                if self.connected:
                    raise
                raise self.error() from None
            except BaseException:  # nobody knows whether the command went out
                self.end("it was interrupted while it sent a command")
                self.pump()
                raise
            if not reserved:
                self.history.append(request._entry)
        return request

    def _send(self, capsule: Capsule) -> Request:
        packed, data = bytearray(capsule.packed), capsule.data
        if capsule.keeps_id:
            command_id = int.from_bytes(packed[2:4], "little")
        else:
            command_id = self._free_id()
            packed[2:4] = _pack_id(command_id)
        loan: Loan | None = None
        if data is not None:
            if not data.in_capsule:
                loan = self.lender.lend(data)
            if not capsule.keeps_sgl:
                packed[24:40] = loan.sgl if loan else _pack_in_capsule(0, data.length, IN_CAPSULE)
        request = Request(self, Entry(packed[: Command.SIZE]), loan)
        self._pending.setdefault(command_id, []).append(request)
        self.outstanding += 1
        try:
            if data is not None and data.in_capsule:
                self._send_with(packed, data)
            elif len(packed) != Command.SIZE:
                self._send_with(packed, None)
            else:
                self.commands.send(packed)
        except _REFUSALS:
            self._claim(command_id, -1)
            request._finish(b"")
            raise
        return request

    def _free_id(self) -> int:
        # Ids go round, so that an answer which comes twice cannot pass for the next command's.
        number = (self._last_id + 1) % _COMMAND_IDS
        while number in self._pending:
            number = (number + 1) % _COMMAND_IDS
        self._last_id = number
        return number

    def _send_with(self, packed: bytearray, data: Data | None) -> None:
        length = len(packed) + (data.length if data else 0)
        with self.lender.scratch(length or 1) as buffer:
            buffer.view[: len(packed)] = packed
            if data is not None:
                data.copy_to(buffer.view[len(packed) : length])
            self.session.qp.post_send(buffer[:length])._report = CLAIMED

    def _claim(self, command_id: int, place: int) -> Request | None:
        requests = self._pending.pop(command_id, None)
        if not requests:
            return None
        request = requests.pop(place)
        if requests:
            self._pending[command_id] = requests
        self.outstanding -= 1
        return request

    def pump(self) -> None:
        """Finish the commands that have been answered, or all of them if the queue has ended."""
        session = self.session
        if session.handle.closed:
            if not session.handle.inherited:
                self._fail_pending()
            return
        with self.lock:
            if self.borrowed:
                return
            ended = session.ended  # read first: whatever came before the end is collected next
            self.tracker.collect()
            while self.completions.posted[0].length and self.violation is None:
                try:
                    self._take_answer()
                except ClosedError:
                    self._fail_pending()
                    return
                except BaseException:
                    self.end("it was interrupted while it read answers")
                    raise
            self.check_next_receive()
            if ended is not None:
                self._fail_pending()
            elif session.ended is not None:
                self.pump()

    def check_next_receive(self) -> None:
        receive = self.completions.posted[0]
        if receive.status == 0 and not receive.length:
            self.violated_by_length(0)

    def _take_answer(self) -> None:
        receive = self.completions.posted[0]
        if receive.length != Completion.SIZE:
            self.violated_by_length(receive.length)
            return
        answer = self.completions.take()
        command_id = answer[12] | answer[13] << 8
        requests = self._pending.get(command_id)
        if not requests:
            self.violated_by_id(command_id)
            return
        if receive._packed_details is not None and (key := receive.invalidated_rkey) is not None:
            loan = requests[0]._loan
            if loan is None or key != loan.revocable_key:
                self.violated(f"it invalidated key {key:#x}, which is not command {command_id}'s")
                return
        if (request := self._claim(command_id, 0)) is not None:
            request._finish(answer)

    def violated_by_length(self, length: int) -> None:
        self.violated(f"it sent a completion of {length} bytes, not {Completion.SIZE}")

    def violated_by_id(self, command_id: int) -> None:
        answered = any(entry.answer[12:14] == _pack_id(command_id) for entry in self.history)
        how = "a second time" if answered else "though no such command is outstanding"
        self.violated(f"it completed command id {command_id} {how}")

    def violated(self, how: str) -> None:
        self.violation = self.violation or how
        self.end(f"the target broke the protocol: {how}")

    def end(self, reason: str) -> None:
        self.session.end(reason)

    def end_family(self) -> None:
        for core in self.family[:]:
            core.end(f"on {queue_name(self.queue_id)}, {self.session.ended}")

    def _fail_pending(self) -> None:
        while self._pending:
            try:
                _, requests = self._pending.popitem()
            except KeyError:  # a closer in another thread was quicker
                break
            for request in requests:
                if (loan := request._loan) is not None and loan.key_lives_on:
                    self._stop_the_device()
                self.outstanding -= 1
                request._finish(b"")
            self.tracker.notify()

    def _stop_the_device(self) -> None:
        """A key of the caller's own cannot be revoked, so every way to use it has to go."""
        if self.session.handle.closed:
            return  # the queue pair is gone, and a closer must not wait
        for core in self.family[:]:
            if not core.session.handle.closed:
                core.end("another queue of its controller ended")
                for receive in core.completions.posted[:]:
                    core.session.reclaim(receive, "")

    def give_up(self, request: Request) -> None:
        """Nobody will wait for `request`. If it has the caller's memory, take that back now."""
        loan = request._loan
        if loan is not None and loan.in_place and not request.done:
            # The target would find the key dead, and that breaks the connection in any case.
            self.end(f"{request._describe()} was given up on while the target could reach its data")
            with self.lock:
                self._fail_pending()

    def error(self, unanswered: str = "") -> RdmaError:
        """What to raise now that the queue has ended. `unanswered` names a command that was out."""
        session, name = self.session, queue_name(self.queue_id)
        subject = f"{unanswered} got no answer on {name}" if unanswered else f"{name} is down"
        if self.violation is not None:
            blame = f"{session.name} broke the protocol: {self.violation}"
            return BrokenProtocol(f"{subject}: {blame}.\n{self.advice}".rstrip())
        if session.handle.closed and (session.handle.inherited or not self.advice):
            return session.handle.closed_error()
        cause = f"the connection to {session.name} has ended: {session.ended}"
        if not session.handle.closed:
            cause = str(session.error()).partition("\n")[0].rstrip(".")
        return Disconnected(f"{subject}: {cause}.\n{self.advice}".rstrip())

    def finished(self, request: Request, deadline: float) -> Exchange[None]:
        entry = request._entry
        while entry.ended is None:
            self.pump()
            if entry.ended is not None:
                return
            if self._is_late(deadline):
                raise TimedOut(
                    f"{request._describe()} got no answer in time on {queue_name(self.queue_id)} "
                    f"of {self.session.name}"
                )
            yield self.tracker, deadline

    def _is_late(self, deadline: float) -> bool:
        if self.session.handle.inherited or self.closer not in (None, threading.get_ident()):
            raise self.session.handle.closed_error()
        return time.monotonic() >= deadline

    def submit_in_turn(self, capsule: Capsule, deadline: float) -> Exchange[Request]:
        """`submit`, waiting for room."""
        while True:
            try:
                return self.submit(capsule)
            except QueueFull as error:
                before = self.outstanding
                if self._is_late(deadline):
                    raise TimedOut(f"there was no room in time: {error}") from None
            self.pump()
            if self.has_room and self.outstanding < before:
                continue
            yield self.tracker, deadline

    def borrow(self, deadline: float) -> Exchange[None]:
        """Wait until nothing is outstanding, and take the rings. Clear `borrowed` afterwards."""
        while True:
            self.pump()
            if not self.connected:
                raise self.error()
            with self.lock:
                if not self.outstanding and not self.borrowed:
                    self.borrowed = True
                    return
            if self._is_late(deadline):
                raise TimedOut(f"a load needs {queue_name(self.queue_id)}, but that stayed busy")
            yield self.tracker, deadline

    def execute(
        self, command: Command, deadline: float, data: Data | None = None, *, check: bool = True
    ) -> Exchange[Request]:
        """Send a command whose data, if any, is copied, and wait for its answer."""
        request = yield from self.submit_in_turn(Capsule.of(command, data), deadline)
        return (yield from request._wait(deadline, check))

    def fetch(self, command: Command, length: int, deadline: float) -> Exchange[bytes]:
        request = yield from self.execute(command, deadline, Data(None, 0, length, True))
        return request.data

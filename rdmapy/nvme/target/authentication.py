"""The controller's side of DH-HMAC-CHAP. Each queue authenticates by itself."""

from __future__ import annotations

import dataclasses
import functools
import hmac
import time
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, NoReturn, TypeVar

from rdmapy._base.event_loop import Timer
from rdmapy.errors import FormatError
from rdmapy.nvme.target.task import Refusal, Task
from rdmapy.nvme.wire import auth, dhchap
from rdmapy.nvme.wire.auth import AuthFailureReason as Reason
from rdmapy.nvme.wire.dhchap import HashFunction, Secret
from rdmapy.nvme.wire.ffdhe import DHGroup, KeyPair
from rdmapy.nvme.wire.opcodes import FabricsType
from rdmapy.nvme.wire.status import Status

if TYPE_CHECKING:
    from rdmapy.nvme.target.queue import Queue

_T = TypeVar("_T")

_SECONDS_TO_AUTHENTICATE = 120
# Ending the connection at once could overtake the message that says why.
_SECONDS_AFTER_FAILURE = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Credentials:
    """Of one host. The first of `hashes`, and of `groups`, that it offers is used."""

    host_secret: Secret
    controller_secret: Secret | None
    hashes: tuple[HashFunction, ...]
    groups: tuple[DHGroup, ...]
    for_discovery: bool


class _Failed(Exception):
    def __init__(self, reason: Reason) -> None:
        self.reason = reason


def refuse(task: Task) -> NoReturn:
    raise Refusal(Status.AUTHENTICATION_REQUIRED)


def credentials_for(queue: Queue) -> Credentials | None:
    controller = queue.controller
    assert controller is not None
    found = queue.server.catalog.credentials.get(controller.host.host_nqn)
    return found if found and (found.for_discovery or not controller.is_discovery) else None


def execute(task: Task) -> None:
    """Authentication Send or Receive."""
    queue, length = task.queue, auth.message_length(task.command)
    if queue.login is None:
        if credentials_for(queue) is None:
            raise Refusal(Status.INVALID_OPCODE)
        queue.login = Login(queue)
    if not length:
        raise Refusal(Status.INVALID_FIELD)
    if task.nsid & 0xFF == FabricsType.AUTHENTICATION_RECEIVE:
        queue.login.give(task, length)
    elif length > auth.MAX_MESSAGE_SIZE:
        raise Refusal(Status.INVALID_FIELD)
    else:
        task.fetch(length, queue.login.take)


class Login:
    """The transactions of one queue. While it authenticates again, its other commands go on.

    An Authentication Send completes once the next message is ready, so a Receive never waits.
    """

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._transaction_id = 0
        self._outgoing: auth.Message | None = None
        self._challenged: tuple[Credentials, KeyPair, auth.AuthChallenge] | None = None
        self._awaits_success = self._busy = self._failed = False
        self._timer: Timer | None = None

    def require(self) -> None:
        """Refuse all other commands until a transaction succeeds."""
        self._lock(_SECONDS_TO_AUTHENTICATE, "it did not authenticate in time")

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def give(self, task: Task, length: int) -> None:
        message = self._outgoing
        if message is None:
            raise Refusal(Status.COMMAND_SEQUENCE_ERROR)
        if len(data := message.pack()) > length:
            raise Refusal(Status.INVALID_FIELD)
        task.give_bytes(data, length)
        self._outgoing = None
        if isinstance(message, auth.AuthFailure):
            self._end()
        elif isinstance(message, auth.AuthSuccess1) and message.response is None:
            self._succeed()

    def take(self, task: Task, data: memoryview) -> None:
        if self._busy or self._failed:
            raise Refusal(Status.COMMAND_SEQUENCE_ERROR)
        self._busy = True
        self._queue.server.background.add(self._answer(task, bytes(data)))

    def _answer(self, task: Task, data: bytes) -> Generator[None, None, None]:
        queue = self._queue
        try:
            for _ in self._react(data):
                if queue.link.ended is not None:
                    return
                queue.heard = time.monotonic()  # the host waits for us, so it is not silent
                yield
        except _Failed as failure:
            self._failed = True
            self.require()
            number, reason = self._transaction_id, failure.reason
            self._outgoing = auth.AuthFailure(transaction_id=number, reason=reason)
        self._busy = False
        if queue.link.ended is None:
            task.complete()
            queue.link.wake()

    def _react(self, data: bytes) -> Generator[None, None, None]:
        unread, challenged, awaits_success = self._outgoing, self._challenged, self._awaits_success
        self._outgoing, self._challenged, self._awaits_success = None, None, False
        try:
            message = auth.unpack_message(data)
        except auth.UnknownMessage:
            raise _Failed(Reason.INCORRECT_MESSAGE) from None
        except FormatError:
            raise _Failed(Reason.INCORRECT_PAYLOAD) from None
        if isinstance(message, auth.AuthNegotiate):
            self._transaction_id = message.transaction_id
            yield from self._challenge(message)
        elif isinstance(message, auth.AuthFailure) and message.from_host:
            self._end()
        elif unread is None and challenged and isinstance(message, auth.AuthReply):
            self._check_transaction(message)
            yield from self._verify(message, *challenged)
        elif unread is None and awaits_success and isinstance(message, auth.AuthSuccess2):
            self._check_transaction(message)
            self._succeed()
        else:
            raise _Failed(Reason.INCORRECT_MESSAGE)

    def _check_transaction(self, message: auth.Message) -> None:
        if message.transaction_id != self._transaction_id:
            raise _Failed(Reason.INCORRECT_PAYLOAD)

    def _challenge(self, offer: auth.AuthNegotiate) -> Generator[None, None, None]:
        credentials = credentials_for(self._queue)
        if credentials is None:
            raise _Failed(Reason.FAILED)
        if offer.secure_channel:
            raise _Failed(Reason.SECURE_CHANNEL_MISMATCH)
        if offer.protocol != auth.DHCHAP:
            raise _Failed(Reason.PROTOCOL_NOT_USABLE)
        function = _choose(credentials.hashes, offer.hashes, Reason.HASH_NOT_USABLE)
        keys = KeyPair(_choose(credentials.groups, offer.groups, Reason.GROUP_NOT_USABLE))
        challenge, sequence = dhchap.new_challenge(function)
        message = auth.AuthChallenge(
            transaction_id=offer.transaction_id,
            hash=function,
            group=keys.group,
            sequence=sequence,
            challenge=challenge,
            public_value=(yield from keys.public_value()),
        )
        self._outgoing, self._challenged = message, (credentials, keys, message)

    def _verify(
        self,
        reply: auth.AuthReply,
        credentials: Credentials,
        keys: KeyPair,
        sent: auth.AuthChallenge,
    ) -> Generator[None, None, None]:
        two_way = reply.challenge is not None
        if len(reply.response) != len(sent.challenge) or (two_way and not reply.sequence):
            raise _Failed(Reason.INCORRECT_PAYLOAD)
        try:
            computation = keys.shared_secret(reply.public_value)
        except ValueError:
            raise _Failed(Reason.INCORRECT_PAYLOAD) from None
        assert self._queue.controller is not None
        host = self._queue.controller.host
        transaction = dhchap.Transaction(
            transaction_id=sent.transaction_id,
            hash=sent.hash,
            host_nqn=host.host_nqn,
            subsystem_nqn=host.subsystem_nqn,
            shared_secret=(yield from computation),
        )
        expected = transaction.host_response(credentials.host_secret, sent.challenge, sent.sequence)
        if not hmac.compare_digest(reply.response, expected):
            raise _Failed(Reason.FAILED)
        response, secret = None, credentials.controller_secret
        if reply.challenge is not None:
            if secret is None or reply.challenge == sent.challenge:
                raise _Failed(Reason.FAILED)
            response = transaction.controller_response(secret, reply.challenge, reply.sequence)
        self._awaits_success = two_way
        self._outgoing = auth.AuthSuccess1(
            transaction_id=sent.transaction_id, hash_length=len(expected), response=response
        )

    def _succeed(self) -> None:
        self.close()
        self._queue.set_locked(False)

    def _end(self) -> None:
        self._failed = True
        self._lock(_SECONDS_AFTER_FAILURE, "its authentication failed")

    def _lock(self, seconds: float, reason: str) -> None:
        queue = self._queue
        self.close()
        queue.set_locked(True)
        self._timer = queue.server.loop.call_later(
            seconds, functools.partial(queue.link.end, reason)
        )


def _choose(ours: Iterable[_T], offered: tuple[_T, ...], otherwise: Reason) -> _T:
    for choice in ours:
        if choice in offered:
            return choice
    raise _Failed(otherwise)

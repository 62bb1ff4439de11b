"""The host's side of DH-HMAC-CHAP, on one queue."""

from __future__ import annotations

import contextlib
import dataclasses
import hmac
import secrets
import time
from collections.abc import Callable, Generator, Iterable
from typing import NoReturn, TypeAlias, TypeVar

from rdmapy._base.checks import byte_view
from rdmapy._base.waiting import Exchange, Signal
from rdmapy.errors import Disconnected, FormatError, TimedOut
from rdmapy.nvme.host.errors import (
    AuthenticationError,
    AuthenticationInterrupted,
    BrokenProtocol,
    CommandError,
)
from rdmapy.nvme.host.queue_core import QueueCore
from rdmapy.nvme.transport.capsule import Capsule
from rdmapy.nvme.wire import auth, dhchap, ffdhe
from rdmapy.nvme.wire.auth import (
    AuthChallenge,
    AuthFailure,
    AuthFailureReason,
    AuthNegotiate,
    AuthReply,
    AuthSuccess1,
    AuthSuccess2,
)
from rdmapy.nvme.wire.dhchap import HashFunction, Secret, checked_secret, secret_or_error
from rdmapy.nvme.wire.ffdhe import DHGroup

_E = TypeVar("_E", HashFunction, DHGroup)
_M = TypeVar("_M", AuthChallenge, AuthSuccess1)

HostMessage: TypeAlias = AuthNegotiate | AuthReply | AuthSuccess2 | AuthFailure
Edit: TypeAlias = Callable[[HostMessage], HostMessage | bytes]

_ADVICE = {
    AuthFailureReason.FAILED: "Check that the target has this dhchap_secret for this host NQN.",
    AuthFailureReason.HASH_NOT_USABLE: "Offer more dhchap_hashes, or change the target's.",
    AuthFailureReason.GROUP_NOT_USABLE: "Offer more dhchap_groups, or change the target's.",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Authentication:
    """How a queue was authenticated.

    Attributes:
        mutual: whether the controller proved its own secret too.
    """

    hash: HashFunction
    dh_group: DHGroup
    mutual: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Credentials:
    secret: Secret | None = None
    controller_secret: Secret | None = None
    hashes: tuple[HashFunction, ...] = tuple(HashFunction)
    groups: tuple[DHGroup, ...] = tuple(DHGroup)

    @property
    def may_be_slow(self) -> bool:
        return self.secret is not None and self.groups != (DHGroup.NULL,)

    def updated(
        self,
        secret: str | Secret | None,
        controller_secret: str | Secret | None,
        hashes: Iterable[HashFunction] | None = None,
        groups: Iterable[DHGroup] | None = None,
    ) -> Credentials:
        """With a caller's `dhchap_*` options, of which None changes nothing."""
        ours = checked_secret(secret_or_error("dhchap_secret", secret))
        theirs = checked_secret(secret_or_error("dhchap_controller_secret", controller_secret))
        if theirs and not (ours or self.secret):
            raise ValueError("dhchap_controller_secret needs a dhchap_secret: the host goes first")
        return Credentials(
            secret=ours or self.secret,
            controller_secret=theirs or self.controller_secret,
            hashes=self.hashes if hashes is None else _some("dhchap_hashes", hashes, HashFunction),
            groups=self.groups if groups is None else _some("dhchap_groups", groups, DHGroup),
        )


def _some(name: str, given: Iterable[_E], kind: type[_E]) -> tuple[_E, ...]:
    members = tuple(given) if isinstance(given, Iterable) else ()
    if not members or any(member not in list(kind) for member in members):
        raise ValueError(f"{name} must list one or more members of {kind.__name__}")
    return tuple(dict.fromkeys(map(kind, members)))


class Handshake:
    """One transaction, on a queue that has been connected."""

    def __init__(
        self,
        core: QueueCore,
        credentials: Credentials,
        deadline: float,
        edit: Edit | None = None,
    ) -> None:
        self._core, self._names, self._credentials = core, core.names, credentials
        self._deadline, self._edit = deadline, edit
        self._id = secrets.randbits(16)

    def run(self) -> Exchange[Authentication]:
        if self._credentials.secret is None:
            raise self._error("the controller demands it", "Give a dhchap_secret.")
        try:
            return (yield from self._exchange(self._credentials.secret))
        except CommandError as error:
            advice = "See the target's log."
            if self._credentials.controller_secret is not None:
                advice = "Check that the target has both secrets for this host NQN."
            raise self._error(str(error).rstrip("."), advice) from error

    def _exchange(self, secret: Secret) -> Exchange[Authentication]:
        offered, controller_secret = self._credentials, self._credentials.controller_secret
        yield from self._send(
            AuthNegotiate(transaction_id=self._id, hashes=offered.hashes, groups=offered.groups)
        )
        theirs = yield from self._receive(AuthChallenge)
        yield from self._check(theirs)
        pair = ffdhe.KeyPair(theirs.group)
        transaction = dhchap.Transaction(
            transaction_id=self._id,
            hash=theirs.hash,
            host_nqn=self._names.host_nqn,
            subsystem_nqn=self._names.subsystem_nqn,
            shared_secret=(yield from self._compute(pair.shared_secret(theirs.public_value))),
        )
        challenge, sequence = dhchap.new_challenge(theirs.hash)
        yield from self._send(
            AuthReply(
                transaction_id=self._id,
                response=transaction.host_response(secret, theirs.challenge, theirs.sequence),
                challenge=challenge if controller_secret else None,
                sequence=sequence if controller_secret else 0,
                public_value=(yield from self._compute(pair.public_value())),
            )
        )
        success = yield from self._receive(AuthSuccess1)
        if controller_secret is not None:
            expected = transaction.controller_response(controller_secret, challenge, sequence)
            if not hmac.compare_digest(success.response or b"", expected):
                yield from self._refuse(
                    AuthFailureReason.FAILED,
                    f"the controller's response is {'wrong' if success.response else 'missing'}",
                    "Check that the target has this dhchap_controller_secret for this host NQN.",
                )
            yield from self._send(AuthSuccess2(transaction_id=self._id))
        return Authentication(
            hash=theirs.hash, dh_group=theirs.group, mutual=bool(controller_secret)
        )

    def _check(self, theirs: AuthChallenge) -> Exchange[None]:
        for chosen, offered, reason in (
            (theirs.hash, self._credentials.hashes, AuthFailureReason.HASH_NOT_USABLE),
            (theirs.group, self._credentials.groups, AuthFailureReason.GROUP_NOT_USABLE),
        ):
            if chosen not in offered:
                what = f"the controller chose {chosen!r}, which was not offered"
                yield from self._refuse(reason, what, _ADVICE[reason])
        try:
            if len(theirs.challenge) != dhchap.digest_size(theirs.hash):
                raise ValueError(f"{len(theirs.challenge)} bytes do not suit {theirs.hash.name}")
            if not theirs.sequence:
                raise ValueError("the sequence number is 0")
            ffdhe.check_public_value(theirs.group, theirs.public_value)
        except ValueError as error:
            what = f"in the controller's challenge, {error}"
            yield from self._refuse(AuthFailureReason.INCORRECT_PAYLOAD, what)

    def _compute(self, steps: Generator[None, None, bytes]) -> Exchange[bytes]:
        """Other tasks get a turn after each step."""
        never = Signal()
        while True:
            try:
                next(steps)
            except StopIteration as end:
                return bytes(end.value)
            if time.monotonic() >= self._deadline:
                raise TimedOut("this host did not finish computing Diffie-Hellman in time")
            yield never, 0

    def _send(self, message: HostMessage) -> Exchange[None]:
        edited = message if self._edit is None else self._edit(message)
        packed = edited.pack() if isinstance(edited, HostMessage) else edited
        with byte_view("what edit returns", packed) as view:
            capsule = Capsule.of(auth.send(len(view)), 0, len(view), view)
            yield from self._core.execute(capsule, self._deadline)

    def _receive(self, kind: type[_M]) -> Exchange[_M]:
        try:
            data = yield from self._core.fetch(
                auth.receive(), auth.MAX_MESSAGE_SIZE, self._deadline
            )
        except BrokenProtocol:
            raise
        except Disconnected as error:
            # Linux starts to delete the controller before it has sent its AuthFailure.
            advice = "Linux's target refuses a host in this way."
            if kind is AuthSuccess1:
                advice += f" {_ADVICE[AuthFailureReason.FAILED]}"
            what = f"the connection ended before the controller's {kind.__name__}"
            raise self._error(
                f"{what}: {self._core.session.ended}", advice, kind=AuthenticationInterrupted
            ) from error
        reason = AuthFailureReason.INCORRECT_MESSAGE
        try:
            message = auth.unpack_message(data)
        except FormatError as error:
            if not isinstance(error, auth.UnknownMessage):
                reason = AuthFailureReason.INCORRECT_PAYLOAD
            return (yield from self._refuse(reason, f"in the controller's answer, {error}"))
        if isinstance(message, AuthFailure) and not message.from_host:
            what = f"the controller gave reason {message.reason} ({message.reason.text})"
            raise self._error(what, _ADVICE.get(message.reason, ""), message.reason)
        if not isinstance(message, kind):
            what = f"the controller sent {type(message).__name__}, not {kind.__name__}"
            return (yield from self._refuse(reason, what))
        if message.transaction_id != self._id:
            what = f"the controller names transaction {message.transaction_id}, not {self._id}"
            yield from self._refuse(AuthFailureReason.INCORRECT_PAYLOAD, what)
        return message

    def _refuse(self, reason: AuthFailureReason, what: str, advice: str = "") -> Exchange[NoReturn]:
        # The controller may hang up instead of answering.
        with contextlib.suppress(CommandError, Disconnected, TimedOut):
            yield from self._send(
                AuthFailure(transaction_id=self._id, reason=reason, from_host=True)
            )
        raise self._error(what, advice, reason, by_host=True) from None

    def _error(
        self,
        what: str,
        advice: str,
        reason: AuthFailureReason | None = None,
        *,
        by_host: bool = False,
        kind: type[AuthenticationError] = AuthenticationError,
    ) -> AuthenticationError:
        core = self._core
        message = (
            f"authentication failed on {core.name} of {core.session.name}: {what}.\n"
            f"The host NQN was {self._names.host_nqn!r}. {advice}"
        )
        return kind(message.rstrip(), reason=reason, by_host=by_host, queue_id=core.queue_id)

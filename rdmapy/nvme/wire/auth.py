"""The messages of DH-HMAC-CHAP, and the two commands that carry them.

    host                      controller
    AuthNegotiate        ->
                         <-   AuthChallenge
    AuthReply            ->
                         <-   AuthSuccess1
    AuthSuccess2         ->                    only if the reply had a challenge

Either side may send an `AuthFailure` in place of its next message. The lengths in a message
follow from its fields. Challenges and responses stay out of its `repr`, since without
Diffie-Hellman they let a reader test guesses at the secret.
"""

from __future__ import annotations

import dataclasses
import itertools

from rdmapy._base.enums import OpenIntEnum
from rdmapy._base.records import Record, enumerated, flag, octets, uint
from rdmapy.errors import FormatError
from rdmapy.nvme.wire.command import Command, checked
from rdmapy.nvme.wire.dhchap import HashFunction
from rdmapy.nvme.wire.ffdhe import DHGroup
from rdmapy.nvme.wire.opcodes import AdminOpcode, FabricsType

MAX_MESSAGE_SIZE = 4096
"""What Linux and SPDK allow for. The longest proper message has 1168 bytes."""

DHCHAP = 0x01

# Security protocol 0xE9, with 1 in both of its specific fields.
_SECURITY_PROTOCOL = 0xE9_01_01
_NEGOTIATE, _FAILURE2, _FAILURE1 = 0x00_00, 0xF0_00, 0xF1_00
_CHALLENGE, _REPLY, _SUCCESS1, _SUCCESS2 = 0x01_01, 0x02_01, 0x03_01, 0x04_01


def send(length: int) -> Command:
    """Authentication Send, of a message of `length` bytes."""
    return _command(FabricsType.AUTHENTICATION_SEND, length)


def receive(length: int = MAX_MESSAGE_SIZE) -> Command:
    """Authentication Receive, with room for `length` bytes."""
    return _command(FabricsType.AUTHENTICATION_RECEIVE, length)


def _command(kind: FabricsType, length: int) -> Command:
    return Command(
        opcode=AdminOpcode.FABRICS,
        nsid=kind,
        cdw10=_SECURITY_PROTOCOL << 8,
        cdw11=checked("length", length, 0, 0xFFFF_FFFF),
    )


def message_length(command: Command) -> int | None:
    """The length in an Authentication Send or Receive; None if it is for another protocol."""
    return command.cdw11 if command.cdw10 >> 8 == _SECURITY_PROTOCOL else None


class AuthFailureReason(OpenIntEnum):
    """Why one side gave up authentication."""

    FAILED = 1
    PROTOCOL_NOT_USABLE = 2
    SECURE_CHANNEL_MISMATCH = 3
    HASH_NOT_USABLE = 4
    GROUP_NOT_USABLE = 5
    INCORRECT_PAYLOAD = 6
    INCORRECT_MESSAGE = 7


class _Header(Record, size=8, byte_order="little"):
    kind: int = uint(0, 2)  # AUTH_TYPE, and above it AUTH_ID
    transaction_id: int = uint(4, 2)


class _Negotiate(_Header):
    secure_channel: int = uint(6, 1)
    protocols: int = uint(7, 1)


class _Protocol(Record, size=64, byte_order="little"):
    protocol: int = uint(0, 1)
    hash_count: int = uint(2, 1)
    group_count: int = uint(3, 1)
    hashes: bytes = octets(4, 30)
    groups: bytes = octets(34, 30)


class _Challenge(_Header, size=16):
    hash_length: int = uint(6, 1)
    hash: HashFunction = enumerated(HashFunction, 8, 1)
    group: DHGroup = enumerated(DHGroup, 9, 1)
    value_length: int = uint(10, 2)
    sequence: int = uint(12, 4)


class _Reply(_Header, size=16):
    hash_length: int = uint(6, 1)
    has_challenge: bool = flag(8, bit=0)
    value_length: int = uint(10, 2)
    sequence: int = uint(12, 4)


class _Success1(_Header, size=16):
    hash_length: int = uint(6, 1)
    has_response: bool = flag(8, bit=0)


class _Success2(_Header, size=16):
    pass


class _Failure(_Header):
    code: int = uint(6, 1, default=1)
    reason: AuthFailureReason = enumerated(AuthFailureReason, 7, 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AuthNegotiate:
    """The host's first message of DH-HMAC-CHAP: what it can use.

    Attributes:
        protocol: 1 for DH-HMAC-CHAP. Of several on offer, that is the one that is decoded.
        secure_channel: 0 unless TLS is to follow, which RDMA does not have.
    """

    transaction_id: int
    hashes: tuple[HashFunction, ...] = tuple(HashFunction)
    groups: tuple[DHGroup, ...] = tuple(DHGroup)
    protocol: int = DHCHAP
    secure_channel: int = 0

    def pack(self) -> bytes:
        """The wire form."""
        head = _Negotiate(
            kind=_NEGOTIATE,
            transaction_id=self.transaction_id,
            secure_channel=self.secure_channel,
            protocols=1,
        )
        offer = _Protocol(
            protocol=self.protocol,
            hash_count=len(self.hashes),
            group_count=len(self.groups),
            hashes=bytes(self.hashes),
            groups=bytes(self.groups),
        )
        return head.pack() + offer.pack()


@dataclasses.dataclass(frozen=True, kw_only=True)
class AuthChallenge:
    """The controller's choice of hash and group, and its challenge."""

    transaction_id: int
    hash: HashFunction
    group: DHGroup
    sequence: int
    challenge: bytes = dataclasses.field(repr=False)
    public_value: bytes = dataclasses.field(default=b"", repr=False)

    def pack(self) -> bytes:
        head = _Challenge(
            kind=_CHALLENGE,
            transaction_id=self.transaction_id,
            hash_length=len(self.challenge),
            hash=self.hash,
            group=self.group,
            value_length=len(self.public_value),
            sequence=self.sequence,
        )
        return head.pack() + self.challenge + self.public_value


@dataclasses.dataclass(frozen=True, kw_only=True)
class AuthReply:
    """The host's response in DH-HMAC-CHAP, and its own challenge if the controller is to answer.

    Attributes:
        sequence: the number of `challenge`, or 0 without one.
        public_value: of Diffie-Hellman; empty in the null group.
    """

    transaction_id: int
    response: bytes = dataclasses.field(repr=False)
    challenge: bytes | None = dataclasses.field(default=None, repr=False)
    sequence: int = 0
    public_value: bytes = dataclasses.field(default=b"", repr=False)

    def pack(self) -> bytes:
        """The wire form."""
        head = _Reply(
            kind=_REPLY,
            transaction_id=self.transaction_id,
            hash_length=len(self.response),
            has_challenge=self.challenge is not None,
            value_length=len(self.public_value),
            sequence=self.sequence,
        )
        challenge = bytes(len(self.response)) if self.challenge is None else self.challenge
        return head.pack() + self.response + challenge + self.public_value


@dataclasses.dataclass(frozen=True, kw_only=True)
class AuthSuccess1:
    """The controller accepts the host, and responds if it was challenged."""

    transaction_id: int
    hash_length: int
    response: bytes | None = dataclasses.field(default=None, repr=False)

    def pack(self) -> bytes:
        head = _Success1(
            kind=_SUCCESS1,
            transaction_id=self.transaction_id,
            hash_length=self.hash_length,
            has_response=self.response is not None,
        )
        return head.pack() + (self.response or b"")


@dataclasses.dataclass(frozen=True, kw_only=True)
class AuthSuccess2:
    """The host accepts the controller's response in DH-HMAC-CHAP."""

    transaction_id: int

    def pack(self) -> bytes:
        """The wire form."""
        return _Success2(kind=_SUCCESS2, transaction_id=self.transaction_id).pack()


@dataclasses.dataclass(frozen=True, kw_only=True)
class AuthFailure:
    """One side gives up authentication: AUTH_Failure2 `from_host`, otherwise AUTH_Failure1."""

    transaction_id: int
    reason: AuthFailureReason
    from_host: bool = False

    def pack(self) -> bytes:
        """The wire form."""
        kind = _FAILURE2 if self.from_host else _FAILURE1
        return _Failure(kind=kind, transaction_id=self.transaction_id, reason=self.reason).pack()


Message = AuthNegotiate | AuthChallenge | AuthReply | AuthSuccess1 | AuthSuccess2 | AuthFailure


class UnknownMessage(FormatError):
    """Calls for `INCORRECT_MESSAGE`, where another FormatError calls for `INCORRECT_PAYLOAD`."""


def unpack_message(data: bytes | bytearray | memoryview) -> Message:
    """Whichever message `data` begins with. Only its form is checked.

    Raises:
        FormatError: it is cut short, or of no known type.
    """
    _split(data, 0, _Header.SIZE)
    header = _Header.unpack(data)
    number = header.transaction_id
    if header.kind == _NEGOTIATE:
        return _unpack_negotiate(data)
    if header.kind in (_FAILURE1, _FAILURE2):
        reason = _Failure.unpack(data).reason
        return AuthFailure(transaction_id=number, reason=reason, from_host=header.kind == _FAILURE2)
    if header.kind not in (_CHALLENGE, _REPLY, _SUCCESS1, _SUCCESS2):
        raise UnknownMessage(
            f"no authentication message has type {header.kind & 0xFF:#04x} and id "
            f"{header.kind >> 8:#04x}"
        )
    _split(data, 0, _Success2.SIZE)
    if header.kind == _CHALLENGE:
        return _unpack_challenge(data)
    if header.kind == _REPLY:
        return _unpack_reply(data)
    if header.kind == _SUCCESS1:
        head = _Success1.unpack(data)
        response = _split(data, head.SIZE, head.hash_length)[0] if head.has_response else None
        return AuthSuccess1(transaction_id=number, hash_length=head.hash_length, response=response)
    return AuthSuccess2(transaction_id=number)


def _unpack_negotiate(data: bytes | bytearray | memoryview) -> AuthNegotiate:
    head = _Negotiate.unpack(data)
    parts = _split(data, head.SIZE, *[_Protocol.SIZE] * head.protocols)
    if not (offers := [_Protocol.unpack(part) for part in parts]):
        raise FormatError("the negotiation offers no protocol")
    offer = next((each for each in offers if each.protocol == DHCHAP), offers[0])
    if offer.hash_count > len(offer.hashes) or offer.group_count > len(offer.groups):
        raise FormatError("the negotiation counts more hashes or groups than it has room for")
    return AuthNegotiate(
        transaction_id=head.transaction_id,
        hashes=tuple(map(HashFunction, offer.hashes[: offer.hash_count])),
        groups=tuple(map(DHGroup, offer.groups[: offer.group_count])),
        protocol=offer.protocol,
        secure_channel=head.secure_channel,
    )


def _unpack_challenge(data: bytes | bytearray | memoryview) -> AuthChallenge:
    head = _Challenge.unpack(data)
    challenge, value = _split(data, head.SIZE, head.hash_length, head.value_length)
    return AuthChallenge(
        transaction_id=head.transaction_id,
        hash=head.hash,
        group=head.group,
        sequence=head.sequence,
        challenge=challenge,
        public_value=value,
    )


def _unpack_reply(data: bytes | bytearray | memoryview) -> AuthReply:
    head = _Reply.unpack(data)
    lengths = head.hash_length, head.hash_length, head.value_length
    response, challenge, value = _split(data, head.SIZE, *lengths)
    return AuthReply(
        transaction_id=head.transaction_id,
        response=response,
        challenge=challenge if head.has_challenge else None,
        sequence=head.sequence,
        public_value=value,
    )


def _split(data: bytes | bytearray | memoryview, start: int, *lengths: int) -> list[bytes]:
    edges = list(itertools.accumulate(lengths, initial=start))
    if edges[-1] > len(data):
        raise FormatError(
            f"the authentication message needs {edges[-1]} bytes, but has {len(data)}"
        )
    return [bytes(data[low:high]) for low, high in itertools.pairwise(edges)]

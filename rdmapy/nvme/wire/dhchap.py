"""DH-HMAC-CHAP's secrets, and the responses that both sides compute from them."""

from __future__ import annotations

import base64
import binascii
import dataclasses
import hashlib
import hmac
import re
import secrets
import struct

from rdmapy._base.enums import OpenIntEnum

_TEXT = re.compile(r"DHHC-1:0([0-3]):([A-Za-z0-9+/]+={0,2}):")
_KEY_SIZES = (32, 48, 64)
_CRC = struct.Struct("<I")
# The sequence number, the transaction, and no secure channel.
_NUMBERS = struct.Struct("<IHx")


class HashFunction(OpenIntEnum):
    """The hash of DH-HMAC-CHAP."""

    SHA256 = 1
    SHA384 = 2
    SHA512 = 3


def digest_size(function: HashFunction) -> int:
    """The bytes in a challenge and in a response, for a known hash."""
    return hashlib.new(function.name.lower()).digest_size


def _hmac(function: HashFunction, key: bytes, message: bytes) -> bytes:
    return hmac.digest(key, message, function.name.lower())


class Secret:
    """A DH-HMAC-CHAP secret that does not show in a `repr`, and so not in a test's report.

    `text` has nvme-cli's form, "DHHC-1:00:...:". Wherever a secret is asked for, that text
    serves too.

    Raises:
        ValueError: it is not such a secret. The message does not quote it.
    """

    __slots__ = ("_key", "_transform")

    def __init__(self, text: str) -> None:
        parsed = _parse(text)
        # pytest prints the arguments of the frame that raises.
        del text
        if isinstance(parsed, Exception):
            raise parsed
        self._transform, self._key = parsed

    @classmethod
    def generate(cls, *, transform: HashFunction | None = None) -> Secret:
        """A random secret. With `transform`, the key is a hash of it and of its owner's NQN."""
        if transform is not None and transform not in list(HashFunction):
            raise ValueError(f"transform must be a HashFunction or None, not {transform!r}")
        size = digest_size(HashFunction(transform or HashFunction.SHA256))
        return cls(_spell(transform or 0, secrets.token_bytes(size)))

    def reveal(self) -> str:
        """The text, to configure a peer with."""
        return _spell(self._transform, self._key)

    def __repr__(self) -> str:
        return "<Secret>"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Secret):
            return NotImplemented
        return hmac.compare_digest(self.reveal(), other.reveal())

    def __hash__(self) -> int:
        return hash(self.reveal())


def _spell(transform: int, key: bytes) -> str:
    encoded = base64.b64encode(key + _CRC.pack(binascii.crc32(key))).decode()
    return f"DHHC-1:{transform:02}:{encoded}:"


def _parse(text: object) -> tuple[int, bytes] | Exception:
    """Returns its error, so that no traceback has a frame with the text."""
    if not isinstance(text, str):
        return TypeError(f"a secret is a str or a Secret, not {type(text).__name__}")
    found = _TEXT.fullmatch(text.strip())
    if not found or len(found[2]) % 4:
        return ValueError(
            "a secret has the form DHHC-1:0N:BASE64: with N from 0 to 3; "
            "`nvme gen-dhchap-key` makes one"
        )
    decoded = base64.b64decode(found[2])
    key, crc = decoded[: -_CRC.size], decoded[-_CRC.size :]
    if len(key) not in _KEY_SIZES:
        return ValueError(f"a secret holds 32, 48 or 64 bytes, not {len(key)}")
    if crc != _CRC.pack(binascii.crc32(key)):
        return ValueError("the secret does not match its CRC; check that it was copied exactly")
    return int(found[1]), key


def secret_or_error(name: str, value: str | Secret | None) -> Secret | Exception | None:
    """The argument `name` as a `Secret`, or the error to raise about it.

    Nothing is raised until `checked_secret`, when no frame has the text any more.
    """
    if value is None or isinstance(value, Secret | Exception):
        return value
    parsed = _parse(value)
    return type(parsed)(f"{name}: {parsed}") if isinstance(parsed, Exception) else Secret(value)


def checked_secret(value: object) -> Secret | None:
    """Raise the error that `secret_or_error` returned, if it returned one."""
    if isinstance(value, Exception):
        raise value
    assert value is None or isinstance(value, Secret)
    return value


def key_for(secret: Secret, nqn: str) -> bytes:
    """The key with which the owner of `secret`, whose name is `nqn`, responds."""
    parsed = _parse(secret.reveal())
    assert not isinstance(parsed, Exception)
    transform, key = parsed
    if not transform:
        return key
    return _hmac(HashFunction(transform), key, nqn.encode() + b"NVMe-over-Fabrics")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Transaction:
    """What both sides know once they have agreed on a hash and exchanged public values.

    Compare a response with `hmac.compare_digest`.

    Attributes:
        subsystem_nqn: as the Connect gave it.
        shared_secret: of Diffie-Hellman; empty in the null group.
    """

    transaction_id: int
    hash: HashFunction
    host_nqn: str
    subsystem_nqn: str
    shared_secret: bytes = dataclasses.field(default=b"", repr=False)

    def host_response(self, secret: Secret, challenge: bytes, sequence: int) -> bytes:
        """R1, the host's answer to the challenge in `AuthChallenge`."""
        names = self.host_nqn, self.subsystem_nqn
        return self._response(secret, challenge, sequence, "HostHost", *names)

    def controller_response(self, secret: Secret, challenge: bytes, sequence: int) -> bytes:
        """R2, the controller's answer to the challenge in `AuthReply`."""
        names = self.subsystem_nqn, self.host_nqn
        return self._response(secret, challenge, sequence, "Controller", *names)

    def _response(
        self, secret: Secret, challenge: bytes, sequence: int, role: str, own: str, peer: str
    ) -> bytes:
        if self.shared_secret:
            session_key = hashlib.new(self.hash.name.lower(), self.shared_secret).digest()
            challenge = _hmac(self.hash, session_key, challenge)
        numbers = _NUMBERS.pack(sequence, self.transaction_id)
        names = f"{role}{own}\0{peer}".encode()
        return _hmac(self.hash, key_for(secret, own), challenge + numbers + names)


def new_challenge(function: HashFunction) -> tuple[bytes, int]:
    """A random challenge and a sequence number for it, which is never 0."""
    return secrets.token_bytes(digest_size(function)), 1 + secrets.randbelow(0xFFFF_FFFF)

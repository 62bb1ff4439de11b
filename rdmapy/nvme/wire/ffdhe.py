"""Diffie-Hellman in the finite-field groups of RFC 7919, for DH-HMAC-CHAP."""

from __future__ import annotations

import functools
import secrets
from collections.abc import Generator
from typing import NamedTuple

from rdmapy._base.enums import OpenIntEnum

_GENERATOR = 2
_WINDOW = 4


class DHGroup(OpenIntEnum):
    """The Diffie-Hellman group of DH-HMAC-CHAP. With `NULL` there is no such exchange."""

    NULL = 0
    FFDHE2048 = 1
    FFDHE3072 = 2
    FFDHE4096 = 3
    FFDHE6144 = 4
    FFDHE8192 = 5


class _Parameters(NamedTuple):
    bits: int
    addend: int  # the least that makes the modulus a safe prime
    private_bits: int  # above twice the group's strength, as the RFC advises


_PARAMETERS = {
    DHGroup.FFDHE2048: _Parameters(2048, 560_316, 256),
    DHGroup.FFDHE3072: _Parameters(3072, 2_625_351, 288),
    DHGroup.FFDHE4096: _Parameters(4096, 5_736_041, 352),
    DHGroup.FFDHE6144: _Parameters(6144, 15_705_020, 384),
    DHGroup.FFDHE8192: _Parameters(8192, 10_965_728, 416),
}


def value_size(group: DHGroup) -> int:
    """The bytes in a public value or a shared secret of a known group."""
    return 0 if group == DHGroup.NULL else _PARAMETERS[group].bits // 8


@functools.cache
def prime(group: DHGroup) -> int:
    """The modulus, from the RFC's definition: the digits of e between 64 ones at each end."""
    bits, addend, _ = _PARAMETERS[group]
    spare = 64  # takes up the rounding of the series
    term, e, index = 1 << bits - 130 + spare, 0, 0
    while term:
        e, index = e + term, index + 1
        term //= index
    return (1 << bits) - (1 << bits - 64) + ((e >> spare) + addend << 64) - 1


def check_public_value(group: DHGroup, value: bytes) -> None:
    """Raise ValueError unless a peer may send `value`.

    The modulus is a safe prime, so 1 and -1 are the only members of a small subgroup.
    """
    if len(value) != (size := value_size(group)):
        raise ValueError(f"a public value of group {group.text} has {size} bytes, not {len(value)}")
    if size and not 1 < int.from_bytes(value, "big") < prime(group) - 1:
        raise ValueError(f"the public value is not from 2 to p - 2 of group {group.text}")


class KeyPair:
    """One side's values for one exchange. In the null group they are all empty.

    Each takes about 0.1 s in the largest group, and many times that on an emulated CPU. One call
    of `pow` would keep the GIL throughout, and hold up keep-alives, event loops and Ctrl-C. So they
    are generators, which yield after every few multiplications.
    """

    def __init__(self, group: DHGroup) -> None:
        self.group = group
        bits = 1 if group == DHGroup.NULL else _PARAMETERS[group].private_bits
        self._private = secrets.randbits(bits) | 1 << bits - 1

    def public_value(self) -> Generator[None, None, bytes]:
        return self._power_of(_GENERATOR)

    def shared_secret(self, peer_value: bytes) -> Generator[None, None, bytes]:
        """What both sides arrive at. Raises ValueError at once, as `check_public_value` does."""
        check_public_value(self.group, peer_value)
        return self._power_of(int.from_bytes(peer_value, "big"))

    def _power_of(self, base: int) -> Generator[None, None, bytes]:
        if self.group == DHGroup.NULL:
            return b""
        modulus = prime(self.group)
        powers = [1]
        while len(powers) < 1 << _WINDOW:
            powers.append(powers[-1] * base % modulus)
        result = 1
        for shift in reversed(range(0, self._private.bit_length(), _WINDOW)):
            yield
            for _ in range(_WINDOW):
                result = result * result % modulus
            result = result * powers[self._private >> shift & (1 << _WINDOW) - 1] % modulus
        return result.to_bytes(value_size(self.group), "big")

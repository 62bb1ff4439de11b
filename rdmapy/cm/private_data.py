"""How much private data each step of a handshake carries."""

from __future__ import annotations

import contextlib

from rdmapy._base.checks import BytesLike, byte_view
from rdmapy._native import lib
from rdmapy.errors import RdmaUnavailable
from rdmapy.verbs.context import native_devices

# On a connection, and in a datagram look-up.
_LIMITS = {"connect": (56, 180), "accept": (196, 136), "reject": (148, 136)}
_IWARP_LIMIT = 255


def check_private_data(
    data: BytesLike, step: str, *, datagram: bool = False, iwarp: bool = False
) -> bytes:
    checked = bytes(byte_view("private_data", data))
    limit = _IWARP_LIMIT if iwarp else _LIMITS[step][datagram]
    if len(checked) > limit:
        raise ValueError(f"private data has {len(checked)} bytes, but {step} takes at most {limit}")
    return checked


def check_private_data_early(data: BytesLike, step: str) -> bytes:
    """Before the device is known: refuse what none of this host's could carry."""
    try:
        return check_private_data(data, step)
    except ValueError:
        if not _has_iwarp():
            raise
    return check_private_data(data, step, iwarp=True)


def _has_iwarp() -> bool:
    with contextlib.suppress(RdmaUnavailable), native_devices() as devices:
        return any(d.transport_type == lib.IBV_TRANSPORT_IWARP for d in devices.values())
    return False

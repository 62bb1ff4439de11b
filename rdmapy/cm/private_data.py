"""How much private data each step of a handshake carries."""

from __future__ import annotations

import contextlib

from rdmapy._base.checks import BytesLike, byte_view
from rdmapy.errors import RdmaUnavailable
from rdmapy.verbs.context import native_devices
from rdmapy.verbs.fabric import IWARP, ROCE, Fabric, is_iwarp


def check_private_data(
    data: BytesLike, step: str, *, datagram: bool = False, fabric: Fabric = ROCE
) -> bytes:
    checked = bytes(byte_view("private_data", data))
    limit = fabric.private_data[step][datagram]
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
    return check_private_data(data, step, fabric=IWARP)


def _has_iwarp() -> bool:
    with contextlib.suppress(RdmaUnavailable), native_devices() as devices:
        return any(map(is_iwarp, devices.values()))
    return False

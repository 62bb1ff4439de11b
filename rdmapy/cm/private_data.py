"""How much private data each step of a handshake carries."""

from __future__ import annotations

from rdmapy._base.checks import BytesLike, byte_view
from rdmapy.verbs.context import host_has_iwarp
from rdmapy.verbs.fabric import IWARP, ROCE, Fabric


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
        if not host_has_iwarp():
            raise
    return check_private_data(data, step, fabric=IWARP)

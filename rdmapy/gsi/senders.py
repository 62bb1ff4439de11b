"""The way back to the sender of a datagram, remembered because finding it asks the kernel."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rdmapy.errors import AddressError
from rdmapy.verbs.path import Path
from rdmapy.verbs.queue_pair import QueuePair
from rdmapy.verbs.work import GRH_SIZE, Work

if TYPE_CHECKING:
    from rdmapy._native.objects import Details

_REMEMBERED = 1024


def route_of(datagram: bytes) -> bytes:
    """What the way back depends on, of the header in front of a datagram."""
    # RoCE v2 over IPv4 has its header in the last 20 bytes, with a new id and checksum each time.
    if datagram[0] >> 4 != 6 and datagram[20] == 0x45:
        return datagram[20:22] + datagram[28:30] + datagram[32:GRH_SIZE]
    return datagram[:GRH_SIZE]


class Senders:
    def __init__(self) -> None:
        self._paths: dict[tuple[object, ...], Path] = {}

    def forget_all(self) -> None:
        """In any thread. A path that is being found meanwhile goes into the old dictionary."""
        self._paths = {}

    def path_to(self, qp: QueuePair, work: Work, details: Details, datagram: bytes) -> Path | None:
        """None if there is no way back."""
        link = (details.flags, details.source_lid, details.service_level, details.path_bits)
        paths, key = self._paths, (route_of(datagram), link)
        if (path := paths.get(key)) is None:
            if len(paths) >= _REMEMBERED:
                paths.clear()
            try:
                path = paths[key] = qp.reply_path(work)
            except AddressError:
                return None
        return path

"""The way back to the sender of a datagram, remembered because finding it asks the kernel."""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING

from rdmapy.errors import AddressError
from rdmapy.verbs.path import Path
from rdmapy.verbs.queue_pair import QueuePair
from rdmapy.verbs.work import Work

if TYPE_CHECKING:
    from rdmapy._native.objects import Details

_REMEMBERED = 1024
# RoCE v2 over IPv4 has its header in the last 20 bytes. This leaves out what differs each time.
_IPV4_ROUTE = struct.Struct("20x2s6x2s2x8s")


class Senders:
    def __init__(self) -> None:
        self._paths: dict[tuple[object, ...], Path] = {}

    def forget_all(self) -> None:
        """In any thread. A path that is being found meanwhile goes into the old dictionary."""
        self._paths = {}

    def path_to(
        self, qp: QueuePair, work: Work, details: Details, header: memoryview
    ) -> Path | None:
        """None if there is no way back."""
        is_ipv4 = header[20] == 0x45 and header[0] >> 4 != 6
        route = _IPV4_ROUTE.unpack_from(header) if is_ipv4 else header.tobytes()
        key = (route, details.flags, details.source_lid, details.service_level, details.path_bits)
        paths = self._paths
        if (path := paths.get(key)) is None:
            if len(paths) >= _REMEMBERED:
                paths.clear()
            try:
                path = paths[key] = qp.reply_path(work)
            except AddressError:
                return None
        return path

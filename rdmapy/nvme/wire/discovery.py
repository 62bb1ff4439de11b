"""The discovery log: a header, then an entry for each way to reach a subsystem."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rdmapy._base.enums import OpenIntEnum
from rdmapy._base.records import Record, enumerated, uint
from rdmapy.errors import FormatError, ProtocolError
from rdmapy.nvme.wire.cm import ADMIN_QUEUE_DEPTH, DEFAULT_PORT
from rdmapy.nvme.wire.snapshot import Snapshot, trimmed_text

MAX_ENTRIES = 16384
"""The longest log that we believe in: 16 MiB."""


class Transport(OpenIntEnum):
    """The fabric that a discovery entry's address is on."""

    RDMA = 1
    FC = 2
    TCP = 3
    LOOP = 254


class AddressFamily(OpenIntEnum):
    """The kind of address in a discovery entry."""

    IPV4 = 1
    IPV6 = 2
    INFINIBAND = 3
    FC = 4
    LOOP = 254


class SubsystemType(OpenIntEnum):
    """What a discovery entry leads to: another discovery service, storage, or this service."""

    REFERRAL = 1
    NVM = 2
    CURRENT_DISCOVERY = 3


class DiscoveryHeader(Record, size=1024, byte_order="little"):
    """The start of the log. `generation` moves whenever the entries change."""

    generation: int = uint(0, 8)
    entry_count: int = uint(8, 8)
    record_format: int = uint(16, 2)


class DiscoveryEntry(Snapshot, size=1024):
    """A subsystem and one address at which it can be reached.

    Attributes:
        requirements: bits 1:0 are 1 if a secure channel is required; bit 2 means that SQ flow
            control may be turned off.
        port_id: the subsystem's own number for the port, not a network port.
        controller_id: 0xFFFF if controllers are made on demand.
        service_id: the network port, as text. `port` has it as a number.
        qp_type: 1 for reliable connected. This and the fields after it are for RDMA only.
        provider: 1 unspecified, 2 InfiniBand, 3 RoCE, 4 RoCE v2, 5 iWARP.
        cm_service: 1 for the RDMA CM.
    """

    transport: Transport = enumerated(Transport, 0, 1, default=Transport.RDMA)
    address_family: AddressFamily = enumerated(AddressFamily, 1, 1, default=AddressFamily.IPV4)
    subsystem_type: SubsystemType = enumerated(SubsystemType, 2, 1, default=SubsystemType.NVM)
    requirements: int = uint(3, 1)
    port_id: int = uint(4, 2)
    controller_id: int = uint(6, 2, default=0xFFFF)
    max_admin_depth: int = uint(8, 2, default=ADMIN_QUEUE_DEPTH)
    flags: int = uint(10, 2)
    service_id: str = trimmed_text(32, 32, pad=b" ", default=str(DEFAULT_PORT))
    subsystem_nqn: str = trimmed_text(256, 256)
    address: str = trimmed_text(512, 256, pad=b" ")
    qp_type: int = uint(768, 1, default=1)
    provider: int = uint(769, 1, default=1)
    cm_service: int = uint(770, 1, default=1)
    pkey: int = uint(776, 2)

    @property
    def port(self) -> int | Any:  # not `| None`, which every caller would have to rule out
        """The port to connect to, or None if `service_id` is not a port number."""
        digits = self.service_id.strip()
        if digits.isascii() and digits.isdigit() and 0 < int(digits) <= 0xFFFF:
            return int(digits)
        return None


def log_size(header: DiscoveryHeader) -> int:
    """The bytes in the whole log, header included.

    Raises:
        ProtocolError: the log is in an unknown format, or claims an absurd number of entries.
    """
    if header.record_format:
        raise ProtocolError(f"the discovery log has record format {header.record_format}, not 0")
    if header.entry_count > MAX_ENTRIES:
        raise ProtocolError(
            f"the discovery log claims {header.entry_count} entries; the limit is {MAX_ENTRIES}"
        )
    return DiscoveryHeader.SIZE + header.entry_count * DiscoveryEntry.SIZE


def pack_discovery_log(entries: Sequence[DiscoveryEntry], *, generation: int) -> bytes:
    """The whole log."""
    header = DiscoveryHeader(generation=generation, entry_count=len(entries))
    return b"".join(record.pack() for record in (header, *entries))


def unpack_discovery_log(data: bytes | bytearray | memoryview) -> list[DiscoveryEntry]:
    """The entries of a whole log.

    Raises:
        ProtocolError: as for `log_size`.
        FormatError: `data` ends before the entries that its header counts.
    """
    size = log_size(DiscoveryHeader.unpack(data))
    if len(data) < size:
        raise FormatError(f"this discovery log needs {size} bytes, but got {len(data)}")
    starts = range(DiscoveryHeader.SIZE, size, DiscoveryEntry.SIZE)
    return [DiscoveryEntry.unpack(data[start : start + DiscoveryEntry.SIZE]) for start in starts]

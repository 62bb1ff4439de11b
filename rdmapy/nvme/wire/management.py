"""The admin commands that make, attach, format and delete namespaces."""

from __future__ import annotations

import struct
from collections.abc import Iterable

from rdmapy.nvme.wire.command import Command, checked
from rdmapy.nvme.wire.identify import (
    FLBAS_METADATA_IN_BLOCK,
    IDENTIFY_SIZE,
    NMIC_SHARED,
    NamespaceInfo,
)
from rdmapy.nvme.wire.opcodes import ALL_NAMESPACES, AdminOpcode
from rdmapy.nvme.wire.protection import DPS_FIRST

# Bits of FNA in Identify Controller.
FNA_FORMATS_ALL = 1 << 0
FNA_ERASES_ALL = 1 << 1

_MOST_CONTROLLERS = 2047
_MOST_BLOCKS = (1 << 64) - 1
_DELETE = _DETACH = 1


def _one_namespace(nsid: int) -> int:
    return checked("nsid", nsid, 1, ALL_NAMESPACES - 1)


def _protection(protection_type: int, first: bool) -> int:
    return checked("protection_type", protection_type, 0, 3) | (DPS_FIRST if first else 0)


def create(
    blocks: int, lba_format: int, protection_type: int, protection_first: bool, shared: bool
) -> tuple[Command, bytes]:
    """Namespace Management that creates one, with any metadata in the block, and its data."""
    blocks = checked("blocks", blocks, 1, _MOST_BLOCKS)
    high, low = divmod(checked("lba_format", lba_format, 0, 63), 16)
    info = NamespaceInfo(
        nsze=blocks,
        ncap=blocks,
        flbas=high << 5 | FLBAS_METADATA_IN_BLOCK | low,
        dps=_protection(protection_type, protection_first),
        nmic=NMIC_SHARED if shared else 0,
    )
    return Command(opcode=AdminOpcode.NAMESPACE_MANAGEMENT), info.pack()


def delete(nsid: int) -> Command:
    """Namespace Management that deletes one."""
    return Command(
        opcode=AdminOpcode.NAMESPACE_MANAGEMENT, nsid=_one_namespace(nsid), cdw10=_DELETE
    )


def attachment(nsid: int, controller_ids: Iterable[int], *, detach: bool) -> tuple[Command, bytes]:
    """Namespace Attachment, and its list of controllers."""
    ids = sorted({checked("a controller id", each, 0, 0xFFFF) for each in controller_ids})
    count = checked("the number of controllers", len(ids), 1, _MOST_CONTROLLERS)
    command = Command(
        opcode=AdminOpcode.NAMESPACE_ATTACHMENT,
        nsid=_one_namespace(nsid),
        cdw10=_DETACH if detach else 0,
    )
    return command, struct.pack(f"<{1 + count}H", count, *ids).ljust(IDENTIFY_SIZE, b"\0")


def format_nvm(
    nsid: int, lba_format: int, protection_type: int, protection_first: bool, secure_erase: int
) -> Command:
    """Format NVM, with any metadata in the block."""
    high, low = divmod(checked("lba_format", lba_format, 0, 63), 16)
    return Command(
        opcode=AdminOpcode.FORMAT_NVM,
        nsid=_one_namespace(nsid),
        cdw10=high << 12
        | checked("secure_erase", secure_erase, 0, 2) << 9
        | _protection(protection_type, protection_first) << 5
        | FLBAS_METADATA_IN_BLOCK
        | low,
    )

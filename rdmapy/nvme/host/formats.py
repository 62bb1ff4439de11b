"""What a namespace's format asks of a host that writes to it."""

from __future__ import annotations

from rdmapy._base.waiting import Exchange
from rdmapy.nvme.host.association import Association
from rdmapy.nvme.host.errors import CommandError
from rdmapy.nvme.wire import admin
from rdmapy.nvme.wire.identify import (
    CTRATT_EXTENDED_FORMATS,
    FLBAS_METADATA_IN_BLOCK,
    IDENTIFY_SIZE,
    NamespaceInfo,
    format_in_use,
    format_index,
)
from rdmapy.nvme.wire.opcodes import IdentifyType
from rdmapy.nvme.wire.protection import (
    DPS_FIRST,
    DPS_TYPE,
    Protection,
    ProtectionInfo,
    extended_format,
)

_GUARDS = {1: "a 32-bit guard", 2: "a 64-bit guard", 3: "a guard of a newer format"}
_OWN_PROTECTION = "With namespace(nsid, protection=False), your own goes as it is."


def examine(
    association: Association, nsid: int, info: NamespaceInfo, protect: bool, deadline: float
) -> Exchange[tuple[Protection | None, str | None]]:
    """The protection to make and check, if any, or else why writes would be wrong."""
    layout, kind = format_in_use(info), info.dps & DPS_TYPE
    if layout.ms and not info.flbas & FLBAS_METADATA_IN_BLOCK:
        return None, (
            f"it keeps {layout.ms} bytes of metadata apart from each block, and a fabric has no "
            "way to carry that.\nFormat it with no metadata, or with the metadata in the block."
        )
    if not (kind and protect and layout.ms):  # a target may strip the metadata, and do the work
        return None, None
    # SPDK has wider guards without announcing extended formats, so every controller is asked.
    command = admin.identify(IdentifyType.COMMAND_SET_NAMESPACE, nsid=nsid)
    try:
        raw = yield from association.admin.fetch(command, IDENTIFY_SIZE, deadline)
    except CommandError:
        if association.info.ctratt & CTRATT_EXTENDED_FORMATS:
            raise
        raw = bytes(IDENTIFY_SIZE)
    extended = extended_format(raw, format_index(info))
    if extended.guard_format or extended.storage_tag_bits:
        what = _GUARDS.get(extended.guard_format, "storage tags")
    elif kind > 3 or layout.ms < ProtectionInfo.SIZE:
        what = f"type {kind} in {layout.ms} bytes"
    else:
        size = (1 << layout.lbads) + layout.ms
        offset = size - (layout.ms if info.dps & DPS_FIRST else ProtectionInfo.SIZE)
        return Protection(type=kind, block_size=size, offset=offset), None
    return None, f"its protection has {what}, which rdmapy cannot make.\n{_OWN_PROTECTION}"

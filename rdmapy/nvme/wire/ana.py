"""Asymmetric Namespace Access: how well each group of namespaces is reached by one controller."""

from __future__ import annotations

import dataclasses
import struct

from rdmapy._base.enums import OpenIntEnum
from rdmapy._base.records import Record, enumerated, uint
from rdmapy.errors import FormatError
from rdmapy.nvme.wire.identify import ControllerInfo
from rdmapy.nvme.wire.status import Status

GROUPS_ONLY = 1 << 0
"""The `specific` of a Get Log Page that leaves out the namespaces."""

# Of ANACAP in Identify Controller.
ANACAP_ALL_STATES = 0b1_1111

_NSID_SIZE = 4


class ANAState(OpenIntEnum):
    """How a controller reaches a group of namespaces. Only the first two carry I/O."""

    OPTIMIZED = 0x1
    NON_OPTIMIZED = 0x2
    INACCESSIBLE = 0x3
    PERSISTENT_LOSS = 0x4
    CHANGE = 0xF


STATUS_IN_STATE = {
    ANAState.INACCESSIBLE: Status.ANA_INACCESSIBLE,
    ANAState.PERSISTENT_LOSS: Status.ANA_PERSISTENT_LOSS,
    ANAState.CHANGE: Status.ANA_TRANSITION,
}
"""How I/O fails in each state that carries none."""


class _Header(Record, size=16, byte_order="little"):
    change_count: int = uint(0, 8)
    groups: int = uint(8, 2)


class _Descriptor(Record, size=32, byte_order="little"):
    group_id: int = uint(0, 4)
    namespaces: int = uint(4, 4)
    change_count: int = uint(8, 8)
    state: ANAState = enumerated(ANAState, 16, 1, bits=(3, 0))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ANAGroup:
    """Namespaces that change state together. `NamespaceInfo.anagrpid` names a namespace's."""

    group_id: int
    state: ANAState
    nsids: tuple[int, ...] = ()
    change_count: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class ANALog:
    """The state of each ANA group, as one controller sees it."""

    change_count: int = 0
    groups: tuple[ANAGroup, ...] = ()

    def pack(self) -> bytes:
        """The wire form, whose length depends on the groups."""
        parts = [_Header(change_count=self.change_count, groups=len(self.groups)).pack()]
        for group in self.groups:
            descriptor = _Descriptor(
                group_id=group.group_id,
                namespaces=len(group.nsids),
                change_count=group.change_count,
                state=group.state,
            )
            parts += descriptor.pack(), struct.pack(f"<{len(group.nsids)}I", *group.nsids)
        return b"".join(parts)

    @classmethod
    def unpack(cls, data: bytes | bytearray | memoryview) -> ANALog:
        """Read the wire form. Bytes after the last group are ignored.

        Raises:
            FormatError: `data` ends before the last group does.
        """
        view = memoryview(data)
        header = _Header.unpack(view)
        groups: list[ANAGroup] = []
        end = _Header.SIZE
        for _ in range(header.groups):
            start = end + _Descriptor.SIZE
            found = _Descriptor.unpack(view[end:]) if start <= len(view) else None
            if found is None or (end := start + found.namespaces * _NSID_SIZE) > len(view):
                raise FormatError(
                    f"the ANA log counts {header.groups} groups, but its {len(view)} bytes hold "
                    f"only {len(groups)}"
                )
            group = ANAGroup(
                group_id=found.group_id,
                state=found.state,
                nsids=struct.unpack_from(f"<{found.namespaces}I", view, start),
                change_count=found.change_count,
            )
            groups.append(group)
        return cls(change_count=header.change_count, groups=tuple(groups))


def log_size(info: ControllerInfo) -> int:
    """The most bytes that this controller's ANA log can have. NN, and so this, may be huge."""
    namespaces = info.mnan or info.nn
    return _Header.SIZE + info.nanagrpid * _Descriptor.SIZE + namespaces * _NSID_SIZE

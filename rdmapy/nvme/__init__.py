"""NVMe over Fabrics on RDMA, for tests: a host, a target, and the records that they exchange."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rdmapy.nvme.wire.admin import AsyncEvent
    from rdmapy.nvme.wire.cm import CMReply, CMRequest, CMStatus
    from rdmapy.nvme.wire.command import Command
    from rdmapy.nvme.wire.completion import Completion
    from rdmapy.nvme.wire.connect import ConnectCommand, ConnectData
    from rdmapy.nvme.wire.discovery import AddressFamily, DiscoveryEntry, SubsystemType, Transport
    from rdmapy.nvme.wire.identify import ControllerInfo, NamespaceInfo
    from rdmapy.nvme.wire.logs import ErrorLogEntry, SmartLog
    from rdmapy.nvme.wire.namespaces import NamespaceDescriptors
    from rdmapy.nvme.wire.nqn import DISCOVERY_NQN
    from rdmapy.nvme.wire.opcodes import AdminOpcode, Feature, IOOpcode, LogPage
    from rdmapy.nvme.wire.properties import Property
    from rdmapy.nvme.wire.sgl import InCapsuleSGL, KeyedSGL
    from rdmapy.nvme.wire.stamp import BadBlock, BlockFault
    from rdmapy.nvme.wire.status import Status

__all__ = [
    "DISCOVERY_NQN",
    "AddressFamily",
    "AdminOpcode",
    "AsyncEvent",
    "BadBlock",
    "BlockFault",
    "CMReply",
    "CMRequest",
    "CMStatus",
    "Command",
    "Completion",
    "ConnectCommand",
    "ConnectData",
    "ControllerInfo",
    "DiscoveryEntry",
    "ErrorLogEntry",
    "Feature",
    "IOOpcode",
    "InCapsuleSGL",
    "KeyedSGL",
    "LogPage",
    "NamespaceDescriptors",
    "NamespaceInfo",
    "Property",
    "SmartLog",
    "Status",
    "SubsystemType",
    "Transport",
]

# Each name is imported at first use, so that a script pays only for the parts that it needs.
_MODULES = {
    "AddressFamily": "wire.discovery",
    "AdminOpcode": "wire.opcodes",
    "AsyncEvent": "wire.admin",
    "BadBlock": "wire.stamp",
    "BlockFault": "wire.stamp",
    "CMReply": "wire.cm",
    "CMRequest": "wire.cm",
    "CMStatus": "wire.cm",
    "Command": "wire.command",
    "Completion": "wire.completion",
    "ConnectCommand": "wire.connect",
    "ConnectData": "wire.connect",
    "ControllerInfo": "wire.identify",
    "DISCOVERY_NQN": "wire.nqn",
    "DiscoveryEntry": "wire.discovery",
    "ErrorLogEntry": "wire.logs",
    "Feature": "wire.opcodes",
    "IOOpcode": "wire.opcodes",
    "InCapsuleSGL": "wire.sgl",
    "KeyedSGL": "wire.sgl",
    "LogPage": "wire.opcodes",
    "NamespaceDescriptors": "wire.namespaces",
    "NamespaceInfo": "wire.identify",
    "Property": "wire.properties",
    "SmartLog": "wire.logs",
    "Status": "wire.status",
    "SubsystemType": "wire.discovery",
    "Transport": "wire.discovery",
}

if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
        globals()[name] = value
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

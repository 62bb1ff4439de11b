"""NVMe over Fabrics on RDMA, for tests: a host, a target, and the records that they exchange."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rdmapy.nvme.host.controller import Controller, connect
    from rdmapy.nvme.host.discovery import discover
    from rdmapy.nvme.host.errors import CommandError, ConnectRejected, VerificationError
    from rdmapy.nvme.host.namespace import Namespace
    from rdmapy.nvme.host.queue import Queue, open_queue
    from rdmapy.nvme.host.request import Request
    from rdmapy.nvme.load.result import Latency, LoadResult
    from rdmapy.nvme.load.stamp import BadBlock, BlockFault
    from rdmapy.nvme.target.catalog import TargetNamespace
    from rdmapy.nvme.target.match import CommandMatch
    from rdmapy.nvme.target.records import SeenCommand, SeenRequest
    from rdmapy.nvme.target.rules import Rule
    from rdmapy.nvme.target.target import Target
    from rdmapy.nvme.wire.admin import AsyncEvent
    from rdmapy.nvme.wire.cm import CMReply, CMRequest, CMStatus
    from rdmapy.nvme.wire.command import Command
    from rdmapy.nvme.wire.completion import Completion
    from rdmapy.nvme.wire.connect import ConnectCommand, ConnectData
    from rdmapy.nvme.wire.discovery import AddressFamily, DiscoveryEntry, SubsystemType, Transport
    from rdmapy.nvme.wire.identify import ControllerInfo, LBAFormat, NamespaceInfo
    from rdmapy.nvme.wire.logs import ErrorLogEntry, SmartLog
    from rdmapy.nvme.wire.namespaces import NamespaceDescriptors
    from rdmapy.nvme.wire.nqn import DISCOVERY_NQN
    from rdmapy.nvme.wire.opcodes import AdminOpcode, FabricsType, Feature, IOOpcode, LogPage
    from rdmapy.nvme.wire.properties import Property, Version
    from rdmapy.nvme.wire.sgl import InCapsuleSGL, KeyedSGL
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
    "CommandError",
    "CommandMatch",
    "Completion",
    "ConnectCommand",
    "ConnectData",
    "ConnectRejected",
    "Controller",
    "ControllerInfo",
    "DiscoveryEntry",
    "ErrorLogEntry",
    "FabricsType",
    "Feature",
    "IOOpcode",
    "InCapsuleSGL",
    "KeyedSGL",
    "LBAFormat",
    "Latency",
    "LoadResult",
    "LogPage",
    "Namespace",
    "NamespaceDescriptors",
    "NamespaceInfo",
    "Property",
    "Queue",
    "Request",
    "Rule",
    "SeenCommand",
    "SeenRequest",
    "SmartLog",
    "Status",
    "SubsystemType",
    "Target",
    "TargetNamespace",
    "Transport",
    "VerificationError",
    "Version",
    "connect",
    "discover",
    "open_queue",
]

# Each name is imported at first use, so that a script pays only for the parts that it needs.
_MODULES = {
    "AddressFamily": "wire.discovery",
    "AdminOpcode": "wire.opcodes",
    "AsyncEvent": "wire.admin",
    "BadBlock": "load.stamp",
    "BlockFault": "load.stamp",
    "CMReply": "wire.cm",
    "CMRequest": "wire.cm",
    "CMStatus": "wire.cm",
    "Command": "wire.command",
    "CommandError": "host.errors",
    "CommandMatch": "target.match",
    "Completion": "wire.completion",
    "ConnectCommand": "wire.connect",
    "ConnectData": "wire.connect",
    "ConnectRejected": "host.errors",
    "Controller": "host.controller",
    "ControllerInfo": "wire.identify",
    "DISCOVERY_NQN": "wire.nqn",
    "DiscoveryEntry": "wire.discovery",
    "ErrorLogEntry": "wire.logs",
    "FabricsType": "wire.opcodes",
    "Feature": "wire.opcodes",
    "IOOpcode": "wire.opcodes",
    "InCapsuleSGL": "wire.sgl",
    "KeyedSGL": "wire.sgl",
    "LBAFormat": "wire.identify",
    "Latency": "load.result",
    "LoadResult": "load.result",
    "LogPage": "wire.opcodes",
    "Namespace": "host.namespace",
    "NamespaceDescriptors": "wire.namespaces",
    "NamespaceInfo": "wire.identify",
    "Property": "wire.properties",
    "Queue": "host.queue",
    "Request": "host.request",
    "Rule": "target.rules",
    "SeenCommand": "target.records",
    "SeenRequest": "target.records",
    "SmartLog": "wire.logs",
    "Status": "wire.status",
    "SubsystemType": "wire.discovery",
    "Target": "target.target",
    "TargetNamespace": "target.catalog",
    "Transport": "wire.discovery",
    "VerificationError": "host.errors",
    "Version": "wire.properties",
    "connect": "host.controller",
    "discover": "host.discovery",
    "open_queue": "host.queue",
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

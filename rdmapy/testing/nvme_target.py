"""The target that a user's tests are pointed at, and the protection of its data."""

from __future__ import annotations

import dataclasses
import functools
import re
import weakref
from collections.abc import Callable
from typing import Any

import pytest

from rdmapy import nvme
from rdmapy._base.text import escape
from rdmapy.lab.guest import inside
from rdmapy.nvme.transport.queue_core import QueueCore, guards
from rdmapy.nvme.wire.admin import parse_features
from rdmapy.nvme.wire.cm import DEFAULT_PORT
from rdmapy.nvme.wire.command import Command
from rdmapy.nvme.wire.opcodes import AdminOpcode, FabricsType, Feature, IOOpcode, command_name

_HARMLESS_IO = {
    IOOpcode.FABRICS, IOOpcode.READ, IOOpcode.FLUSH, IOOpcode.COMPARE, IOOpcode.VERIFY,
    IOOpcode.RESERVATION_REPORT,
}  # fmt: skip
_HARMLESS_ADMIN = {
    AdminOpcode.FABRICS, AdminOpcode.IDENTIFY, AdminOpcode.GET_LOG_PAGE, AdminOpcode.GET_FEATURES,
    AdminOpcode.ABORT, AdminOpcode.ASYNC_EVENT_REQUEST,
    AdminOpcode.KEEP_ALIVE, AdminOpcode.GET_LBA_STATUS,
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class TargetUnderTest:
    """What the `nvme_target` fixture gives."""

    address: str
    port: int
    subsystem: str
    host_nqn: str | None

    def connect(self, **options: Any) -> nvme.Controller:
        """`rdmapy.nvme.connect` to it. `options` come on top of its own."""
        own: dict[str, Any] = {
            "port": self.port,
            "subsystem": self.subsystem,
            "host_nqn": self.host_nqn,
        }
        return nvme.connect(self.address, **(own | options))


def parse_address(text: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[(.+)\]|([^:\[\]]+))(?::([0-9]{1,5}))?", text)
    if found is None and text.count(":") > 1 and "[" not in text:
        return text, DEFAULT_PORT
    if found is None or not 0 < int(found[3] or DEFAULT_PORT) <= 0xFFFF:
        raise pytest.UsageError(f"--nvme-target takes HOST, HOST:PORT or [IPV6]:PORT, not {text!r}")
    return found[1] or found[2], int(found[3] or DEFAULT_PORT)


def find_target(where: str, subsystem: str | None, host_nqn: str | None) -> TargetUnderTest:
    address, port = parse_address(where)
    if subsystem is None:
        entries = nvme.discover(address, port=port, host_nqn=host_nqn)
        names = {e.subsystem_nqn for e in entries if e.subsystem_type == nvme.SubsystemType.NVM}
        if len(names) != 1:
            offered = escape(", ".join(sorted(names))) or "no subsystem"
            advice = "Name one with --nvme-subsystem, or another host with --nvme-host-nqn."
            pytest.fail(f"{where} offers this host {offered}. {advice}", pytrace=False)
        (subsystem,) = names
    return TargetUnderTest(address, port, subsystem, host_nqn)


def protect(port: int) -> Callable[[], None]:
    """Skip any test at the point where it would change a real target. Returns the undoing.

    A subsystem may have many addresses, local ones too, so every queue is guarded. Only in the lab,
    where nothing is real, are other ports than `port` exempt.
    """
    # A target goes by the queue id in Connect, whatever the connection was asked for with.
    connected_for_io: weakref.WeakSet[QueueCore] = weakref.WeakSet()

    def guard(queue: QueueCore, packed: bytes) -> None:
        command, session = Command.unpack(packed), queue.session
        if command.fabrics_type == FabricsType.CONNECT and command.cdw10 >> 16:
            connected_for_io.add(queue)
        admin = not queue.queue_id and queue not in connected_for_io
        if not _is_harmless(command, admin) and not (inside() and session.peer[1] != port):
            name = command_name(command.opcode, admin=admin)
            pytest.skip(f"{name} may destroy data on {session.name}; see --nvme-allow-writes")

    guards.append(guard)
    return functools.partial(guards.remove, guard)


def _is_harmless(command: Command, admin: bool) -> bool:
    if admin and command.opcode == AdminOpcode.SET_FEATURES:
        asked = parse_features(command)
        return not asked.save and asked.feature != Feature.NAMESPACE_WRITE_PROTECTION
    return command.opcode in (_HARMLESS_ADMIN if admin else _HARMLESS_IO)

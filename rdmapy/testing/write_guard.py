"""Keeps a user's tests from changing the data on a real target."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable

import pytest

from rdmapy.lab.guest import inside
from rdmapy.nvme.host.queue_core import QueueCore, guards
from rdmapy.nvme.wire.admin import parse_features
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

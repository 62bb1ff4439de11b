"""The Connect command, which ties a new queue to a controller."""

from __future__ import annotations

import dataclasses
import uuid

from rdmapy._base.records import Record, converted, text, uint
from rdmapy.nvme.wire.cm import ADMIN_QUEUE_DEPTH
from rdmapy.nvme.wire.command import Command
from rdmapy.nvme.wire.opcodes import AdminOpcode, FabricsType

ANY_CONTROLLER = 0xFFFF
MAX_CONTROLLER_ID = 0xFFEF
DISABLE_SQ_FLOW_CONTROL = 1 << 2

# Bits of a successful Connect's result.
AUTHENTICATE = 1 << 17
AUTHENTICATE_AND_SECURE = 1 << 18

_IN_DATA = 1 << 16


class ConnectCommand(Record, size=64, byte_order="little"):
    """The arguments of a Connect. The defaults ask for an admin queue of 32 with no keep-alive.

    Attributes:
        record_format: 0 is the only format defined.
        queue_id: 0 for the admin queue.
        sq_size: the depth of the queue, minus one.
        attributes: CATTR. Bit 2 turns SQ flow control off.
        keep_alive_ms: the keep-alive timeout, for the admin queue only. 0 is none.
    """

    record_format: int = uint(40, 2)
    queue_id: int = uint(42, 2)
    sq_size: int = uint(44, 2, default=ADMIN_QUEUE_DEPTH - 1)
    attributes: int = uint(46, 1)
    keep_alive_ms: int = uint(48, 4)

    def to_command(self) -> Command:
        """The command to send, with a packed `ConnectData` as its data."""
        return dataclasses.replace(
            Command.unpack(self.pack()),
            opcode=AdminOpcode.FABRICS,
            flags=Command.flags,
            nsid=FabricsType.CONNECT,
            command_id=None,
            sgl=None,
        )

    @classmethod
    def from_command(cls, command: Command) -> ConnectCommand:
        """The arguments of a Connect that was received."""
        return cls.unpack(command.pack())


def _pack_uuid(value: uuid.UUID) -> bytes:
    if not isinstance(value, uuid.UUID):
        raise TypeError(f"expected a UUID, not {type(value).__name__}")
    return value.bytes


class ConnectData(Record, size=1024, byte_order="little"):
    """Who connects to what.

    Attributes:
        controller_id: 0xFFFF asks for a new controller; an I/O queue names its admin queue's.
    """

    host_id: uuid.UUID = converted(
        0,
        16,
        decode=lambda data: uuid.UUID(bytes=data),
        encode=_pack_uuid,
        default=uuid.UUID(int=0),
    )
    controller_id: int = uint(16, 2, default=ANY_CONTROLLER)
    subsystem_nqn: str = text(256, 256)
    host_nqn: str = text(512, 256)


# The result of a refused Connect points at a byte of the command or, with bit 16, of its data.
_RESULTS = {
    "record_format": range(40, 42),
    "queue_id": range(42, 44),
    "sq_size": range(44, 46),
    "attributes": range(46, 47),
    "keep_alive_ms": range(48, 52),
    "host_id": range(_IN_DATA, _IN_DATA + 16),
    "controller_id": range(_IN_DATA + 16, _IN_DATA + 18),
    "subsystem_nqn": range(_IN_DATA + 256, _IN_DATA + 512),
    "host_nqn": range(_IN_DATA + 512, _IN_DATA + 768),
}


def field_at_fault(result: int) -> str | None:
    """The field of `ConnectCommand` or `ConnectData` that a refusal's result points at, if any."""
    pointer = result & (_IN_DATA | 0xFFFF)
    return next((name for name, span in _RESULTS.items() if pointer in span), None)


def result_blaming(field: str) -> int:
    """The result with which a target refuses a Connect because of `field`."""
    return _RESULTS[field].start


def connected_controller_id(result: int) -> int:
    """The controller that the result of a successful Connect names."""
    return result & 0xFFFF


def needs_authentication(result: int) -> bool:
    """Whether the result of a successful Connect demands authentication before anything else."""
    return bool(result & (AUTHENTICATE | AUTHENTICATE_AND_SECURE))

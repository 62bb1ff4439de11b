"""A controller's properties, which stand in on a fabric for the registers of a PCIe device."""

from __future__ import annotations

from typing import NamedTuple

from rdmapy._base.enums import OpenIntEnum
from rdmapy._base.records import flag, uint
from rdmapy.nvme.wire.command import Command, checked
from rdmapy.nvme.wire.opcodes import AdminOpcode, FabricsType
from rdmapy.nvme.wire.snapshot import Register

SHUTDOWN_NORMAL = 1
SHUTDOWN_ABRUPT = 2
SHUTDOWN_COMPLETE = 2

_SIZES = {0: 4, 1: 8}


class Property(OpenIntEnum):
    """The offsets of the properties."""

    CAPABILITIES = 0x00
    VERSION = 0x08
    CONFIGURATION = 0x14
    STATUS = 0x1C
    SUBSYSTEM_RESET = 0x20
    READY_TIMEOUTS = 0x68


class Capabilities(Register, size=8):
    """CAP. The fields have the specification's names; the properties are in plain units."""

    mqes: int = uint(0, 2)
    cqr: bool = flag(2, bit=0)
    ams: int = uint(2, 1, bits=(2, 1))
    to: int = uint(3, 1)
    nssrs: bool = flag(4, bit=4)
    css: int = uint(4, 2, bits=(12, 5), default=1)
    mpsmin: int = uint(6, 1, bits=(3, 0))
    mpsmax: int = uint(6, 1, bits=(7, 4))
    crms: int = uint(7, 1, bits=(4, 3))

    @property
    def max_queue_depth(self) -> int:
        """The most entries that an I/O queue may have."""
        return self.mqes + 1

    @property
    def ready_timeout(self) -> float:
        """The seconds that enabling or disabling the controller may take."""
        return self.to / 2

    @property
    def min_page_size(self) -> int:
        """The bytes in the smallest memory page, which is the unit of the transfer limit."""
        return 4096 << self.mpsmin


class ReadyTimeouts(Register, size=4):
    """CRTO, in half seconds. A controller has it if `Capabilities.crms` is not 0."""

    with_media: int = uint(0, 2)
    without_media: int = uint(2, 2)


class Configuration(Register, size=4):
    """CC. The defaults are those of the NVM command set.

    Attributes:
        command_set: 0 for NVM, 6 for all that are supported, 7 for admin commands only.
        page_shift: the page size is `4096 << page_shift`.
        shutdown: 1 asks for a normal shutdown and 2 for an abrupt one.
        sq_entry_shift: log2 of the size of a command.
        cq_entry_shift: log2 of the size of a completion.
    """

    enable: bool = flag(0, bit=0)
    command_set: int = uint(0, 1, bits=(6, 4))
    page_shift: int = uint(0, 2, bits=(10, 7))
    arbitration: int = uint(1, 1, bits=(5, 3))
    shutdown: int = uint(1, 1, bits=(7, 6))
    sq_entry_shift: int = uint(2, 1, bits=(3, 0), default=6)
    cq_entry_shift: int = uint(2, 1, bits=(7, 4), default=4)
    ready_without_media: bool = flag(3, bit=0)


class ControllerStatus(Register, size=4):
    """CSTS. `shutdown` is 1 while a shutdown is under way and 2 once it is complete."""

    ready: bool = flag(0, bit=0)
    fatal: bool = flag(0, bit=1)
    shutdown: int = uint(0, 1, bits=(3, 2))
    subsystem_was_reset: bool = flag(0, bit=4)
    paused: bool = flag(0, bit=5)


class Version(Register, size=4):
    """VS: the version of the specification that a controller follows. Prints as "1.3.0"."""

    major: int = uint(2, 2)
    minor: int = uint(1, 1)
    tertiary: int = uint(0, 1)

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}.{self.tertiary}"


class PropertyRequest(NamedTuple):
    """The arguments of a Property Get or Set. `size` is None for a reserved size code."""

    offset: Property
    size: int | None
    value: int


def property_size(offset: int) -> int:
    """The bytes in the property at `offset`."""
    return 8 if offset == Property.CAPABILITIES else 4


def get_property(offset: int, *, size: int | None = None) -> Command:
    """Property Get, of the property's own size unless told. The value comes as the result."""
    return _property_command(FabricsType.PROPERTY_GET, offset, 0, size)


def set_property(offset: int, value: int, *, size: int | None = None) -> Command:
    """Property Set, of the property's own size unless told."""
    return _property_command(FabricsType.PROPERTY_SET, offset, value, size)


def parse_property(command: Command) -> PropertyRequest:
    """What a Property Get or Set asks for."""
    size = _SIZES.get(command.cdw10 & 0b111)
    value = command.cdw13 << 32 | command.cdw12 if size == 8 else command.cdw12
    return PropertyRequest(Property(command.cdw11), size, value)


def _property_command(kind: FabricsType, offset: int, value: int, size: int | None) -> Command:
    if size is None:
        size = property_size(offset)
    if size not in (4, 8):
        raise ValueError(f"a property's size is 4 or 8 bytes, not {size!r}")
    value = checked("value", value, 0, (1 << 8 * size) - 1)
    return Command(
        opcode=AdminOpcode.FABRICS,
        nsid=kind,
        cdw10=size // 8,
        cdw11=checked("offset", offset, 0, 0xFFFF_FFFF),
        cdw12=value & 0xFFFF_FFFF,
        cdw13=value >> 32,
    )

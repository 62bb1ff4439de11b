"""What Identify returns about a controller and about a namespace.

Numeric fields have the specification's names and units, as nvme-cli prints them.
"""

from __future__ import annotations

from rdmapy._base.records import Record, converted, nested, octets, text, uint
from rdmapy.errors import ProtocolError
from rdmapy.nvme.wire.properties import Capabilities, Version
from rdmapy.nvme.wire.snapshot import Snapshot, trimmed_text

IDENTIFY_SIZE = 4096

CMIC_MULTIPLE_PORTS = 1 << 0
CMIC_MULTIPLE_CONTROLLERS = 1 << 1
CMIC_ANA = 1 << 3
CNTRLTYPE_IO = 1
CNTRLTYPE_DISCOVERY = 2
CTRATT_128_BIT_HOST_ID = 1 << 0
CTRATT_TRAFFIC_KEEPS_ALIVE = 1 << 6
CTRATT_EXTENDED_FORMATS = 1 << 15
DLFEAT_WRITE_ZEROES_DEALLOCATES = 1 << 3
FLBAS_METADATA_IN_BLOCK = 1 << 4
FUSES_COMPARE_AND_WRITE = 1 << 0
LPA_EFFECTS = 1 << 1
LPA_OFFSETS = 1 << 2
NMIC_SHARED = 1 << 0
NSATTR_WRITE_PROTECTED = 1 << 0
OACS_FORMAT = 1 << 1
OACS_NAMESPACE_MANAGEMENT = 1 << 3
OCFS_FORMAT_0 = 1 << 0
ONCS_COMPARE = 1 << 0
ONCS_DATASET_MANAGEMENT = 1 << 2
ONCS_WRITE_ZEROES = 1 << 3
ONCS_RESERVATIONS = 1 << 5
ONCS_VERIFY = 1 << 7
ONCS_COPY = 1 << 8
SGLS_SUPPORTED = 1 << 0
SGLS_KEYED = 1 << 2
SGLS_IN_CAPSULE = 1 << 20
VWC_PRESENT = 1 << 0

_CAPSULE_UNIT = 16
_COMMAND_UNITS = 4
_KAS_UNIT_MS = 100
# From 512 bytes to the largest block that a keyed SGL's 24-bit length can carry.
_BLOCK_SHIFTS = range(9, 24)


class ControllerInfo(Snapshot, size=IDENTIFY_SIZE):
    """Identify Controller. Numbers have the specification's names and units; `raw` has the rest.

    The defaults pass the checks that Linux makes of a controller, given `controller_id` and
    `subsystem_nqn`.
    """

    vid: int = uint(0, 2)
    ssvid: int = uint(2, 2)
    serial: str = text(4, 20, pad=b" ")
    model: str = text(24, 40, pad=b" ")
    firmware: str = text(64, 8, pad=b" ")
    rab: int = uint(72, 1)
    ieee: int = uint(73, 3)
    cmic: int = uint(76, 1)
    mdts: int = uint(77, 1)
    controller_id: int = uint(78, 2)
    version: Version = nested(Version, 80)
    rtd3r: int = uint(84, 4)
    rtd3e: int = uint(88, 4)
    oaes: int = uint(92, 4)
    ctratt: int = uint(96, 4)
    cntrltype: int = uint(111, 1, default=CNTRLTYPE_IO)
    fguid: bytes = octets(112, 16)
    crdt1: int = uint(128, 2)
    crdt2: int = uint(130, 2)
    crdt3: int = uint(132, 2)
    oacs: int = uint(256, 2)
    acl: int = uint(258, 1)
    aerl: int = uint(259, 1)
    frmw: int = uint(260, 1)
    lpa: int = uint(261, 1)
    elpe: int = uint(262, 1)
    npss: int = uint(263, 1)
    apsta: int = uint(265, 1)
    wctemp: int = uint(266, 2)
    cctemp: int = uint(268, 2)
    tnvmcap: int = uint(280, 16)
    unvmcap: int = uint(296, 16)
    kas: int = uint(320, 2, default=10)
    sanicap: int = uint(328, 4)
    anatt: int = uint(342, 1)
    anacap: int = uint(343, 1)
    anagrpmax: int = uint(344, 4)
    nanagrpid: int = uint(348, 4)
    cqt: int = uint(386, 2)
    sqes: int = uint(512, 1, default=0x66)
    cqes: int = uint(513, 1, default=0x44)
    maxcmd: int = uint(514, 2, default=128)
    nn: int = uint(516, 4)
    oncs: int = uint(520, 2)
    fuses: int = uint(522, 2)
    fna: int = uint(524, 1)
    vwc: int = uint(525, 1)
    awun: int = uint(526, 2)
    awupf: int = uint(528, 2)
    nwpc: int = uint(531, 1)
    acwu: int = uint(532, 2)
    ocfs: int = uint(534, 2)
    sgls: int = uint(536, 4, default=SGLS_SUPPORTED | SGLS_KEYED)
    mnan: int = uint(540, 4)
    subsystem_nqn: str = trimmed_text(768, 256)
    ioccsz: int = uint(1792, 4, default=_COMMAND_UNITS)
    iorcsz: int = uint(1796, 4, default=1)
    icdoff: int = uint(1800, 2)
    fcatt: int = uint(1802, 1)
    msdbd: int = uint(1803, 1, default=1)
    ofcs: int = uint(1804, 2)
    dctype: int = uint(1806, 1)

    @property
    def in_capsule_size(self) -> int:
        """The most bytes of data that may travel with a command on an I/O queue."""
        if not self.sgls & SGLS_IN_CAPSULE:
            return 0
        return max(self.ioccsz - _COMMAND_UNITS - self.icdoff, 0) * _CAPSULE_UNIT


def capsule_units(in_capsule_size: int) -> int:
    """The `ioccsz` of a controller that takes `in_capsule_size` bytes with a command."""
    return _COMMAND_UNITS + in_capsule_size // _CAPSULE_UNIT


def keep_alive_in_force(milliseconds: int, kas: int) -> int:
    """A controller rounds the time that it is given up to its granularity."""
    step = kas * _KAS_UNIT_MS or 1
    return -(-milliseconds // step) * step


def transfer_limit(info: ControllerInfo, capabilities: Capabilities, *, ceiling: int) -> int:
    """The most bytes in one command: the controller's limit, if it has one below `ceiling`."""
    return min(capabilities.min_page_size << info.mdts, ceiling) if info.mdts else ceiling


def check_io_controller(info: ControllerInfo) -> None:
    """Raise ProtocolError unless I/O queues can work. Discovery controllers leave these 0."""
    if info.ioccsz < _COMMAND_UNITS:
        raise ProtocolError(f"the controller reports IOCCSZ {info.ioccsz}; a command alone needs 4")
    if not info.iorcsz:
        raise ProtocolError("the controller reports IORCSZ 0; a completion needs 1")


class LBAFormat(Record, size=4, byte_order="little"):
    """Blocks of `2 ** lbads` bytes with `ms` bytes of metadata. `rp` 0 performs best."""

    ms: int = uint(0, 2)
    lbads: int = uint(2, 1)
    rp: int = uint(3, 1, bits=(1, 0))


def _unpack_formats(data: bytes) -> tuple[LBAFormat, ...]:
    used = len(data.rstrip(b"\0"))
    return tuple(LBAFormat.unpack(data[start:]) for start in range(0, used, LBAFormat.SIZE))


def _pack_formats(formats: tuple[LBAFormat, ...]) -> bytes:
    if not all(isinstance(each, LBAFormat) for each in formats):
        raise TypeError("expected a tuple of LBAFormat")
    return b"".join(each.pack() for each in formats)


class NamespaceInfo(Snapshot, size=IDENTIFY_SIZE):
    """Identify Namespace. Numbers have the specification's names and units; `raw` has the rest.

    The defaults, all zero, are how a controller describes an inactive namespace.
    """

    nsze: int = uint(0, 8)
    ncap: int = uint(8, 8)
    nuse: int = uint(16, 8)
    nsfeat: int = uint(24, 1)
    nlbaf: int = uint(25, 1)
    flbas: int = uint(26, 1)
    mc: int = uint(27, 1)
    dpc: int = uint(28, 1)
    dps: int = uint(29, 1)
    nmic: int = uint(30, 1)
    rescap: int = uint(31, 1)
    fpi: int = uint(32, 1)
    dlfeat: int = uint(33, 1)
    nawun: int = uint(34, 2)
    nawupf: int = uint(36, 2)
    nacwu: int = uint(38, 2)
    nabsn: int = uint(40, 2)
    nabo: int = uint(42, 2)
    nabspf: int = uint(44, 2)
    noiob: int = uint(46, 2)
    nvmcap: int = uint(48, 16)
    npwg: int = uint(64, 2)
    npwa: int = uint(66, 2)
    npdg: int = uint(68, 2)
    npda: int = uint(70, 2)
    nows: int = uint(72, 2)
    mssrl: int = uint(74, 2)
    mcl: int = uint(76, 4)
    msrc: int = uint(80, 1)
    anagrpid: int = uint(92, 4)
    nsattr: int = uint(99, 1)
    nvmsetid: int = uint(100, 2)
    endgid: int = uint(102, 2)
    nguid: bytes = octets(104, 16)
    eui64: bytes = octets(120, 8)
    lba_formats: tuple[LBAFormat, ...] = converted(
        128, 256, decode=_unpack_formats, encode=_pack_formats, default=()
    )

    @property
    def active(self) -> bool:
        """Whether the namespace exists and is attached to this controller."""
        return self.ncap != 0


def format_index(info: NamespaceInfo) -> int:
    high = info.flbas >> 5 & 0b11 if info.nlbaf >= 16 else 0
    return high << 4 | info.flbas & 0xF


def format_in_use(info: NamespaceInfo) -> LBAFormat:
    """The format of an active namespace, whose blocks are `1 << format.lbads` bytes.

    Raises:
        ProtocolError: it names a format that it does not list, or an impossible block size.
    """
    index = format_index(info)
    if index > info.nlbaf or index >= len(info.lba_formats):
        raise ProtocolError(f"the namespace uses LBA format {index}, which it does not list")
    chosen = info.lba_formats[index]
    if chosen.lbads not in _BLOCK_SHIFTS:
        raise ProtocolError(
            f"the namespace reports blocks of 2**{chosen.lbads} bytes, not of 512 bytes to 8 MiB"
        )
    return chosen


class NVMLimits(Snapshot, size=IDENTIFY_SIZE):
    """Identify Controller for the NVM command set (CNS 6). A limit of 0 is no limit.

    Attributes:
        wzsl: the largest Write Zeroes, in the units of `mdts`; `vsl` and `wusl` likewise.
        dmrl: the most ranges in a Dataset Management.
        dmrsl: the most blocks in one range.
        dmsl: the most blocks in all of them.
    """

    vsl: int = uint(0, 1)
    wzsl: int = uint(1, 1)
    wusl: int = uint(2, 1)
    dmrl: int = uint(3, 1)
    dmrsl: int = uint(4, 4)
    dmsl: int = uint(8, 8)

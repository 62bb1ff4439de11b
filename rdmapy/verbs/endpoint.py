"""What one queue pair tells another, so that the two can connect without the CM."""

from __future__ import annotations

import dataclasses
import struct
from ipaddress import IPv6Address

from rdmapy._base.checks import BytesLike, instance, unsigned
from rdmapy.errors import FormatError
from rdmapy.verbs.enums import GidType, QPType
from rdmapy.verbs.path import Path
from rdmapy.verbs.remote import unpack_versioned

_MAGIC, _VERSION = b"EP", 1
_PACKED = struct.Struct(">2sBBIIIHHBB2xQQ")
_WIDTHS = {
    "qp_number": 24, "psn": 24, "qkey": 32, "lid": 16, "mtu": 16, "read_depth": 8, "gid_type": 8,
}  # fmt: skip
MTUS = (256, 512, 1024, 2048, 4096)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Endpoint:
    """A queue pair as its peer needs to know it. `lid` is 0 on RoCE, and `qkey` is for UD.

    `psn` is the first sequence number that it sends, and `read_depth` the reads and atomics that
    it serves at once.
    """

    type: QPType
    qp_number: int
    psn: int
    gid: IPv6Address
    gid_type: GidType = GidType.ROCE_V2
    lid: int = 0
    mtu: int = 1024
    read_depth: int = 1
    qkey: int = 0

    def __post_init__(self) -> None:
        for name, bits in _WIDTHS.items():
            object.__setattr__(self, name, unsigned(name, getattr(self, name), bits))
        instance("gid", self.gid, IPv6Address)
        object.__setattr__(self, "gid_type", GidType(self.gid_type))
        object.__setattr__(self, "type", QPType(self.type))
        if self.mtu not in MTUS:
            raise ValueError(f"mtu must be one of {MTUS}, not {self.mtu}")

    @property
    def path(self) -> Path:
        """The way to its port, for an address handle."""
        return Path(gid=self.gid, lid=self.lid)

    def pack(self) -> bytes:
        """40 bytes for any side channel, beginning with "EP" and the version, 1."""
        return _PACKED.pack(
            _MAGIC, _VERSION, self.type, self.qp_number, self.psn, self.qkey, self.lid, self.mtu,
            self.read_depth, self.gid_type, *divmod(int(self.gid), 1 << 64),
        )  # fmt: skip

    @classmethod
    def unpack(cls, data: BytesLike) -> Endpoint:
        """The reverse of `pack`. Zeros may follow, as they do in private data.

        Raises:
            FormatError: `data` is not a packed endpoint.
        """
        kind, number, psn, qkey, lid, mtu, depth, gid_type, high, low = unpack_versioned(
            "endpoint", data, _PACKED, _MAGIC, _VERSION
        )
        try:
            return cls(
                type=QPType(kind),
                qp_number=number,
                psn=psn,
                gid=IPv6Address(high << 64 | low),
                gid_type=GidType(gid_type),
                lid=lid,
                mtu=mtu,
                read_depth=depth,
                qkey=qkey,
            )
        except ValueError as error:
            raise FormatError(f"not a valid endpoint: {error}") from None

"""An integer enumeration that keeps numbers it has no name for."""

from __future__ import annotations

import enum


class OpenIntEnum(enum.IntEnum):
    """Peers and drivers may be newer than we are, so any integer is a valid member."""

    @classmethod
    def _missing_(cls, value: object) -> OpenIntEnum | None:
        if not isinstance(value, int):
            return None
        # Not cached: a peer must not be able to grow a table of ours.
        member = int.__new__(cls, value)
        member._name_ = f"UNKNOWN_{value}"
        member._value_ = value
        return member

    # Python 3.10 prints the name and later versions the number.
    __str__ = int.__repr__

    def __format__(self, specification: str) -> str:
        return format(int(self), specification)

    def __reduce_ex__(self, protocol: object) -> tuple[type[OpenIntEnum], tuple[int]]:
        return type(self), (int(self),)

    @property
    def text(self) -> str:
        """The name as words for a message, such as "invalid service ID"."""
        return " ".join(w if w in _ACRONYMS else w.lower() for w in self.name.split("_"))


_ACRONYMS = frozenset({
    "CM", "CQ", "EEC", "GID", "ID", "IRD", "LBA", "LID", "MTU", "ORD", "QP", "RDC", "RDMA", "RNR",
    "RQ", "SGL", "SL", "SQ", "SRQ",
})  # fmt: skip

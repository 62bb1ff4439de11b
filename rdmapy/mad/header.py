"""The management datagram, which carries every other message in this package."""

from __future__ import annotations

from rdmapy._base.records import Record, octets, uint


class Mad(Record, size=256):
    """A management datagram: the 24-byte common header and 232 bytes of `data`.

    Shorter `data` is padded with zeros on the wire, and unpacking keeps the padding. The top bit
    of `method` marks a response: Get (0x01) is answered by GetResp (0x81).
    """

    base_version: int = uint(0, 1, default=1)
    mgmt_class: int = uint(1, 1)
    class_version: int = uint(2, 1)
    method: int = uint(3, 1)
    status: int = uint(4, 2)
    class_specific: int = uint(6, 2)
    transaction_id: int = uint(8, 8)
    attribute_id: int = uint(16, 2)
    attribute_modifier: int = uint(20, 4)
    data: bytes = octets(24, 232)

    @property
    def is_response(self) -> bool:
        """Whether `method` has the response bit."""
        return bool(self.method & 0x80)

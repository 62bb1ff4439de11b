"""The connection manager's messages, apart from REJ. Offsets count from the start of `Mad.data`.

In every message "local" means its sender. A timeout code t stands for 4.096 microseconds times
2**t, and an MTU code n for 128 << n bytes.
"""

from __future__ import annotations

from ipaddress import IPv6Address
from typing import TYPE_CHECKING, Any, ClassVar

from rdmapy._base.enums import OpenIntEnum
from rdmapy._base.records import Record, enumerated, flag, nested, octets, scattered, uint
from rdmapy.errors import FormatError
from rdmapy.mad.addressing import IPHeader, gid, port_of
from rdmapy.mad.header import Mad

if TYPE_CHECKING:
    from typing_extensions import Self

CM_CLASS = 0x07
_CM_CLASS_VERSION = 2
METHOD_SEND = 0x03

MESSAGE_TYPES: dict[int, type[CMMessage]] = {}


class MessageKind(OpenIntEnum):
    """Which message a `Rej` rejects or an `Mra` acknowledges."""

    REQ = 0
    REP = 1
    OTHER = 2


class SidrStatus(OpenIntEnum):
    """The answer to a datagram service look-up. An unknown number is kept."""

    SUCCESS = 0
    UNSUPPORTED_SERVICE_ID = 1
    REJECTED = 2
    NO_QP = 3
    REDIRECT = 4
    UNSUPPORTED_VERSION = 5


class CMMessage(Record, size=232):
    """The base of all connection manager messages: the 232 bytes in `Mad.data`."""

    ATTRIBUTE_ID: ClassVar[int]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "ATTRIBUTE_ID" in vars(cls):
            MESSAGE_TYPES.setdefault(cls.ATTRIBUTE_ID, cls)

    def to_mad(self, *, transaction_id: int = 0, attribute_modifier: int = 0) -> Mad:
        """This message in a MAD. An answer, a `Rej` included, repeats the `transaction_id`."""
        return Mad(
            mgmt_class=CM_CLASS,
            class_version=_CM_CLASS_VERSION,
            method=METHOD_SEND,
            transaction_id=transaction_id,
            attribute_id=self.ATTRIBUTE_ID,
            attribute_modifier=attribute_modifier,
            data=self.pack(),
        )

    @classmethod
    def from_mad(cls, mad: Mad) -> Self:
        """The message in `mad`. `CMMessage.from_mad` takes any, `Rej.from_mad` only a REJ.

        Raises:
            FormatError: `mad` holds something else.
        """
        if mad.mgmt_class != CM_CLASS:
            raise FormatError(f"management class {mad.mgmt_class:#04x} is not the CM's (0x07)")
        kind = MESSAGE_TYPES.get(mad.attribute_id)
        if kind is None:
            raise FormatError(f"attribute {mad.attribute_id:#06x} is not a known CM message")
        if not issubclass(kind, cls):
            raise FormatError(f"the MAD holds a {kind.__name__}, not a {cls.__name__}")
        return kind.unpack(bytes(mad.data).ljust(kind.SIZE, b"\0"))


class _ServiceRequest:
    """What librdmacm packs into the service ID and private data of both kinds of request."""

    if TYPE_CHECKING:
        service_id: int
        private_data: bytes

    @property
    def port(self) -> int | None:
        """The destination port, or None if the service ID does not hold one."""
        return port_of(self.service_id)

    @property
    def ip_header(self) -> IPHeader | None:
        """The addresses at the start of `private_data`, or None if it has none."""
        if self.port is None:
            return None
        try:
            return IPHeader.unpack(self.private_data)
        except FormatError:
            return None  # AF_IB has ports, but no header

    @property
    def consumer_data(self) -> bytes:
        """The private data that the application gave: what follows the IP header, if any."""
        return self.private_data[IPHeader.SIZE :] if self.ip_header else self.private_data


class CMPath(Record, size=44):
    """The primary or alternate path in a `Req`."""

    local_lid: int = uint(0, 2)
    remote_lid: int = uint(2, 2)
    local_gid: IPv6Address = gid(4)
    remote_gid: IPv6Address = gid(20)
    flow_label: int = uint(36, 4, bits=(31, 12))
    packet_rate: int = uint(39, 1, bits=(5, 0))
    traffic_class: int = uint(40, 1)
    hop_limit: int = uint(41, 1)
    sl: int = uint(42, 1, bits=(7, 4))
    subnet_local: bool = flag(42, bit=3)
    local_ack_timeout: int = uint(43, 1, bits=(7, 3))


class Req(CMMessage, _ServiceRequest):
    """REQ: a client asks for a connection. `transport_type` is 0 for RC, 1 for UC, 3 for XRC."""

    ATTRIBUTE_ID = 0x10

    local_comm_id: int = uint(0, 4)
    vendor_id: int = uint(5, 3)
    service_id: int = uint(8, 8)
    local_ca_guid: int = uint(16, 8)
    local_qkey: int = uint(28, 4)
    local_qpn: int = uint(32, 3)
    responder_resources: int = uint(35, 1)
    local_eecn: int = uint(36, 3)
    initiator_depth: int = uint(39, 1)
    remote_eecn: int = uint(40, 3)
    remote_cm_response_timeout: int = uint(43, 1, bits=(7, 3))
    transport_type: int = uint(43, 1, bits=(2, 1))
    flow_control: bool = flag(43, bit=0)
    starting_psn: int = uint(44, 3)
    local_cm_response_timeout: int = uint(47, 1, bits=(7, 3))
    retry_count: int = uint(47, 1, bits=(2, 0))
    pkey: int = uint(48, 2)
    path_mtu_code: int = uint(50, 1, bits=(7, 4))
    rdc_exists: bool = flag(50, bit=3)
    rnr_retry_count: int = uint(50, 1, bits=(2, 0))
    max_cm_retries: int = uint(51, 1, bits=(7, 4))
    srq: bool = flag(51, bit=3)
    extended_transport_type: int = uint(51, 1, bits=(2, 0))
    primary_path: CMPath = nested(CMPath, 52)
    alternate_path: CMPath = nested(CMPath, 96)
    private_data: bytes = octets(140, 92)


class Addressed(CMMessage):
    """The two IDs that start every message about a connection after its REQ."""

    local_comm_id: int = uint(0, 4)
    remote_comm_id: int = uint(4, 4)


class Mra(Addressed):
    """MRA: a message has arrived, and its answer may take up to `service_timeout` longer."""

    ATTRIBUTE_ID = 0x11

    message_acknowledged: MessageKind = enumerated(MessageKind, 8, 1, bits=(7, 6))
    service_timeout: int = uint(9, 1, bits=(7, 3))
    private_data: bytes = octets(10, 222)


class Rep(Addressed):
    """REP: a server accepts. `failover` is 0 if it takes the alternate path as well."""

    ATTRIBUTE_ID = 0x13

    local_qkey: int = uint(8, 4)
    local_qpn: int = uint(12, 3)
    vendor_id: int = scattered(15, 19, 23)
    local_eecn: int = uint(16, 3)
    starting_psn: int = uint(20, 3)
    responder_resources: int = uint(24, 1)
    initiator_depth: int = uint(25, 1)
    target_ack_delay: int = uint(26, 1, bits=(7, 3))
    failover: int = uint(26, 1, bits=(2, 1))
    flow_control: bool = flag(26, bit=0)
    rnr_retry_count: int = uint(27, 1, bits=(7, 5))
    srq: bool = flag(27, bit=4)
    local_ca_guid: int = uint(28, 8)
    private_data: bytes = octets(36, 196)


class Rtu(Addressed):
    """RTU: the client confirms the reply, and the connection is ready to use."""

    ATTRIBUTE_ID = 0x14

    private_data: bytes = octets(8, 224)


class Dreq(Addressed):
    """DREQ: either side asks to disconnect."""

    ATTRIBUTE_ID = 0x15

    remote_qpn: int = uint(8, 3)
    private_data: bytes = octets(12, 220)


class Drep(Addressed):
    """DREP: the answer to a `Dreq`."""

    ATTRIBUTE_ID = 0x16

    private_data: bytes = octets(8, 224)


class SidrReq(CMMessage, _ServiceRequest):
    """SIDR_REQ: a client asks which datagram queue pair serves a service ID."""

    ATTRIBUTE_ID = 0x17

    request_id: int = uint(0, 4)
    pkey: int = uint(4, 2)
    service_id: int = uint(8, 8)
    private_data: bytes = octets(16, 216)


class SidrRep(CMMessage):
    """SIDR_REP: the queue pair that serves a service ID, or in `status` why there is none."""

    ATTRIBUTE_ID = 0x18

    request_id: int = uint(0, 4)
    status: SidrStatus = enumerated(SidrStatus, 4, 1)
    info_length: int = uint(5, 1)
    vendor_id: int = scattered(6, 7, 11)
    qpn: int = uint(8, 3)
    service_id: int = uint(12, 8)
    qkey: int = uint(20, 4)
    raw_info: bytes = octets(24, 72)
    private_data: bytes = octets(96, 136)

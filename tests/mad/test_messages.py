import contextlib
import dataclasses
from ipaddress import IPv4Address, IPv6Address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rdmapy import mad
from rdmapy.errors import FormatError
from tests.mad.packets import CAPTURES, MAD_AT, cm_frames

KINDS = [mad.Req, mad.Mra, mad.Rej, mad.Rep, mad.Rtu, mad.Dreq, mad.Drep, mad.SidrReq, mad.SidrRep]


def records(kind):
    """Any value of `kind` whose fields fill their space."""
    fields = {}
    for field in dataclasses.fields(kind):
        default, width = field.default, field.metadata["wire"].width
        if isinstance(default, bytes):
            fields[field.name] = st.binary(min_size=width // 8, max_size=width // 8)
        elif isinstance(default, mad.CMPath):
            fields[field.name] = records(mad.CMPath)
        else:
            fields[field.name] = st.integers(0, 2**width - 1).map(type(default))
    return st.builds(kind, **fields)


@pytest.mark.parametrize("kind", KINDS)
@given(data=st.data(), transaction_id=st.integers(0, 2**64 - 1))
def test_message_survives_the_wire(kind, data, transaction_id):
    message = data.draw(records(kind))
    arrived = mad.Mad.unpack(message.to_mad(transaction_id=transaction_id).pack())
    assert mad.CMMessage.from_mad(arrived) == message
    assert arrived.transaction_id == transaction_id


@given(records(mad.Mad))
def test_datagram_survives_the_wire(datagram):
    assert mad.Mad.unpack(datagram.pack()) == datagram


@given(st.binary(max_size=300) | st.binary(min_size=232, max_size=260))
def test_arbitrary_bytes_give_a_record_or_a_format_error(data):
    for kind in [*KINDS, mad.Mad, mad.CMPath, mad.IPHeader]:
        with contextlib.suppress(FormatError):
            record = kind.unpack(data)
            assert kind.unpack(record.pack()) == record
            for derived in "port", "ip_header", "consumer_data", "info":
                if hasattr(kind, derived):
                    getattr(record, derived)


@pytest.mark.parametrize("name", ["rejects.pcap", "loss.pcap"])
def test_kernel_messages_are_rebuilt_byte_for_byte(name):
    for frame in cm_frames(CAPTURES / name):
        wire = frame[MAD_AT : MAD_AT + 256]
        datagram = mad.Mad.unpack(wire)
        message = mad.CMMessage.from_mad(datagram)
        assert message.to_mad(transaction_id=datagram.transaction_id).pack() == wire


@pytest.mark.parametrize(
    ("message", "start"),
    [
        (mad.Mra(message_acknowledged=1, service_timeout=24), "00000000 00000000 40 c0"),
        (mad.Req(vendor_id=0xABCDEF), "00000000 00abcdef"),
        (
            mad.Req(primary_path=mad.CMPath(flow_label=0xABCDE, packet_rate=0x3F)),
            "00" * 88 + "abcde03f",
        ),
        (mad.Rep(vendor_id=0xABCDEF), "00" * 12 + "000000ab 000000cd 000000ef"),
        (
            mad.SidrReq(request_id=1, pkey=0x8002, service_id=3),
            "00000001 80020000" + "00" * 7 + "03",
        ),
        (
            mad.SidrRep(status=2, info_length=3, vendor_id=0xABCDEF, qpn=4, service_id=5, qkey=6),
            "00000000 0203abcd 000004ef 0000000000000005 00000006",
        ),
    ],
)
def test_fields_that_tshark_cannot_check_lie_in_their_places(message, start):
    assert message.pack() == bytes.fromhex(start).ljust(232, b"\0")


@pytest.mark.parametrize(
    ("datagram", "words"),
    [
        (mad.Mad(mgmt_class=3, attribute_id=0x12), "class 0x03 is not the CM's"),
        (mad.Mad(mgmt_class=7, attribute_id=0x99), "0x0099 is not a known CM message"),
        (mad.Req().to_mad(), "holds a Req, not a Rej"),
    ],
)
def test_wrong_datagram_is_named(datagram, words):
    with pytest.raises(FormatError, match=words):
        mad.Rej.from_mad(datagram)


def test_unknown_numbers_are_kept():
    reject = mad.Rej.unpack(mad.Rej(reason=999, message_rejected=3).pack())
    assert (reject.reason, reject.reason.name, reject.message_rejected) == (999, "UNKNOWN_999", 3)


def test_bad_gid_names_its_field():
    with pytest.raises(ValueError, match=r"primary_path: CMPath\.local_gid"):
        mad.Req(primary_path=mad.CMPath(local_gid="nonsense")).pack()


@pytest.mark.parametrize("version", [4, 6])
@given(data=st.data(), port=st.integers(0, 65535), source_port=st.integers(0, 65535))
def test_request_carries_addresses_and_ports(version, data, port, source_port):
    source, destination = (data.draw(st.ip_addresses(v=version)) for _ in range(2))
    header = mad.IPHeader(source=source, source_port=source_port, destination=destination)
    sent = mad.Req(service_id=mad.service_id(port), private_data=header.pack() + b"hello")
    request = mad.Req.unpack(sent.pack())
    assert (request.port, request.ip_header) == (port, header)
    assert request.consumer_data == b"hello".ljust(56, b"\0")


def test_service_id_is_the_port_space_and_the_port():
    assert mad.service_id(4420) == 0x01061144
    assert mad.SidrReq(service_id=mad.service_id(7174, port_space=0x0111)).port == 7174
    with pytest.raises(ValueError, match="port 65536"):
        mad.service_id(65536)


def test_native_service_has_no_port_and_no_header():
    request = mad.Req(service_id=0x0002C90300001234, private_data=b"\0\x40" + bytes(90))
    assert (request.port, request.ip_header, len(request.consumer_data)) == (None, None, 92)


def test_request_with_a_port_may_lack_a_header():
    request = mad.Req(service_id=mad.service_id(7, port_space=0x013F), private_data=b"x" * 92)
    assert (request.port, request.ip_header, request.consumer_data) == (7, None, b"x" * 92)


def test_header_refuses_mixed_families():
    header = mad.IPHeader(source=IPv4Address("192.0.2.1"), destination=IPv6Address("2001:db8::1"))
    with pytest.raises(ValueError, match="different address families"):
        header.pack()

"""Every MAD and CM field that tshark decodes must have the same value here."""

import dataclasses
import json
import operator
import random
from ipaddress import ip_address

from rdmapy import mad
from tests.mad.packets import CAPTURES, cm_frames, frames_of, pcap, run, with_mad

IDS = {"localcommid": "local_comm_id", "remotecommid": "remote_comm_id", "private": "private_data"}
SET_UP = {
    "": "local_comm_id",
    "localcaguid": "local_ca_guid",
    "localqkey": "local_qkey",
    "localqpn": "local_qpn",
    "localeecn": "local_eecn",
    "startpsn": "starting_psn",
    "initdepth": "initiator_depth",
    "e2eflowctrl": "flow_control",
    "rnrretrcount": "rnr_retry_count",
    "srq": "srq",
    "private": "private_data",
}
PATH = {
    "locallid": "local_lid",
    "remotelid": "remote_lid",
    "localgid": "local_gid",
    "remotegid": "remote_gid",
    "flowlabel": "flow_label",
    "pktrate": "packet_rate",
    "tfcclass": "traffic_class",
    "hoplim": "hop_limit",
    "sl": "sl",
    "subnetlocal": "subnet_local",
    "localacktout": "local_ack_timeout",
}
GROUPS = {
    "mad": {
        "baseversion": "base_version",
        "mgmtclass": "mgmt_class",
        "classversion": "class_version",
        "method": "method",
        "status": "status",
        "classspecific": "class_specific",
        "transactionid": "transaction_id",
        "attributeid": "attribute_id",
        "attributemodifier": "attribute_modifier",
        "data": "data",
    },
    "cm.req": {
        **SET_UP,
        "serviceid": "service_id",
        "serviceid.dport": "port",
        "responderres": "responder_resources",
        "remoteeecn": "remote_eecn",
        "remoteresptout": "remote_cm_response_timeout",
        "transpsvctype": "transport_type",
        "localresptout": "local_cm_response_timeout",
        "retrcount": "retry_count",
        "pkey": "pkey",
        "pppmtu": "path_mtu_code",
        "rdcexist": "rdc_exists",
        "maxcmretr": "max_cm_retries",
        "ext_transport": "extended_transport_type",
        **{f"prim_{theirs}": f"primary_path.{ours}" for theirs, ours in PATH.items()},
        **{f"alt_{theirs}": f"alternate_path.{ours}" for theirs, ours in PATH.items()},
        "prim_localgid_ipv4": "primary_path.local_gid",
        "prim_remotegid_ipv4": "primary_path.remote_gid",
        "ip_cm.ipv": "ip_header.source.version",
        "ip_cm.sport": "ip_header.source_port",
        **{f"ip_cm.sip{version}": "ip_header.source" for version in (4, 6)},
        **{f"ip_cm.dip{version}": "ip_header.destination" for version in (4, 6)},
        "ip_cm.private": "consumer_data",
        "remoteqpneecn": "remote_qpn",  # of a DREQ, in spite of its name
    },
    "cm.rep": {
        **SET_UP,
        "remotecommid": "remote_comm_id",
        "respres": "responder_resources",
        "tgtackdelay": "target_ack_delay",
        "failoveracc": "failover",
    },
    "cm.rej": {
        **IDS,
        "msgrej": "message_rejected",
        "rejinfolen": "info_length",
        "reason": "reason",
        "ari": "raw_info",
    },
    "cm.rtu": IDS,
    "cm.dreq": IDS,
    "cm.drsp": IDS,
}
OURS = {
    f"infiniband.{group}.{theirs}".rstrip("."): ours
    for group, fields in GROUPS.items()
    for theirs, ours in fields.items()
}
# Headings, constants, and parts of the service ID, which is compared whole.
NOT_FIELDS = (".mad", ".ip_cm", ".majv", ".minv", ".prefix", ".protocol")


def leaves(tree):
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from leaves(value)
        else:
            yield name, value


def parse_like(ours, text):
    if isinstance(ours, bytes):
        return bytes.fromhex(text.replace(":", ""))
    if isinstance(ours, int):
        return int(text, 0)
    return ip_address(bytes.fromhex(text.replace(":", "")) if text.count(":") == 15 else text)


def as_tshark_reads(name, ours, message):
    if name.endswith("gid_ipv4"):
        return ip_address(ours.packed[12:])
    # tshark 4.0 applies the masks for a 4-byte word to its first 3 bytes, and to its first byte.
    if name.endswith("flowlabel"):
        return ours >> 8
    if name.endswith("pktrate"):
        path = message.primary_path if "prim_" in name else message.alternate_path
        return path.flow_label >> 12 & 0x3F
    return ours


def compare_with_tshark(frames):
    """Returns the names of the fields that were compared."""
    compared = set()
    output = run("tshark", "-r-", "-Tjson", "-Yinfiniband.mad", data=pcap(frames))
    for packet in json.loads(output):
        fields = dict(leaves(packet["_source"]["layers"]))
        datagram = mad.Mad.unpack(frames[int(fields["frame.number"]) - 1][-260:])
        message = mad.CMMessage.from_mad(datagram)
        for name, text in fields.items():
            is_ours = name.startswith(("infiniband.mad", "infiniband.cm"))
            if is_ours and "reserved" not in name and not name.endswith(NOT_FIELDS):
                ours = operator.attrgetter(OURS[name])(datagram if ".mad." in name else message)
                allowed = ours, as_tshark_reads(name, ours, message)
                assert parse_like(ours, text) in allowed, (name, fields["frame.number"])
                compared.add(name)
    return compared


def test_lab_captures_agree_with_tshark():
    names = "rejects.pcap", "loss.pcap", "ipv6.pcap"
    frames = [frame for name in names for frame in frames_of(CAPTURES / name)]
    # tshark splits a request's private data whenever it has an IP header, as all of these do.
    assert OURS.keys() - compare_with_tshark(frames) <= {"infiniband.cm.req.private"}


def test_flow_label_is_the_one_that_the_kernel_derived_its_udp_port_from():
    frames = frames_of(CAPTURES / "ipv6.pcap")
    request, first_data_packet = frames[4], frames[7]
    label = mad.Req.from_mad(mad.Mad.unpack(request[-260:])).primary_path.flow_label
    assert int.from_bytes(first_data_packet[54:56], "big") == 0xC000 | (
        label & 0x3FFF ^ label >> 14
    )


def test_messages_with_random_bits_agree_with_tshark():
    # The kernel leaves many fields zero, where a wrong offset would go unnoticed.
    chance, carrier, frames = random.Random(1), cm_frames()[0], []
    for kind in [mad.Req, mad.Rep, mad.Rej, mad.Rtu, mad.Dreq, mad.Drep] * 12:
        datagram = dataclasses.replace(
            mad.Mad.unpack(chance.randbytes(256)),
            mgmt_class=7,
            attribute_id=kind.ATTRIBUTE_ID,
        )
        frames.append(with_mad(carrier, datagram))
    missed = OURS.keys() - compare_with_tshark(frames)
    # These need an IP service ID or an IPv6 packet, which the lab's captures have.
    elsewhere = "ip_cm", "dport", "prim_localgid", "prim_remotegid"
    assert [name for name in missed if not any(part in name for part in elsewhere)] == []

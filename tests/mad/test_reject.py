from ipaddress import IPv6Address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rdmapy import RejectReason, mad
from rdmapy.mad import CMState, Rej, RejectInfo
from tests.mad.packets import CAPTURES, read

GID = IPv6Address("fe80::1")
REDIRECT = RejectInfo(
    gid=GID, traffic_class=0x12, sl=3, flow_label=0x45678, lid=9, pkey=0x8001, qpn=1, qkey=0xAB
)


@pytest.mark.parametrize(
    ("reasons", "info", "wire"),
    [
        ([4], RejectInfo(guid=0x0102030405060708), "0102030405060708"),
        ([12, 18, 25], RejectInfo(gid=GID), GID.packed.hex()),
        ([13, 19], RejectInfo(lid=0x1234), "1234"),
        ([14, 20], RejectInfo(sl=5), "50"),
        ([15, 21], RejectInfo(traffic_class=0x6A), "6a"),
        ([16, 22], RejectInfo(hop_limit=64), "40"),
        ([17, 23], RejectInfo(packet_rate=3), "0c"),
        ([32, 33], RejectInfo(flow_label=0xABCDE), "abcde0"),
        ([26], RejectInfo(mtu=1024), "30"),
        (
            [24],
            REDIRECT,
            "00" * 8 + GID.packed.hex() + "1234567800098001 00000001 000000ab" + "00" * 32,
        ),
        ([28, 999], RejectInfo(data=b"\1\0"), "0100"),
        ([8, 12], RejectInfo(), ""),
    ],
)
def test_information_is_laid_out_as_its_reason_says(reasons, info, wire):
    for reason in reasons:
        packed = Rej.for_message(mad.Req(), reason, info=info).pack()
        assert packed[12 : 12 + (packed[9] >> 1)] == bytes.fromhex(wire)
        assert Rej.unpack(packed).info == info


@pytest.mark.parametrize(
    ("reason", "raw", "length"), [(25, b"\xfe\x80", 2), (26, b"\xf0", 1), (28, b"x" * 72, 127)]
)
def test_information_that_does_not_fit_its_reason_is_kept_as_bytes(reason, raw, length):
    reject = Rej.unpack(Rej(reason=reason, raw_info=raw, info_length=length).pack())
    assert reject.info == RejectInfo(data=raw)


@given(st.integers(0, 40), st.integers(0, 127), st.binary(min_size=72, max_size=72))
def test_any_information_can_be_read_and_sent_on(reason, length, raw):
    info = Rej(reason=reason, info_length=length, raw_info=raw).info
    if reason != RejectReason.TIMEOUT or length >= 8:
        assert Rej.for_message(mad.Req(), reason, info=info).info == info


@pytest.mark.parametrize(
    ("reason", "options", "words"),
    [
        (26, {"info": RejectInfo(lid=1)}, r"carries mtu or else data, not RejectInfo\(lid=1\)"),
        (8, {"info": RejectInfo(mtu=256)}, "carries only data"),
        (26, {"info": RejectInfo(mtu=1500)}, "1500 is not 256, 512"),
        (28, {"info": RejectInfo(data=bytes(73))}, "more than 72"),
        (28, {"private_data": bytes(149)}, "more than the 148"),
        (4, {}, "CA GUID"),
        (65536, {}, "reason: 65536 is not in the range"),
    ],
)
def test_reject_that_cannot_be_right_is_refused(reason, options, words):
    with pytest.raises(ValueError, match=words):
        Rej.for_message(mad.Req(), reason, **options)


SENDERS = {
    CMState.REQ_RCVD: (0, 0, 22),
    CMState.MRA_REQ_SENT: (0, 11, 22),
    CMState.REQ_SENT: (2, 11, 0),
    CMState.MRA_REQ_RCVD: (2, 11, 0),
    CMState.REP_SENT: (2, 11, 22),
    CMState.MRA_REP_RCVD: (2, 11, 22),
    CMState.REP_RCVD: (1, 11, 22),
    CMState.MRA_REP_SENT: (1, 11, 22),
}


@pytest.mark.parametrize("state", SENDERS)
def test_state_decides_the_message_rejected_and_the_ids(state):
    reject = Rej.for_state(state, 28, local_comm_id=11, remote_comm_id=22)
    assert (reject.message_rejected, reject.local_comm_id, reject.remote_comm_id) == SENDERS[state]


@pytest.mark.parametrize("state", [state for state in CMState if state not in SENDERS])
def test_other_states_cannot_reject(state):
    with pytest.raises(ValueError, match=f"in state {state.name}"):
        Rej.for_state(state, 28, local_comm_id=1)


def test_only_requests_and_replies_can_be_rejected():
    with pytest.raises(TypeError, match="not Rtu"):
        Rej.for_message(mad.Rtu(), 28)


def test_built_rejects_are_the_ones_that_the_kernel_sent():
    exchanges = read((CAPTURES / "rejects.pcap").read_bytes()).tracker.exchanges
    no_listener, refused_reply, gave_up, stale = (exchanges[index] for index in (0, 5, 10, 11))
    assert no_listener.reject == Rej.for_message(no_listener.request, 8)
    assert stale.reject == Rej.for_message(stale.request, 10)
    assert refused_reply.reject == Rej.for_message(refused_reply.reply, 28, private_data=b"no")
    assert gave_up.reject == Rej.for_state(
        CMState.MRA_REQ_RCVD,
        RejectReason.TIMEOUT,
        local_comm_id=gave_up.request.local_comm_id,
        info=RejectInfo(guid=gave_up.request.local_ca_guid),
    )
    server_gave_up = read((CAPTURES / "loss.pcap").read_bytes()).tracker.exchanges[3]
    assert server_gave_up.reject == Rej.for_state(
        CMState.REP_SENT,
        RejectReason.CONSUMER_DEFINED,
        local_comm_id=server_gave_up.reply.local_comm_id,
        remote_comm_id=server_gave_up.reply.remote_comm_id,
    )

import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rdmapy import mad
from rdmapy.mad import CMState, Outcome, Rej
from rdmapy.mad.report import describe, format_lines
from rdmapy.mad.tracker import MAX_SIGHTINGS

CLIENT_ID, SERVER_ID = 11, 22
CLIENT_GUID, SERVER_GUID = 0xC1, 0x5E
UP = {"local_comm_id": CLIENT_ID, "remote_comm_id": SERVER_ID}
DOWN = {"local_comm_id": SERVER_ID, "remote_comm_id": CLIENT_ID}


def up(message, client="client"):
    return message, client, "server"


def down(message, client="client"):
    return message, "server", client


def timed_out(guid, **ids):
    return Rej(reason=4, message_rejected=2, raw_info=guid.to_bytes(8, "big"), **ids)


def raw(attribute_id, ids):
    return dataclasses.replace(mad.Rtu(**ids).to_mad(), attribute_id=attribute_id)


REQ = up(mad.Req(local_comm_id=CLIENT_ID, local_ca_guid=CLIENT_GUID))
MRA_REQ = down(mad.Mra(message_acknowledged=0, **DOWN))
REP = down(mad.Rep(local_ca_guid=SERVER_GUID, **DOWN))
MRA_REP = up(mad.Mra(message_acknowledged=1, **UP))
RTU = up(mad.Rtu(**UP))
DREQ = up(mad.Dreq(**UP))
DREP = down(mad.Drep(**DOWN))
LAP = up(raw(0x19, UP))
APR = down(raw(0x1A, DOWN))
NO_LISTENER = down(Rej(reason=8, remote_comm_id=CLIENT_ID))


def send(tracker, step, transaction_id=7):
    message, source, destination = step
    if not isinstance(message, mad.Mad):
        message = message.to_mad(transaction_id=transaction_id)
    return tracker.observe(message, source=source, destination=destination)


def follow(*steps):
    tracker = mad.Tracker()
    for step in steps:
        send(tracker, step)
    return tracker


def only(*steps):
    (exchange,) = follow(*steps).exchanges
    return exchange


def states(exchange):
    return f"{exchange.client_state.name} {exchange.server_state.name}"


@pytest.mark.parametrize(
    ("steps", "expected", "outcome"),
    [
        ([REQ], "REQ_SENT REQ_RCVD", "unanswered"),
        ([REQ, MRA_REQ], "MRA_REQ_RCVD MRA_REQ_SENT", "pending"),
        ([REQ, MRA_REQ, REP], "REP_RCVD REP_SENT", "unconfirmed"),
        ([REQ, REP, MRA_REP], "MRA_REP_SENT MRA_REP_RCVD", "unconfirmed"),
        ([REQ, REP, MRA_REP, RTU], "ESTABLISHED ESTABLISHED", "established"),
        ([REQ, REP, RTU, DREQ], "DREQ_SENT DREQ_RCVD", "established"),
        ([REQ, REP, RTU, DREQ, DREP], "TIMEWAIT TIMEWAIT", "established"),
        ([REQ, REP, DREQ, DREP], "TIMEWAIT TIMEWAIT", "established"),
        ([REQ, REP, RTU, DREQ, down(mad.Dreq(**DOWN)), DREP], "TIMEWAIT TIMEWAIT", "established"),
    ],
)
def test_connection_moves_through_its_states(steps, expected, outcome):
    exchange = only(*steps)
    assert (states(exchange), exchange.outcome.value) == (expected, outcome)


@pytest.mark.parametrize(
    ("steps", "sender", "usual", "stale"),
    [
        ([REQ], down, "IDLE IDLE", "TIMEWAIT IDLE"),
        ([REQ, MRA_REQ], down, "IDLE IDLE", "TIMEWAIT IDLE"),
        ([REQ, REP], up, "IDLE IDLE", "IDLE TIMEWAIT"),
        ([REQ, REP, MRA_REP], up, "IDLE IDLE", "IDLE TIMEWAIT"),
        ([REQ, REP], down, "TIMEWAIT TIMEWAIT", "TIMEWAIT TIMEWAIT"),
        ([REQ, REP, MRA_REP], down, "TIMEWAIT TIMEWAIT", "TIMEWAIT TIMEWAIT"),
    ],
)
def test_reject_follows_the_state_table(steps, sender, usual, stale):
    for reason, expected in (28, usual), (10, stale):
        tracker = follow(*steps)
        (exchange,) = tracker.exchanges
        state = exchange.client_state if sender is up else exchange.server_state
        reject = Rej.for_state(state, reason, **(UP if sender is up else DOWN))
        assert send(tracker, sender(reject)) is exchange
        assert (states(exchange), exchange.outcome) == (expected, Outcome.REJECTED)
        assert (exchange.reject, exchange.rejected_by_client) == (reject, sender is up)


@pytest.mark.parametrize(
    ("steps", "heeded"),
    [([], True), ([DREQ], True), ([LAP], True), ([LAP, APR], False), ([DREQ, DREP], False)],
)
def test_late_reject_counts_unless_the_path_was_changed_or_the_connection_closed(steps, heeded):
    exchange = only(REQ, REP, RTU, *steps, down(Rej(message_rejected=2, **DOWN)))
    assert exchange.outcome is (Outcome.REJECTED if heeded else Outcome.ESTABLISHED)
    assert not heeded or exchange.client_state is CMState.TIMEWAIT


@pytest.mark.parametrize(
    ("steps", "reject", "paired"),
    [
        # By GUID and the sender's ID, whatever the remote ID and the information's length.
        ([REQ], up(timed_out(CLIENT_GUID, local_comm_id=CLIENT_ID, remote_comm_id=99)), True),
        ([REQ, REP], down(timed_out(SERVER_GUID, local_comm_id=SERVER_ID)), True),
        ([REQ, REP], up(timed_out(0xBAD, **UP)), False),
        ([REQ, REP], up(timed_out(CLIENT_GUID, local_comm_id=99, remote_comm_id=SERVER_ID)), False),
        # Of a request: by the receiver's ID alone, and only before a reply.
        ([REQ], down(Rej(local_comm_id=99, remote_comm_id=CLIENT_ID)), True),
        ([REQ, REP], down(Rej(**DOWN)), False),
        # Otherwise by both IDs.
        ([REQ, REP], up(Rej(message_rejected=1, **UP)), True),
        ([REQ, REP], up(Rej(message_rejected=1, local_comm_id=99, remote_comm_id=22)), False),
        ([REQ, REP], up(Rej(message_rejected=1, local_comm_id=11, remote_comm_id=99)), False),
        ([REQ, MRA_REQ], down(Rej(message_rejected=2, **DOWN)), False),
    ],
)
def test_reject_is_paired_by_the_kernels_rules(steps, reject, paired):
    tracker = follow(*steps)
    (exchange,) = tracker.exchanges
    assert send(tracker, reject) is (exchange if paired else None)
    assert (exchange.outcome is Outcome.REJECTED) == paired
    assert len(tracker.exchanges) == 1


def test_hosts_that_chose_the_same_id_are_kept_apart():
    tracker = follow(up(REQ[0], "a"), up(REQ[0], "b"), down(NO_LISTENER[0], "a"))
    outcomes = [(exchange.client, exchange.outcome.value) for exchange in tracker.exchanges]
    assert outcomes == [("a", "rejected"), ("b", "unanswered")]


def test_answer_to_another_address_of_the_client_is_paired_by_transaction():
    assert only(REQ, down(NO_LISTENER[0], "other port")).outcome is Outcome.REJECTED


def test_id_that_is_used_again_starts_a_new_attempt():
    tracker = follow(REQ, NO_LISTENER)
    for step in REQ, REP, RTU:
        send(tracker, step, transaction_id=8)
    assert [each.outcome.value for each in tracker.exchanges] == ["rejected", "established"]


def test_retransmissions_change_nothing():
    assert states(only(REQ, REQ, REP, REQ, REP, RTU, REP, RTU)) == "ESTABLISHED ESTABLISHED"
    assert states(only(REQ, NO_LISTENER, REQ, NO_LISTENER, REQ)) == "IDLE IDLE"


def test_answer_that_the_client_missed_gives_way_to_the_next():
    exchange = only(REQ, NO_LISTENER, REQ, REP, RTU)
    assert (exchange.outcome, exchange.reject) == (Outcome.ESTABLISHED, None)
    exchange = only(REQ, REP, REQ, NO_LISTENER)
    assert (exchange.reject.reason, exchange.reply) == (8, None)


def test_first_of_two_crossing_rejects_stands():
    exchange = only(REQ, NO_LISTENER, up(timed_out(CLIENT_GUID, local_comm_id=CLIENT_ID)), REP)
    assert (exchange.reject.reason, states(exchange)) == (8, "IDLE IDLE")


@pytest.mark.parametrize(
    "reject",
    [
        NO_LISTENER,
        up(Rej(message_rejected=1, **UP)),
        down(Rej(message_rejected=2, **DOWN)),
        up(timed_out(CLIENT_GUID, local_comm_id=CLIENT_ID)),
    ],
)
def test_reject_whose_request_was_missed_is_still_an_attempt(reject):
    exchange = only(reject, reject)
    assert (exchange.client, exchange.server, exchange.request) == ("client", "server", None)
    assert exchange.reject.reason == reject[0].reason


def test_request_that_comes_after_its_answer_joins_it():
    exchange = only(NO_LISTENER, REQ)
    assert (exchange.request.local_comm_id, exchange.outcome) == (CLIENT_ID, Outcome.REJECTED)


def test_other_datagrams_and_unknown_connections_are_passed_over():
    get = dataclasses.replace(REQ[0].to_mad(), method=0x01)
    assert (
        follow(up(mad.Mad(mgmt_class=3)), up(get), up(raw(1, UP)), RTU, DREQ, DREP).exchanges == ()
    )


@pytest.mark.parametrize(("status", "outcome"), [(0, "resolved"), (1, "unreachable")])
def test_lookup_ends_with_its_reply(status, outcome):
    ask = up(mad.SidrReq(request_id=5))
    assert states(only(ask)) == "SIDR_REQ_SENT SIDR_REQ_RCVD"
    exchange = only(ask, ask, down(mad.SidrRep(request_id=5, status=status)))
    assert (exchange.outcome.value, exchange.reply.status) == (outcome, status)


def test_babbling_peer_does_not_grow_an_exchange_for_ever():
    babble = [down(mad.Mra(private_data=b"%d" % number, **DOWN)) for number in range(200)]
    exchange = only(REQ, *babble, NO_LISTENER)
    assert (len(exchange._core.sightings), exchange.reject.reason) == (MAX_SIGHTINGS, 8)


@st.composite
def confusing_steps(draw):
    """So few IDs that messages keep hitting connections in the wrong state."""
    few = st.integers(0, 2)
    ids = draw(few).to_bytes(4, "big") + draw(few).to_bytes(4, "big")
    body = ids + bytes([draw(st.integers(0, 3)) << 6, 0, 0, draw(st.sampled_from([4, 10, 28]))])
    datagram = dataclasses.replace(
        REQ[0].to_mad(transaction_id=draw(few)), attribute_id=draw(st.integers(16, 27)), data=body
    )
    return draw(st.sampled_from([up, down]))(datagram)


@given(st.lists(confusing_steps(), min_size=20, max_size=40))
def test_any_sequence_of_messages_can_be_followed_and_described(steps):
    for exchange in follow(*steps).exchanges:
        assert (exchange.reject is not None) == (exchange.outcome is Outcome.REJECTED)
        described = describe(exchange, verbose=True, find_nvme_status=lambda *_: None)
        assert exchange.outcome.value in next(format_lines(described))

"""DH-HMAC-CHAP, message by message. Linux's host checks the arithmetic, in the lab."""

import dataclasses
import logging

import pytest

from rdmapy import nvme
from rdmapy.nvme import DHGroup, HashFunction, Secret, Status
from rdmapy.nvme.target import authentication
from rdmapy.nvme.wire import admin, auth, dhchap, ffdhe, nvm
from rdmapy.nvme.wire.auth import AuthFailureReason as Reason
from rdmapy.nvme.wire.connect import needs_authentication
from tests.support.on_bytes import ENABLE, HOST, Host, Queue
from tests.support.processes import wait_until

KEY, OWN = Secret.generate(transform=HashFunction.SHA384), Secret.generate()
SUBSYSTEM = "nqn.2026-12.test:scripted"


def finish(steps):
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


def send(queue, message):
    data = message if isinstance(message, bytes) else message.pack()
    assert queue.status(auth.send(len(data)), data) == Status.SUCCESS


def ask(queue, message):
    send(queue, message)
    return auth.unpack_message(queue.fetch(auth.receive(), auth.MAX_MESSAGE_SIZE))


def reply_to(challenge, secret=KEY, *, two_way=False, subsystem=SUBSYSTEM):
    """The reply, and the response that it expects."""
    keys = ffdhe.KeyPair(challenge.group)
    transaction = dhchap.Transaction(
        transaction_id=challenge.transaction_id,
        hash=challenge.hash,
        host_nqn=HOST,
        subsystem_nqn=subsystem,
        shared_secret=finish(keys.shared_secret(challenge.public_value)),
    )
    own, sequence = dhchap.new_challenge(challenge.hash) if two_way else (None, 0)
    reply = auth.AuthReply(
        transaction_id=challenge.transaction_id,
        response=transaction.host_response(secret, challenge.challenge, challenge.sequence),
        challenge=own,
        sequence=sequence,
        public_value=finish(keys.public_value()),
    )
    return reply, own and transaction.controller_response(OWN, own, sequence)


def log_in(queue, secret=KEY, **options):
    challenge = ask(queue, auth.AuthNegotiate(transaction_id=7))
    reply, expected = reply_to(challenge, secret, **options)
    assert ask(queue, reply).response == expected
    if expected:
        send(queue, auth.AuthSuccess2(transaction_id=7))
    return challenge


@pytest.fixture
def queue(target):
    """An admin queue that has yet to authenticate."""
    target.set_secrets(HOST, dhchap_secret=KEY, dhchap_controller_secret=OWN.reveal())
    queue = Queue(target, 0, target.ports[0])
    assert needs_authentication(queue.connect(subsystem_nqn=SUBSYSTEM, host_nqn=HOST).result)
    return queue


@pytest.mark.parametrize("two_way", [False, True])
@pytest.mark.parametrize(
    ("function", "group"), list(zip([*HashFunction] * 2, DHGroup, strict=True))
)
def test_each_hash_and_group_opens_the_queue(target, queue, function, group, two_way):
    secrets = {"dhchap_secret": KEY, "dhchap_controller_secret": OWN}
    target.set_secrets(HOST, **secrets, hash=function, dh_group=group)
    challenge = log_in(queue, two_way=two_way)
    assert (challenge.hash, challenge.group) == (function, group)
    assert queue.status(ENABLE) == Status.SUCCESS


def test_nothing_is_served_until_the_last_message(queue):
    def refused():
        statuses = {queue.status(command) for command in (ENABLE, admin.keep_alive())}
        return statuses == {Status.AUTHENTICATION_REQUIRED}

    assert refused()
    challenge = ask(queue, auth.AuthNegotiate(transaction_id=1))
    assert refused()
    ask(queue, reply_to(challenge, two_way=True)[0])
    assert refused()
    send(queue, auth.AuthSuccess2(transaction_id=1))
    assert not refused()


def test_each_io_queue_and_discovery_authenticate_too(target):
    target.set_secrets(HOST, dhchap_secret=KEY)
    host = Host(target, login=log_in)
    assert host.try_read() == Status.SUCCESS
    host.login = None
    unproven = host.open_queue(2)
    assert unproven.status(nvm.flush(1)) == Status.AUTHENTICATION_REQUIRED
    for half in nvm.fused(nvm.compare(1, 0, 1), nvm.write(1, 0, 1)):
        assert unproven.status(half, bytes(512)) != Status.SUCCESS

    def asks(**names):
        return needs_authentication(Queue(target, 0, host.port).connect(**names).result)

    discovery = nvme.DISCOVERY_NQN
    Host(target, subsystem=discovery, login=lambda queue: log_in(queue, subsystem=discovery))
    assert not asks(subsystem_nqn=SUBSYSTEM, host_nqn="nqn.2026-12.test:other")
    target.set_secrets(HOST, dhchap_secret=KEY, discovery=False)
    assert not asks(subsystem_nqn=discovery, host_nqn=HOST)
    target.set_secrets(HOST, dhchap_secret=None)
    assert not asks(subsystem_nqn=SUBSYSTEM, host_nqn=HOST)


def test_a_queue_works_while_it_authenticates_again_and_ends_if_that_fails(target):
    target.set_secrets(HOST, dhchap_secret=KEY)
    host = Host(target, login=log_in)
    target.set_secrets(HOST, dhchap_secret=OWN)
    log_in(host.io, OWN)
    challenge = ask(host.io, auth.AuthNegotiate(transaction_id=2))
    assert host.try_read() == Status.SUCCESS
    assert ask(host.io, reply_to(challenge, KEY)[0]).reason == Reason.FAILED
    assert host.io.link.ended or host.try_read() == Status.AUTHENTICATION_REQUIRED
    assert "authentication failed" in wait_until(lambda: host.io.link.ended)


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (auth.AuthNegotiate(transaction_id=1, hashes=(9,)), Reason.HASH_NOT_USABLE),
        (auth.AuthNegotiate(transaction_id=1, groups=()), Reason.GROUP_NOT_USABLE),
        (auth.AuthNegotiate(transaction_id=1, protocol=2), Reason.PROTOCOL_NOT_USABLE),
        (auth.AuthNegotiate(transaction_id=1, secure_channel=1), Reason.SECURE_CHANNEL_MISMATCH),
        (auth.AuthNegotiate(transaction_id=1).pack()[:20], Reason.INCORRECT_PAYLOAD),
        (auth.AuthSuccess2(transaction_id=0), Reason.INCORRECT_MESSAGE),
        (auth.AuthReply(transaction_id=0, response=bytes(32)), Reason.INCORRECT_MESSAGE),
        (b"\7" * 16, Reason.INCORRECT_MESSAGE),
    ],
)
def test_a_wrong_first_message_fails_with_its_reason(queue, message, reason):
    assert ask(queue, message).reason == reason


P = ffdhe.prime(DHGroup.FFDHE2048)
WRONG_REPLIES = {
    "response": (lambda c: {"response": bytes(32)}, Reason.FAILED),
    "no response": (lambda c: {"response": b"", "challenge": None}, Reason.INCORRECT_PAYLOAD),
    "transaction": (lambda c: {"transaction_id": 2}, Reason.INCORRECT_PAYLOAD),
    "sequence": (lambda c: {"sequence": 0}, Reason.INCORRECT_PAYLOAD),
    "our own challenge": (lambda c: {"challenge": c.challenge}, Reason.FAILED),
    "no value": (lambda c: {"public_value": b""}, Reason.INCORRECT_PAYLOAD),
    "one": (lambda c: {"public_value": (1).to_bytes(256, "big")}, Reason.INCORRECT_PAYLOAD),
    "p - 1": (lambda c: {"public_value": (P - 1).to_bytes(256, "big")}, Reason.INCORRECT_PAYLOAD),
}


@pytest.mark.parametrize(("change", "reason"), WRONG_REPLIES.values(), ids=WRONG_REPLIES)
def test_a_wrong_reply_fails_and_gets_no_second_try(queue, change, reason, monkeypatch):
    monkeypatch.setattr(authentication, "_SECONDS_AFTER_FAILURE", 1000)
    challenge = ask(queue, auth.AuthNegotiate(transaction_id=1, groups=(DHGroup.FFDHE2048,)))
    reply, _ = reply_to(challenge, two_way=True)
    failure = ask(queue, dataclasses.replace(reply, **change(challenge)))
    assert (failure.reason, failure.transaction_id) == (reason, 1)
    data = reply.pack()
    assert queue.status(auth.send(len(data)), data) == Status.COMMAND_SEQUENCE_ERROR
    assert queue.status(ENABLE) == Status.AUTHENTICATION_REQUIRED


def test_a_target_with_no_secret_of_its_own_fails_a_challenge(target, queue):
    target.set_secrets(HOST, dhchap_secret=KEY)
    challenge = ask(queue, auth.AuthNegotiate(transaction_id=1))
    assert ask(queue, reply_to(challenge, two_way=True)[0]).reason == Reason.FAILED


def test_commands_that_carry_no_proper_message_are_refused(queue):
    assert queue.status(auth.receive(), read=4096) == Status.COMMAND_SEQUENCE_ERROR
    assert queue.status(auth.send(5000), bytes(5000)) == Status.INVALID_FIELD
    other_protocol = dataclasses.replace(auth.send(72), cdw10=0)
    assert queue.status(other_protocol, bytes(72)) == Status.INVALID_FIELD
    send(queue, auth.AuthNegotiate(transaction_id=1))
    assert queue.status(auth.receive(16), read=16) == Status.INVALID_FIELD
    log_in(queue)


def test_a_host_that_never_authenticates_is_dropped(request, monkeypatch):
    monkeypatch.setattr(authentication, "_SECONDS_TO_AUTHENTICATE", 0.01)
    queue = request.getfixturevalue("queue")
    assert "did not authenticate" in wait_until(lambda: queue.link.ended)


def test_others_are_served_in_the_middle_of_the_arithmetic(target, host, monkeypatch):
    def slow(keys):
        while not served:
            yield
        return bytes(1024)

    served = []
    monkeypatch.setattr(ffdhe.KeyPair, "public_value", slow)
    target.set_secrets(HOST, dhchap_secret=KEY)
    data = auth.AuthNegotiate(transaction_id=1).pack()
    negotiation = host.io.submit(auth.send(len(data)), data)
    assert host.admin.status(admin.keep_alive()) == Status.SUCCESS
    assert not host.io.answered(negotiation)
    served.append(True)
    assert host.io.wait(negotiation).status == Status.SUCCESS


def test_a_rule_makes_any_message_wrong(target, queue):
    def wrong(seen, data):
        return dataclasses.replace(auth.unpack_message(data), response=b"?" * 32).pack()

    target.on(nvme.FabricsType.AUTHENTICATION_RECEIVE, skip=1).replace_data(wrong)
    challenge = ask(queue, auth.AuthNegotiate(transaction_id=1))
    assert ask(queue, reply_to(challenge, two_way=True)[0]).response == b"?" * 32


def test_no_secret_shows_anywhere(target, queue, caplog):
    caplog.set_level(logging.DEBUG)
    log_in(queue, two_way=True)
    text = KEY.reveal()
    with pytest.raises(ValueError, match="dhchap_controller_secret") as raised:
        target.set_secrets(HOST, dhchap_secret=text, dhchap_controller_secret=text[:-3])
    frames = [entry.frame.f_locals for entry in raised.traceback[1:]]
    shown = repr([target.commands, vars(target._catalog), caplog.text, raised.value, frames])
    assert text[10:30] not in shown
    assert OWN.reveal()[10:30] not in shown

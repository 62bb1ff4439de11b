"""The parts of DH-HMAC-CHAP that need no peer. The responses are checked against Linux."""

import asyncio
import base64
import hashlib
import random

import pytest

from rdmapy import nvme
from rdmapy.aio import nvme as aio
from rdmapy.errors import FormatError
from rdmapy.nvme import DHGroup, HashFunction, Secret
from rdmapy.nvme.wire import auth, dhchap, ffdhe
from rdmapy.testing import TargetUnderTest
from tests.support.processes import invoke_cli

# From `nvme gen-dhchap-key`: the number 1, and its transformation for the host "nqn.x".
PLAIN = "DHHC-1:00:AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAE7ZQ1u:"
TRANSFORMED = base64.b64decode("dxDVogS9jZ45KY1B7zXSJMYn/6xaK80dCQW8/NxirtRgLjFr")[:32]
# The start of the SHA-256 of each modulus, as OpenSSL has it.
PRIMES = {
    DHGroup.FFDHE2048: "9cd3b7f336872f46",
    DHGroup.FFDHE3072: "0eaf67db3a839156",
    DHGroup.FFDHE4096: "4648414224ac881b",
    DHGroup.FFDHE6144: "227ac9066b3ddd9e",
    DHGroup.FFDHE8192: "770b14efaf6f0499",
}
MESSAGES = [
    auth.AuthNegotiate(transaction_id=7),
    auth.AuthChallenge(
        transaction_id=7,
        hash=HashFunction.SHA256,
        group=DHGroup.FFDHE2048,
        sequence=9,
        challenge=b"c" * 32,
        public_value=b"p" * 256,
    ),
    auth.AuthReply(transaction_id=7, response=b"r" * 48),
    auth.AuthReply(transaction_id=7, response=b"r" * 32, challenge=b"c" * 32, public_value=b"pp"),
    auth.AuthSuccess1(transaction_id=7, hash_length=32),
    auth.AuthSuccess1(transaction_id=7, hash_length=32, response=b"r" * 32),
    auth.AuthSuccess2(transaction_id=7),
    auth.AuthFailure(transaction_id=7, reason=auth.AuthFailureReason.FAILED, from_host=True),
]


def finish(steps):
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value


def test_a_secret_is_read_and_transformed_as_nvme_cli_does():
    assert Secret(PLAIN + "\r\n").reveal() == PLAIN
    assert dhchap.key_for(Secret(PLAIN), "nqn.x") == (1).to_bytes(32, "big")
    assert dhchap.key_for(Secret(PLAIN.replace(":00:", ":01:")), "nqn.x") == TRANSFORMED


def test_generated_secrets_differ_and_do_not_show():
    secret = Secret.generate(transform=HashFunction.SHA512)
    assert secret == Secret(secret.reveal()) != Secret.generate(transform=HashFunction.SHA512)
    assert secret.reveal().startswith("DHHC-1:03:")
    assert f"{secret} {secret!r}" == "<Secret> <Secret>"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (PLAIN[:-1], "has the form"),
        (PLAIN.replace(":00:", ":04:"), "has the form"),
        (PLAIN.replace("AAAA", "AAA", 1), "has the form"),
        (PLAIN.replace("AAAA", "", 1), "not 29"),
        (PLAIN.replace("AAAA", "AAAB", 1), "CRC"),
    ],
)
def test_a_damaged_secret_is_refused_without_being_quoted(text, complaint):
    with pytest.raises(ValueError, match=complaint) as caught:
        Secret(text)
    assert "E7ZQ1u" not in str(caught.value) + repr([e.locals for e in caught.traceback[1:]])


@pytest.mark.parametrize(
    "call",
    [
        lambda: TargetUnderTest("192.0.2.1", 4420, "nqn.x", None).connect(dhchap_secret=PLAIN, x=1),
        lambda: nvme.connect("192.0.2.1", subsystem="nqn.x", dhchap_key=PLAIN),
        lambda: nvme.discover("192.0.2.1", PLAIN[:-1]),
        lambda: asyncio.run(aio.discover("192.0.2.1", PLAIN)),
    ],
    ids=["fixture", "wrong name", "by position", "asyncio"],
)
def test_a_call_with_wrong_arguments_shows_no_secret(call):
    with pytest.raises(TypeError, match="argument") as caught:
        call()
    assert "E7ZQ1u" not in str(caught.value) + repr([e.locals for e in caught.traceback[1:]])


def test_the_command_line_does_not_quote_a_misplaced_secret():
    for words in ["-s", PLAIN], [f"--hostid={PLAIN}"], ["-S", PLAIN, PLAIN]:
        done = invoke_cli("nvme", "discover", *words)
        assert done.returncode == 2
        assert "a secret goes only after" in done.stderr
        assert "E7ZQ1u" not in done.stdout + done.stderr
    for words in [f"-S{PLAIN}"], [f"--dhchap-secret={PLAIN}", "-C", PLAIN]:
        assert "Missing option '-a'" in invoke_cli("nvme", "discover", *words).stderr


@pytest.mark.parametrize("group", PRIMES)
def test_each_group_has_the_rfcs_modulus_and_agrees_on_a_secret(group):
    modulus = ffdhe.prime(group).to_bytes(ffdhe.value_size(group), "big")
    assert hashlib.sha256(modulus).hexdigest().startswith(PRIMES[group])
    one, other = ffdhe.KeyPair(group), ffdhe.KeyPair(group)
    ours, theirs = finish(one.public_value()), finish(other.public_value())
    assert ours != theirs
    assert finish(one.shared_secret(theirs)) == finish(other.shared_secret(ours))


def test_a_public_value_that_would_fix_the_secret_is_refused():
    pair, prime = ffdhe.KeyPair(DHGroup.FFDHE2048), ffdhe.prime(DHGroup.FFDHE2048)
    for value in (0, 1, prime - 1, prime):
        with pytest.raises(ValueError, match="not from 2 to p - 2"):
            pair.shared_secret(value.to_bytes(256, "big"))
    with pytest.raises(ValueError, match="256 bytes, not 0"):
        pair.shared_secret(b"")


@pytest.mark.parametrize("message", MESSAGES, ids=lambda message: type(message).__name__)
def test_a_message_survives_padding_but_not_truncation(message):
    packed = message.pack()
    assert auth.unpack_message(packed + bytes(99)) == message
    for length in range(len(packed)):
        with pytest.raises(FormatError):
            auth.unpack_message(packed[:length])


def test_a_damaged_message_is_decoded_or_refused():
    chance, outcomes = random.Random(1), set()
    for message in MESSAGES * 100:
        data = bytearray(message.pack())
        data[chance.randrange(min(len(data), 16))] = chance.randrange(256)
        try:
            outcomes.add(type(auth.unpack_message(data)))
        except FormatError as error:
            outcomes.add(type(error))
    assert outcomes == {FormatError, auth.UnknownMessage, *map(type, MESSAGES)}

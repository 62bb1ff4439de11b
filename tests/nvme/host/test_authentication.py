"""DH-HMAC-CHAP against Linux's target and our own."""

import asyncio
import dataclasses
import logging
import pickle

import pytest

import rdmapy
import rdmapy.aio.nvme
from rdmapy import lab, nvme
from rdmapy.nvme import AuthFailureReason, DHGroup, FabricsType, HashFunction, Secret
from rdmapy.nvme.wire import auth
from tests.support.nvme_target import connect, discover
from tests.support.processes import invoke_cli

ME = "nqn.2026-12.test:me"
OURS, THEIRS, WRONG = (Secret.generate().reveal() for _ in range(3))
BOTH = {"dhchap_secret": OURS, "dhchap_controller_secret": THEIRS}
LINUX = pytest.param(
    "Linux", marks=[pytest.mark.lab_only, pytest.mark.needs("nvme_authentication")]
)

pytestmark = pytest.mark.device


@pytest.fixture(scope="module", params=[LINUX, "scripted"])
def either(request, rdma_address):
    linux = request.param == "Linux"
    with lab.KernelTarget(rdma_address) if linux else nvme.Target(rdma_address, 0) as target:
        yield target


@pytest.fixture
def target(either):
    either.set_secrets(ME, **BOTH, hash=HashFunction.SHA256, dh_group=DHGroup.NULL)
    return either


@pytest.fixture
def scripted(scripted_target):
    scripted_target.set_secrets(ME, **BOTH, dh_group=DHGroup.NULL)
    return scripted_target


def gives(target, error, reason):
    """Linux usually hangs up before its reason has been sent."""
    if isinstance(error, nvme.AuthenticationInterrupted):
        return isinstance(target, lab.KernelTarget) and isinstance(error, rdmapy.Disconnected)
    return error.reason == reason


def log_in(target, **options):
    return connect(target, host_nqn=ME, timeout=120, **options)


@pytest.mark.parametrize("group", DHGroup, ids=lambda group: group.name)
def test_each_hash_and_group_authenticates_both_sides(target, group):
    function = list(HashFunction)[group % 3]
    transform = HashFunction.SHA512 if group % 2 else None
    secrets = {name: Secret.generate(transform=transform) for name in BOTH}
    target.set_secrets(ME, **secrets, hash=function, dh_group=group)
    # The wide groups are slow in the lab, and their second queue would show nothing new.
    with log_in(target, **secrets, io_queues=int(group <= DHGroup.FFDHE2048)) as ctrl:
        expected = nvme.Authentication(hash=function, dh_group=group, mutual=True)
        assert ctrl.authentication == expected
        assert ctrl.namespace_ids() == [1]


def test_one_way_serves_every_queue_and_a_reconnect(target):
    with log_in(target, dhchap_secret=OURS, io_queues=2) as ctrl:
        ns = ctrl.namespace(1)
        ns.write(0, b"1" * 512, queue_id=1)
        ctrl.reconnect()
        assert ns.read(0, queue_id=2) == b"1" * 512
        assert not ctrl.authentication.mutual


@pytest.mark.parametrize(
    ("secrets", "reason", "by_host", "words"),
    [
        ({}, None, False, "Give a dhchap_secret"),
        ({"dhchap_secret": WRONG}, 1, False, "has this dhchap_secret"),
        ({**BOTH, "dhchap_controller_secret": WRONG}, 1, True, "response is wrong"),
    ],
    ids=["none", "host's", "controller's"],
)
def test_a_wrong_secret_fails_in_either_direction(target, secrets, reason, by_host, words):
    with pytest.raises(nvme.AuthenticationError, match=words) as caught:
        log_in(target, **secrets)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.by_host, error.queue_id) == (by_host, 0)
    assert gives(target, error, reason)


def test_the_keep_alive_time_is_longer_only_while_logging_in(target):
    target.set_secrets(ME, **BOTH, dh_group=DHGroup.FFDHE2048)
    with log_in(target, **BOTH, keep_alive=20, io_queues=0) as ctrl:
        assert (ctrl.keep_alive, ctrl.get_feature(nvme.Feature.KEEP_ALIVE_TIMER)) == (20, 20_000)
    if isinstance(target, nvme.Target):
        connects = [
            s.command for s in target.commands if s.command.fabrics_type == FabricsType.CONNECT
        ]
        assert connects[-1].cdw12 == 60_000


def test_a_controller_cannot_escape_its_proof(target):
    for secret in OURS, None:
        target.set_secrets(ME, dhchap_secret=secret)
        with pytest.raises(nvme.AuthenticationError):
            log_in(target, **BOTH)
    with log_in(target, dhchap_secret=OURS) as ctrl:
        assert ctrl.authentication is None


def test_secrets_can_be_changed_on_a_live_controller(target):
    with log_in(target, **BOTH) as ctrl:
        ns = ctrl.namespace(1)
        target.set_secrets(ME, dhchap_secret=WRONG, dhchap_controller_secret=THEIRS)
        ctrl.authenticate(dhchap_secret=WRONG)
        ns.read(0)
        ctrl.reconnect()
        target.set_secrets(ME, **BOTH)
        with pytest.raises(nvme.AuthenticationError):
            ctrl.authenticate()
        with pytest.raises(rdmapy.Disconnected):
            ns.read(0)


def test_a_group_that_was_not_offered_is_not_used(target):
    with pytest.raises(nvme.AuthenticationError) as caught:
        log_in(target, **BOTH, dhchap_groups=[DHGroup.FFDHE2048])
    assert caught.value.reason == AuthFailureReason.GROUP_NOT_USABLE


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        (nvme.AuthNegotiate, {"secure_channel": 9}, AuthFailureReason.SECURE_CHANNEL_MISMATCH),
        (nvme.AuthNegotiate, {"hashes": ()}, AuthFailureReason.HASH_NOT_USABLE),
        (nvme.AuthReply, {"response": bytes(32)}, AuthFailureReason.FAILED),
    ],
)
def test_the_test_layer_sends_a_message_wrong(target, kind, changes, reason):
    def edit(message):
        return dataclasses.replace(message, **changes) if isinstance(message, kind) else message

    with nvme.open_queue(target.address, port=target.port) as queue:
        queue.connect(target.subsystem, host_nqn=ME)
        assert queue.authentication_demanded
        with pytest.raises(nvme.AuthenticationError) as caught:
            queue.authenticate(**BOTH, edit=edit)
    assert gives(target, caught.value, reason)
    assert not caught.value.by_host


def test_the_test_layer_sees_each_message_and_may_send_bytes(target):
    seen = []
    with nvme.open_queue(target.address, port=target.port) as queue:
        queue.connect(target.subsystem, host_nqn=ME)
        assert queue.authenticate(**BOTH, edit=lambda m: seen.append(type(m)) or m.pack()).mutual
        queue.enable()
    assert seen == [nvme.AuthNegotiate, nvme.AuthReply, nvme.AuthSuccess2]


def test_a_controller_that_answers_wrongly_is_refused(scripted):
    def receiving(seen):
        return seen.command.fabrics_type == FabricsType.AUTHENTICATION_RECEIVE

    weak = {"group": DHGroup.FFDHE2048, "public_value": (1).to_bytes(256, "big")}
    for skip, change, words in [
        (0, lambda m: dataclasses.replace(m, **weak), "not from 2 to p - 2"),
        (0, lambda m: dataclasses.replace(m, hash=9), "not offered"),
        (0, lambda m: dataclasses.replace(m, challenge=b"short"), "5 bytes do not suit"),
        (0, lambda m: dataclasses.replace(m, transaction_id=m.transaction_id ^ 1), "transaction"),
        (0, lambda m: auth.AuthSuccess1(transaction_id=0, hash_length=32), "not AuthChallenge"),
        (0, lambda m: nvme.Command(opcode=9), "no authentication message has type 0x09"),
        (1, lambda m: dataclasses.replace(m, response=None), "response is missing"),
    ]:
        rule = scripted.on(when=receiving, skip=skip).replace_data(
            lambda _, data, change=change: change(auth.unpack_message(data)).pack()
        )
        with rule, pytest.raises(nvme.AuthenticationError, match=words) as caught:
            log_in(scripted, **BOTH)
        assert caught.value.by_host


def test_discovery_authenticates_at_each_service(scripted):
    with nvme.Target(scripted.address, 0, subsystem="nqn.2026-12.test:far") as far:
        far.set_secrets(ME, **BOTH, dh_group=DHGroup.NULL)
        scripted.add_referral(far.address, far.port)
        entries = discover(scripted, host_nqn=ME, **BOTH, follow_referrals=True)
        assert far.subsystem in {entry.subsystem_nqn for entry in entries}
        far.set_secrets(ME, dhchap_secret=WRONG, dh_group=DHGroup.NULL)
        with pytest.raises(nvme.AuthenticationError, match=f":{far.port}: "):
            discover(scripted, host_nqn=ME, **BOTH, follow_referrals=True)


def test_other_tasks_run_while_it_computes(scripted):
    scripted.set_secrets(ME, **BOTH, dh_group=DHGroup.FFDHE2048)

    async def main():
        turns = 0
        async with rdmapy.aio.nvme.connect(
            scripted.address, port=scripted.port, subsystem=scripted.subsystem, host_nqn=ME,
            io_queues=0, keep_alive=None, **BOTH,
        ) as ctrl:  # fmt: skip
            scripted.clear_records()
            again = asyncio.create_task(ctrl.authenticate())
            while not again.done():
                # From the answer to the first Receive until the second Send, the host computes.
                turns += [seen.status for seen in scripted.commands] == [0, 0]
                await asyncio.sleep(0)
            await again
        return turns

    assert asyncio.run(main()) > 100


def test_a_secret_shows_nowhere(scripted, caplog):
    caplog.set_level(logging.DEBUG)
    place = {"port": scripted.port, "host_nqn": ME}
    shown = []
    with log_in(scripted, **BOTH) as ctrl:
        shown += [ctrl, ctrl.admin.history, vars(ctrl._core.association), scripted.commands]
    for secret in WRONG, WRONG[:-1]:
        for call in (
            lambda s: nvme.connect(
                scripted.address, subsystem=scripted.subsystem, dhchap_secret=s, **place
            ),
            lambda s: nvme.connect(scripted.address, dhchap_secret=s, misspelt=1),
            lambda s: asyncio.run(
                rdmapy.aio.nvme.discover(scripted.address, dhchap_secret=s, **place)
            ),
        ):
            with pytest.raises((nvme.AuthenticationError, ValueError, TypeError)) as caught:
                call(secret)
            shown += [caught.value, [entry.locals for entry in caught.traceback[2:]]]
    text = repr(shown) + caplog.text
    assert "<Secret>" in text
    assert not [secret for secret in (OURS, THEIRS, WRONG) if secret[10:30] in text]


def test_the_command_line_takes_secrets_as_words_or_from_files(scripted, tmp_path):
    (file := tmp_path / "secret").write_bytes(f"\ufeff# mine\r\n{OURS}\r\n\r\n".encode())
    place = ["-a", scripted.address, "-s", scripted.port, "-q", ME]
    identify = ["nvme", "identify", *place, "-n", scripted.subsystem]
    assert invoke_cli(*identify, "--dhchap-secret-file", file, "-C", THEIRS).returncode == 0
    assert scripted.subsystem in invoke_cli("nvme", "discover", *place, "-S", OURS).stdout
    file.write_text(f"key = '{OURS}'")
    for options, words in [
        (["-S", WRONG, "--json"], "has this dhchap_secret"),
        (["-S", OURS[:-1]], "has the form"),
        (["-C", THEIRS], "needs --dhchap-secret"),
        (["--dhchap-secret-file", file], "has the form"),
        (["--dhchap-secret-file", OURS[7:]], "cannot read the file"),
    ]:
        done = invoke_cli(*identify, *options)
        assert done.returncode
        assert words in (text := done.stdout + done.stderr)
        assert not [secret for secret in (OURS, THEIRS, WRONG) if secret[10:30] in text]

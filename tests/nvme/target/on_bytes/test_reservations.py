"""Reservations among three hosts: a holder, another registrant and a stranger."""

import pytest

from rdmapy.nvme import (
    Command,
    EventKind,
    Feature,
    IOOpcode,
    LogPage,
    ReservationNotification,
    ReservationReport,
    Status,
)
from rdmapy.nvme import ReservationNotice as Notice
from rdmapy.nvme import ReservationType as Type
from rdmapy.nvme.wire import admin, nvm, reservations
from rdmapy.nvme.wire.reservations import AcquireAction, RegisterAction, ReleaseAction
from tests.support.on_bytes import Host, on_its_thread

OK, CONFLICT, INVALID = Status.SUCCESS, Status.RESERVATION_CONFLICT, Status.INVALID_FIELD
REGISTER, UNREGISTER, REPLACE = RegisterAction
ACQUIRE, PREEMPT, ABORT = AcquireAction
RELEASE, CLEAR = ReleaseAction
A, B, C = 0xA, 0xB, 0xC
BLOCK = b"x" * 512


def do(host, action, key=0, other_key=0, type=0, **options):
    request = reservations.ReservationRequest(action, key, other_key, Type(type), **options)
    return host.io.status(*reservations.build(1, request))


def report(host):
    return ReservationReport.unpack(host.io.fetch(reservations.report(1, 4096), 4096))


def state(host):
    """The type, and for each key whether it holds the reservation."""
    found = report(host)
    return found.type, {each.key: each.holds for each in found.registrants}


def notification(host):
    return ReservationNotification.unpack(host.log(LogPage.RESERVATION_NOTIFICATION, 64))


def notices(*hosts):
    return [notification(host).type for host in hosts]


@pytest.fixture
def third(target):
    return Host(target, number=3)


@pytest.fixture(autouse=True)
def _registered(host, other):
    assert do(host, REGISTER, 0, A) == do(other, REGISTER, 0, B) == OK


@pytest.mark.parametrize(
    ("type", "registrant", "stranger"),
    [(1, "r", "r"), (2, "", ""), (3, "rw", "r"), (4, "rw", ""), (5, "rw", "r"), (6, "rw", "")],
)
def test_each_type_keeps_out_whom_it_should(target, host, other, third, type, registrant, stranger):
    def access(who):
        reads = {
            who.try_read(),
            who.io.status(nvm.verify(1, 0, 1)),
            who.io.status(nvm.compare(1, 9, 1), bytes(512)),
        }
        writes = {
            who.write(0, BLOCK),
            who.io.status(nvm.flush(1)),
            who.io.status(nvm.write_zeroes(1, 0, 1)),
            who.io.status(*nvm.deallocate(1, [(0, 1)])),
            who.io.status(*nvm.copy(1, [(0, 1)], 1)),
            who.admin.status(Command(opcode=0x80, nsid=1)),
        }
        assert reads in ({OK}, {CONFLICT})
        assert writes in ({OK}, {CONFLICT})
        return "r" * (OK in reads) + "w" * (OK in writes)

    assert do(host, ACQUIRE, A, type=type) == OK
    holder_elsewhere = Host(target, port=1)
    assert [*map(access, (holder_elsewhere, other, third))] == ["rw", registrant, stranger]
    assert state(third) == (type, {A: True, B: type >= 5})
    assert do(holder_elsewhere, RELEASE, A, type=type) == OK
    assert access(third) == "rw"
    assert notices(host, other, third) == [0, Notice.RESERVATION_RELEASED if type > 2 else 0, 0]


def test_wrong_requests_change_nothing(host, other, third):
    assert do(host, ACQUIRE, A, type=1) == OK
    before = report(host)
    for who, request, options, status in [
        (host, (REGISTER, 0, C), {}, CONFLICT),
        (third, (REGISTER, 0, 0), {}, INVALID),
        (host, (REPLACE, B, C), {}, CONFLICT),
        (third, (REPLACE, 0, C), {"ignore_key": True}, CONFLICT),
        (host, (UNREGISTER, B), {}, CONFLICT),
        (host, (RegisterAction(3), A, C), {}, INVALID),
        (host, (ACQUIRE, A, 0, 1), {}, OK),
        (host, (ACQUIRE, A, 0, 2), {}, CONFLICT),
        (host, (ACQUIRE, A, 0, 7), {}, INVALID),
        (host, (ACQUIRE, A, 0, 1), {"ignore_key": True}, INVALID),
        (other, (ACQUIRE, B, 0, 1), {}, CONFLICT),
        (third, (PREEMPT, 0, A, 1), {}, CONFLICT),
        (other, (PREEMPT, B, C, 1), {}, CONFLICT),
        (other, (PREEMPT, B, 0, 1), {}, INVALID),
        (host, (RELEASE, A, 0, 2), {}, INVALID),
        (other, (RELEASE, B, 0, 1), {}, OK),
        (other, (CLEAR, A), {}, CONFLICT),
    ]:
        assert do(who, *request, **options) == status, request
        assert report(host) == before
    short_form = Command(opcode=IOOpcode.RESERVATION_REPORT, nsid=1, cdw10=15)
    assert host.io.status(short_form, read=64) == Status.INCONSISTENT_HOST_ID_FORMAT


def test_the_report_names_hosts_and_their_controllers(host, other):
    assert do(host, REPLACE, 0, C, ignore_key=True) == OK
    other.port.disconnect()
    found = report(host)
    assert found.generation == 3
    assert [(each.host_id, each.key, each.controller_id) for each in found.registrants] == [
        (host.id, C, host.controller_id),
        (other.id, B, 0xFFFF),
    ]


@pytest.mark.parametrize("type", Type)
def test_a_reservation_goes_with_its_last_holder(host, other, type):
    do(host, ACQUIRE, A, type=type)
    assert do(host, UNREGISTER, A) == OK
    assert state(host) == ((type, {B: True}) if type >= 5 else (None, {B: False}))
    assert notices(other) == [Notice.RESERVATION_RELEASED if type in (3, 4) else 0]
    do(other, UNREGISTER, B)
    assert state(host) == (None, {})


@pytest.mark.parametrize("type", Type)
def test_preempting_takes_the_reservation_over(host, other, third, type):
    do(third, REGISTER, 0, C), do(host, ACQUIRE, A, type=type)
    assert do(other, PREEMPT, B, 0 if type >= 5 else A, type=2) == OK
    assert state(host) == (2, {B: True} if type >= 5 else {B: True, C: False})
    assert host.try_read() == CONFLICT
    assert host.event().kind == EventKind.RESERVATION_NOTIFICATION
    for_third = {2: 0, 5: 1, 6: 1}.get(type, Notice.RESERVATION_RELEASED)
    assert notices(host, other, third) == [Notice.REGISTRATION_PREEMPTED, 0, for_third]


@pytest.mark.parametrize("type", [None, 1, 5])
def test_preempting_another_key_only_unregisters_it(host, other, type):
    if type:
        do(host, ACQUIRE, A, type=type)
    assert do(host, PREEMPT, A, B, type=2) == OK
    assert state(host) == (type, {A: bool(type)})


@pytest.mark.parametrize("action", [PREEMPT, ABORT])
def test_only_preempt_and_abort_stops_the_writes_under_way(target, host, other, action):
    do(host, ACQUIRE, A, type=1)
    gone, moving = host.open_queue(2), host.open_queue(3)
    with target.on(IOOpcode.WRITE, times=2).hold(before=True):
        held = host.io.submit(nvm.write(1, 0, 1), BLOCK)
        gone.submit(nvm.write(1, 1, 1), BLOCK)
        gone.link.end("the path has died")
        moving.link.paused = True
        slow = moving.submit(nvm.write(1, 2, 1), BLOCK)
        assert do(other, action, B, A, type=1) == OK
    on_its_thread(target, lambda server: moving.link.resume())
    status, block = (OK, BLOCK) if action is PREEMPT else (Status.ABORTED_BY_PREEMPT, bytes(512))
    assert host.io.wait(held).status == moving.wait(slow).status == status
    assert other.read(0, 3) == block * 3


def test_preempt_and_abort_reaches_a_connection_that_is_just_ending(target, host, other):
    with target.on(IOOpcode.WRITE).hold(before=True):
        host.io.submit(nvm.write(1, 0, 1), BLOCK)
        host.admin.link.ended = "it has ended, and is not closed yet"
        assert do(other, ABORT, B, A, type=1) == OK
    assert other.read(0) == bytes(512)


def test_notifications_queue_up_unless_they_are_masked(host, other):
    def release_and_clear():
        do(host, ACQUIRE, A, type=3), do(host, RELEASE, A, type=3), do(host, CLEAR, A)
        assert state(host) == (None, {})
        do(host, REGISTER, 0, A), do(other, REGISTER, 0, B)

    release_and_clear()
    mask = Feature.RESERVATION_NOTIFICATION_MASK
    assert other.admin.status(admin.set_features(mask, 0b0100, nsid=1)) == OK
    assert other.admin.execute(admin.get_features(mask, nsid=1)).result == 0b0100
    assert other.admin.status(admin.get_features(mask, nsid=2)) == Status.INVALID_NAMESPACE
    release_and_clear()
    pages = [notification(other) for _ in range(4)]
    assert [(page.count, page.type, page.remaining, page.nsid) for page in pages] == [
        (1, Notice.RESERVATION_RELEASED, 2, 1),
        (2, Notice.RESERVATION_PREEMPTED, 1, 1),
        (3, Notice.RESERVATION_PREEMPTED, 0, 1),
        (0, Notice.NONE, 0, 0),
    ]


@pytest.mark.parametrize("persist", [False, True])
def test_a_reservation_outlasts_a_power_cut_only_on_request(target, host, persist):
    target.set_write_cache(0)
    do(host, REGISTER, 0, A, persist=persist), do(host, ACQUIRE, A, type=1)
    asked = admin.get_features(Feature.RESERVATION_PERSISTENCE, nsid=1)
    assert host.admin.execute(asked).result == persist
    target.cut_power()
    assert state(Host(target)) == ((1, {A: True, B: False}) if persist else (None, {}))


def test_controllers_without_a_host_id_are_hosts_of_their_own(target):
    first, second = Host(target, number=0), Host(target, number=0)
    do(first, REGISTER, 0, C), do(first, ACQUIRE, C, type=2)
    assert (first.try_read(), second.try_read()) == (OK, CONFLICT)

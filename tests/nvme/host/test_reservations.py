"""Two hosts fence each other, on Linux's target and on our own."""

import asyncio
import uuid

import pytest

import rdmapy.aio.nvme
from rdmapy import lab, nvme
from rdmapy.nvme import ReservationNotice, ReservationType
from tests.support.nvme_target import connect

A, B = uuid.UUID(int=0xA), uuid.UUID(int=0xB)
LINUX = pytest.param("Linux", marks=[pytest.mark.lab_only, pytest.mark.needs("nvme_reservations")])

pytestmark = pytest.mark.device


@pytest.fixture(scope="module", params=[LINUX, "scripted"])
def target(request, rdma_address):
    linux = request.param == "Linux"
    with lab.KernelTarget(rdma_address) if linux else nvme.Target(rdma_address, 0) as target:
        for _ in 2, 3:
            target.add_namespace(size=1 << 20, **({"reservations": True} if linux else {}))
        yield target


@pytest.fixture(scope="module")
def controllers(target):
    with (
        connect(target, host_nqn="nqn.2026-12.test:a", host_id=A) as a,
        connect(target, host_nqn="nqn.2026-12.test:b", host_id=B) as b,
    ):
        yield a, b


@pytest.fixture
def hosts(controllers):
    a, b = (ctrl.namespace(2) for ctrl in controllers)
    yield a, b
    for each in a, b:
        if not conflicts(each.reservations.register, 0xC) or not conflicts(
            each.reservations.replace, None, 0xC
        ):
            each.reservations.clear(0xC)
    for each in a, b:
        each.reservations.notifications()


def conflicts(call, *arguments):
    try:
        call(*arguments)
    except nvme.CommandError as error:
        if error.status != nvme.Status.RESERVATION_CONFLICT:
            raise
        return True
    return False


def access(ns):
    return "r" * (not conflicts(ns.read, 0)) + "w" * (not conflicts(ns.write, 0, bytes(512)))


@pytest.mark.parametrize("kind", ReservationType, ids=lambda kind: kind.name)
def test_hosts_fence_each_other(hosts, kind):
    a, b = hosts
    outsider = "r" if "WRITE" in kind.name else ""
    a.reservations.register(0xA)
    a.reservations.acquire(0xA, kind)
    assert (access(a), access(b)) == ("rw", outsider)
    b.reservations.register(0xB)
    assert access(b) == ("rw" if "REGISTRANTS" in kind.name else outsider)
    report = b.reservations.report()
    assert report.type is kind
    assert {(r.host_id, r.key, r.holds) for r in report.registrants} == {
        (A, 0xA, True),
        (B, 0xB, "ALL" in kind.name),
    }
    b.reservations.preempt(0xB, 0xA, kind, abort=kind % 2)
    assert (access(a), access(b)) == (outsider, "rw")
    notices = [notification.type for notification in a.reservations.notifications()]
    assert ReservationNotice.REGISTRATION_PREEMPTED in notices
    b.reservations.release(0xB, kind)
    assert (access(a), a.reservations.report().type) == ("rw", None)


def test_a_key_is_replaced_and_removed(hosts):
    reservations = hosts[0].reservations
    reservations.register(1)
    with pytest.raises(nvme.CommandError, match=r"Register \(namespace 2, replace\).*conflict"):
        reservations.replace(2, 3)
    reservations.replace(1, 2)
    reservations.replace(None, (1 << 64) - 1)
    assert [each.key for each in reservations.report().registrants] == [(1 << 64) - 1]
    reservations.unregister((1 << 64) - 1)
    assert not reservations.report().registrants
    with pytest.raises(ValueError, match="a key must be"):
        reservations.register(1 << 64)
    with pytest.raises(ValueError, match="type must be"):
        reservations.acquire(1, 7)


def test_a_notification_is_an_event_and_waits_for_its_own_namespace(target, hosts):
    async def main():
        async with rdmapy.aio.nvme.connect(
            target.address, port=target.port, subsystem=target.subsystem, keep_alive=None,
            host_nqn="nqn.2026-12.test:c",
        ) as ctrl:  # fmt: skip
            second, third = await ctrl.namespace(2), await ctrl.namespace(3)
            await second.reservations.register(0xD)
            hosts[0].reservations.register(0xA)
            hosts[0].reservations.clear(0xA)
            assert (
                await ctrl.get_event(timeout=30)
            ).kind is nvme.EventKind.RESERVATION_NOTIFICATION
            assert await third.reservations.notifications() == []
            (notification,) = await second.reservations.notifications()
            assert notification.type is ReservationNotice.RESERVATION_PREEMPTED
            assert await second.reservations.notifications() == []

    asyncio.run(main())

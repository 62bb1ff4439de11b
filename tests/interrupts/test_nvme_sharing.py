"""Authentication, reservations and fused commands, interrupted at each of their points."""

import pytest

from rdmapy import nvme
from tests.support.interrupts import INTERRUPTED, Sweep
from tests.support.nvme_target import connect
from tests.support.processes import wait_until

ME = "nqn.2026-12.test:me"
BLOCK = bytes(512)


def idle(ctrl):
    wait_until(lambda: not any(queue.outstanding for queue in (ctrl.admin, *ctrl.io_queues)))
    return ctrl.connected


def test_authentication_can_start_over(scripted_target):
    secrets = {"dhchap_secret": nvme.Secret.generate()}
    scripted_target.set_secrets(ME, **secrets, dh_group=nvme.DHGroup.NULL)
    with connect(scripted_target, host_nqn=ME, io_queues=0, **secrets) as ctrl:
        for attempt in Sweep(only="nvme/host/a"):
            assert attempt(ctrl.authenticate) in (INTERRUPTED, None)
            assert idle(ctrl)
        assert ctrl.namespace_ids() == [1]


def test_a_fused_pair_gives_its_queue_back(scripted_target):
    with connect(scripted_target) as ctrl:
        ns = ctrl.namespace(1)
        for attempt in Sweep(only="nvme/host"):
            assert attempt(lambda: ns.compare_and_write(0, BLOCK, BLOCK)) in (INTERRUPTED, None)
            assert ns.read(0) == BLOCK  # which also fails a first command that was left alone
            assert idle(ctrl)


@pytest.mark.parametrize("part", ["namespace", "reservations", "controller"])
def test_single_commands_keep_the_controller(scripted_target, part):
    with connect(scripted_target) as ctrl:
        ns = ctrl.namespace(1)
        calls = {
            "namespace": [lambda: ns.copy(0, 1), lambda: ns.verify_blocks(0)],
            "reservations": [lambda: ns.reservations.register(1), ns.reservations.report],
            "controller": [ctrl.ana_log, lambda: ctrl.format_namespace(1, lba_format=0)],
        }
        for call in calls[part]:
            expected = call()
            for attempt in Sweep(only=f"nvme/host/{part}.py"):
                assert attempt(call) in (INTERRUPTED, expected)
                assert idle(ctrl)

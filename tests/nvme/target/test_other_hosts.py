"""The target against what hosts other than Linux's send, and beside other targets."""

import logging

import pytest

from rdmapy import nvme
from rdmapy.nvme import AdminOpcode, Command, Feature, Status
from rdmapy.nvme.target import server
from tests.support.nvme_target import connect, open_queue
from tests.support.processes import wait_until

pytestmark = pytest.mark.device

UNDER = 1 << 20


def test_a_host_may_have_no_nqn_and_forget_its_event_requests(scripted_target):
    """As SPDK's does."""
    with open_queue(scripted_target) as admin:
        admin.connect(scripted_target.subsystem, host_nqn="")
        admin.enable()
        ask_for_event = Command(opcode=AdminOpcode.ASYNC_EVENT_REQUEST, command_id=7)
        forgotten = admin.submit(ask_for_event)
        admin.submit(Command(opcode=0x7F, nsid=4, cdw11=nvme.Property.CONFIGURATION, command_id=7))
        assert forgotten.wait().result & 1  # the first answer under that id is CC
        assert [seen.status for seen in scripted_target.commands[-2:]] == [None, Status.SUCCESS]


def test_it_reports_the_keep_alive_rules_that_it_follows(scripted_target):
    with connect(scripted_target, keep_alive=60.01, io_queues=0) as ctrl:
        assert ctrl.info.ctratt & 1 << 6  # any command restarts the timer
        assert (ctrl.get_feature(Feature.KEEP_ALIVE_TIMER), ctrl.keep_alive) == (60_100, 60.1)
        ctrl.set_feature(Feature.KEEP_ALIVE_TIMER, 70_001)
        assert (ctrl.get_feature(Feature.KEEP_ALIVE_TIMER), ctrl.keep_alive) == (70_100, 70.1)


def test_temperature_thresholds(scripted_target):
    feature = Feature.TEMPERATURE_THRESHOLD
    with connect(scripted_target, io_queues=0) as ctrl:
        get_under = Command(opcode=AdminOpcode.GET_FEATURES, cdw10=feature, cdw11=UNDER)
        assert ctrl.get_feature(feature) == ctrl.info.wctemp > ctrl.smart_log().temperature_kelvin
        assert (ctrl.admin.execute(get_under).result, ctrl.smart_log().critical_warning) == (0, 0)
        ctrl.set_feature(Feature.ASYNC_EVENT_CONFIGURATION, 0b10)
        for crossing, back in (200, 350), (UNDER | 300, UNDER | 250):
            ctrl.set_feature(feature, crossing)
            assert ctrl.get_event(timeout=10).log_page == nvme.LogPage.SMART
            assert ctrl.smart_log().critical_warning == 0b10
            ctrl.set_feature(feature, back)
            assert ctrl.smart_log().critical_warning == 0
        assert (ctrl.get_feature(feature), ctrl.admin.execute(get_under).result) == (350, 250)
        for absent in 1 << 16, 2 << 20:  # a sensor, and a kind of threshold
            with pytest.raises(nvme.CommandError, match="invalid field"):
                ctrl.set_feature(feature, absent)


def test_targets_with_one_nqn_give_different_controller_ids(rdma_address):
    def start(**options):
        return nvme.Target(rdma_address, 0, subsystem="nqn.2026-12.test:ids", size=512, **options)

    def next_id(target):
        with open_queue(target) as admin:
            return admin.connect(target.subsystem)

    with (
        start() as one,
        start() as two,
        start(first_controller_id=2) as late,
        connect(late, io_queues=0) as ctrl,
    ):
        assert ctrl.info.controller_id == 2
        assert [next_id(target) for target in (one, two, one)] == [1, 3, 4]
    with start() as alone:
        assert next_id(alone) == 1
    with pytest.raises(ValueError, match="first_controller_id"):
        start(first_controller_id=0)


def test_a_queue_that_sends_no_connect_gives_way_at_the_limit(rdma_address, monkeypatch):
    monkeypatch.setattr(server, "_CONNECT_SECONDS", 1000)
    with (
        nvme.Target(rdma_address, 0, size=512, max_connections=2) as target,
        connect(target, io_queues=0) as healthy,
        open_queue(target) as silent,
    ):
        with pytest.raises(nvme.ConnectRejected, match="NVMe status 6"):
            open_queue(target)
        monkeypatch.setattr(server, "_CONNECT_SECONDS", 0)
        with pytest.raises(nvme.ConnectRejected, match="record format"):
            open_queue(target, record_format=1)
        assert target.connections == 2  # a bad request costs nobody a place
        with connect(target, io_queues=0):
            wait_until(lambda: not silent.connected)
            with pytest.raises(nvme.ConnectRejected, match="NVMe status 6"):
                open_queue(target)
        assert healthy.namespace_ids() == [1]


def test_stopping_logs_no_warning(scripted_target, caplog):
    caplog.set_level(logging.WARNING)
    for _ in range(3):
        with connect(scripted_target) as ctrl:
            requests = [ctrl.namespace(1).submit_read(0, blocks=256) for _ in range(4)]
            scripted_target.stop()
            wait_until(lambda requests=requests: all(request.done for request in requests))
        scripted_target.start()
        scripted_target.stop()
        scripted_target.start()
    assert caplog.messages == []

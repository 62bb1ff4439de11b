"""Ports that go down and come back."""

import pytest

import rdmapy
from rdmapy import nvme
from tests.support.nvme_target import connect, discover


def connect_to(target, port):
    options = {"subsystem": target.subsystem, "queue_depth": 4, "keep_alive": None}
    return nvme.connect(port.address, port=port.port, **options)


def listed(target):
    return [(e.port_id, e.port) for e in discover(target) if e.subsystem_nqn == target.subsystem]


def test_a_port_goes_down_alone_and_its_late_write_lands(scripted_target):
    target = scripted_target
    first, second = target.ports[0], target.add_port()
    assert listed(target) == [(1, first.port), (2, second.port)]
    with connect(target) as stays, connect_to(target, second) as goes:
        rule = target.on(nvme.IOOpcode.WRITE, port=second, times=1).hold(before=True)
        late = goes.namespace(1).submit_write(0, b"L" * 8192)
        rule.wait(timeout=30)
        second.stop()
        with pytest.raises(rdmapy.Disconnected):
            late.wait()
        assert listed(target) == [(1, first.port)]
        with pytest.raises(rdmapy.ConnectionRejected):
            goes.reconnect()
        stays.namespace(1).write(0, b"R" * 8192)
        rule.release()
        second.start()
        goes.reconnect()
        assert goes.namespace(1).read(0, blocks=16) == b"L" * 8192
        with target.reject(nvme.CMStatus.NO_RESOURCES, port=first):
            goes.reconnect()
            with pytest.raises(nvme.ConnectRejected):
                stays.reconnect()


def test_a_port_in_use_is_not_added_and_a_stopped_one_stays_down(scripted_target):
    target = scripted_target
    with pytest.raises(rdmapy.AddressError):
        target.add_port(port=target.port)
    second, third = target.add_port(), target.add_port()
    second.stop()
    target.stop()
    target.start()
    assert listed(target) == [(1, target.port), (3, third.port)]

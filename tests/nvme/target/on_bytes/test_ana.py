"""Ports, ANA states, and namespaces that change."""

import pytest

from rdmapy import nvme
from rdmapy.nvme import ANAGroup, ANALog, ANAState, EventKind, LogPage, Status
from rdmapy.nvme.wire import admin, ana, nvm
from rdmapy.nvme.wire.namespaces import unpack_changed_namespaces
from tests.support.on_bytes import Host, Queue, running


def ana_log(host, **options):
    return ANALog.unpack(host.log(LogPage.ANA, ana.log_size(host.info()), **options))


def test_two_ports_lead_to_one_namespace_by_different_controllers(target, host, other):
    host.write(3, b"x" * 512)
    assert other.read(3) == b"x" * 512
    assert host.controller_id != other.controller_id
    assert host.identify(3, nsid=1) == other.identify(3, nsid=1)
    found, identity = nvme.NamespaceDescriptors.unpack(host.identify(3, nsid=1)), target.namespaces
    assert found.uuid == identity[0].uuid
    assert found.nguid == host.namespace_info().nguid == found.uuid.bytes
    assert {seen.port_id for seen in target.commands} == {1, 2}
    assert [port.connections for port in target.ports] == [2, 2]


def test_a_rule_for_every_log_spares_the_ana_log_of_a_single_port(target, host):
    """Or Linux would not connect."""

    def fails(host, page):
        return bool(host.admin.status(admin.get_log_page(page, 512), read=512))

    target.on(nvme.AdminOpcode.GET_LOG_PAGE).fail(Status.INTERNAL_ERROR)
    assert fails(host, LogPage.ANA)
    with running() as single:
        host = Host(single)
        single.on(nvme.AdminOpcode.GET_LOG_PAGE).fail(Status.INTERNAL_ERROR)
        single.on(2, queue_id=0).fail(Status.INTERNAL_ERROR)
        assert (fails(host, LogPage.SMART), fails(host, LogPage.ANA)) == (True, False)
        single.on(nvme.AdminOpcode.GET_LOG_PAGE, when=bool).fail(Status.INTERNAL_ERROR)
        assert fails(host, LogPage.ANA)


def test_an_io_queue_must_come_by_its_controllers_port(target, host):
    queue = Queue(target, 2, target.ports[1])
    answer = queue.connect(**host.names, controller_id=host.controller_id)
    assert answer.status == Status.CONNECT_INVALID_PARAMETERS


@pytest.mark.parametrize(
    ("state", "status"),
    [
        (ANAState.NON_OPTIMIZED, 0),
        (ANAState.INACCESSIBLE, 0x302),
        (ANAState.PERSISTENT_LOSS, 0x301),
        (ANAState.CHANGE, 0x303),
    ],
)
def test_a_state_holds_for_one_group_on_one_port(target, host, other, state, status):
    host.port.set_ana_state(state, group=2)
    target.add_namespace(size=4096, ana_group=2)
    for command, data in (
        (nvm.write(2, 0, 1), bytes(512)),
        (nvm.flush(2), b""),
        nvm.deallocate(2, [(0, 1)]),
    ):
        answer = host.io.execute(command, data)
        assert (answer.status, answer.do_not_retry) == (status, False)
    assert host.try_read(nsid=2) == status
    assert host.try_read(nsid=1) == other.try_read(nsid=2) == Status.SUCCESS
    assert host.namespace_info(2).nuse == (0 if status in (0x301, 0x302) else 8)
    assert (host.port.ana_state(group=2), host.port.ana_state()) == (state, ANAState.OPTIMIZED)


def test_the_log_counts_changes_and_a_notice_comes_once_until_it_is_read(target, host, other):
    first = ANAGroup(group_id=1, state=ANAState.OPTIMIZED, nsids=(1,), change_count=1)
    assert ana_log(host) == ANALog(change_count=0, groups=(first,))
    host.port.set_ana_state(ANAState.CHANGE)
    assert (host.event().kind, other.event()) == (EventKind.ANA_CHANGED, None)
    host.port.set_ana_state(ANAState.INACCESSIBLE)
    assert host.event() is None
    last = ANAGroup(group_id=1, state=ANAState.INACCESSIBLE, change_count=3)
    assert ana_log(host, specific=ana.GROUPS_ONLY) == ANALog(change_count=2, groups=(last,))
    host.port.set_ana_state(ANAState.INACCESSIBLE)
    host.port.set_ana_state(ANAState.INACCESSIBLE, group=9)  # which has no namespace
    host.port.set_ana_state(ANAState.NON_OPTIMIZED, notify=False)
    assert host.event() is None
    host.port.set_ana_state(ANAState.OPTIMIZED)
    assert host.event().kind == EventKind.ANA_CHANGED
    assert ana_log(other) == ana_log(Host(target)) == ANALog(change_count=0, groups=(first,))


def test_a_namespace_moves_to_another_group(target, host):
    host.port.set_ana_state(ANAState.INACCESSIBLE, group=5)
    target.namespaces[0].set_ana_group(5)
    assert host.event().kind == EventKind.ANA_CHANGED
    assert [(group.group_id, group.nsids) for group in ana_log(host).groups] == [(5, (1,))]
    assert (host.namespace_info().anagrpid, host.try_read()) == (5, Status.ANA_INACCESSIBLE)


def test_ana_has_its_time_and_can_be_left_out():
    with running(ana_transition_time=3) as target:
        assert Host(target).info().anatt == 3
    with running(ana=False) as target:
        host = Host(target)
        assert (host.info().cmic, host.namespace_info().anagrpid) == (0b11, 0)
        refused = host.admin.status(admin.get_log_page(LogPage.ANA, 16), read=16)
        assert refused == Status.INVALID_LOG_PAGE
        with pytest.raises(ValueError, match="ana=False"):
            host.port.set_ana_state(ANAState.CHANGE)


def test_impossible_states_groups_and_ports_are_refused(target):
    port = target.ports[0]
    with running() as stranger:
        for call, complaint in [
            (lambda: port.set_ana_state(7), "OPTIMIZED"),
            (lambda: port.set_ana_state(ANAState.CHANGE, group=33), "group"),
            (lambda: target.add_namespace(ana_group=0), "ana_group"),
            (lambda: target.add_port(port=1 << 16), "port"),
            (lambda: target.on(port=stranger.ports[0]), "no such port"),
            (lambda: target.resize_namespace(target.namespaces[0], 1000), "multiple of 512"),
        ]:
            with pytest.raises(ValueError, match=complaint):
                call()


@pytest.mark.parametrize("in_file", [False, True])
def test_a_resize_is_announced_and_keeps_the_identity(target, host, tmp_path, in_file):
    namespace = target.add_namespace(size=4096, file=tmp_path / "image" if in_file else None)
    namespace.write(0, b"x" * 4096)
    identity = host.identify(3, nsid=2)
    for blocks in (4, 4096):
        host.event(), host.log(LogPage.CHANGED_NAMESPACES)
        target.resize_namespace(namespace, blocks * 512)
        assert host.event().kind == EventKind.NAMESPACES_CHANGED
        assert unpack_changed_namespaces(host.log(LogPage.CHANGED_NAMESPACES)) == [2]
        assert host.namespace_info(2).nsze == namespace.blocks == blocks
        assert host.try_read(blocks - 1, nsid=2) == Status.SUCCESS
        assert host.try_read(blocks, nsid=2) == Status.LBA_OUT_OF_RANGE
    assert host.read(0, 8, nsid=2) == (b"x" * (4096 if in_file else 2048)).ljust(4096, b"\0")
    assert host.identify(3, nsid=2) == identity

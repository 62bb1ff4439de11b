"""Verify, Copy, the logs, namespace management, and commands that only a rule knows."""

import pytest

from rdmapy import nvme
from rdmapy.nvme import AdminOpcode, Command, EventKind, IOOpcode, LogPage, Status
from rdmapy.nvme.wire import admin, management, nvm
from rdmapy.nvme.wire.namespaces import unpack_namespace_list
from tests.support.on_bytes import Host

DATA = b"".join(bytes([number]) * 512 for number in range(1, 5))


def test_copy_gathers_its_sources_before_it_writes(host):
    host.write(0, DATA)
    assert host.io.status(*nvm.copy(1, [(3, 1), (0, 2)], 1)) == Status.SUCCESS
    assert host.read(0, 4)[::512] == bytes([1, 4, 1, 2])


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        (nvm.copy(1, [(2047, 2)], 0), Status.LBA_OUT_OF_RANGE),
        (nvm.copy(1, [(0, 2)], 2047), Status.LBA_OUT_OF_RANGE),
        (nvm.copy(1, [(0, 1)] * 129, 0), Status.COMMAND_SIZE_LIMIT_EXCEEDED),
        (nvm.copy(1, [(0, 2048), (0, 1)], 0), Status.COMMAND_SIZE_LIMIT_EXCEEDED),
        ((nvm.verify(1, 0, 2048),), Status.SUCCESS),
        ((nvm.verify(1, 1, 2048),), Status.LBA_OUT_OF_RANGE),
        ((nvm.verify(2, 0, 1),), Status.INVALID_NAMESPACE),
    ],
)
def test_copy_and_verify_keep_within_bounds(host, request_, status):
    assert host.io.status(*request_) == status


def test_verify_fails_as_a_read_would(target, host, tmp_path):
    target.add_namespace(size=4096, file=tmp_path / "image")
    (tmp_path / "image").write_bytes(b"")
    assert host.io.status(nvm.verify(2, 0, 1)) == Status.UNRECOVERED_READ_ERROR


def test_the_effects_log_lists_exactly_the_commands_that_it_knows(host):
    effects = nvme.EffectsLog.unpack(host.log(LogPage.COMMAND_EFFECTS))
    for queue, listed in (host.admin, effects.admin), (host.io, effects.io):
        tried = set(range(256)) - {0x7F} - ({0x0C} if queue is host.admin else set())
        statuses = {opcode: queue.status(Command(opcode=opcode, nsid=9)) for opcode in tried}
        assert {n for n in tried if statuses[n] != Status.INVALID_OPCODE} == tried & set(listed)
    assert effects.io[IOOpcode.COPY].changes_blocks
    assert not effects.io[IOOpcode.VERIFY].changes_blocks
    firmware = nvme.FirmwareLog.unpack(host.log(LogPage.FIRMWARE_SLOT, 512))
    assert firmware.revisions[firmware.active_slot - 1] == host.info().firmware


def test_a_format_erases_and_changes_the_blocks(target, host, other):
    host.write(0, DATA)
    formats = host.namespace_info().lba_formats
    index = formats.index(nvme.LBAFormat(lbads=12, ms=8))
    for wrong in (len(formats), 0, False), (0, 1, False), (index, 1, True):
        assert host.admin.status(management.format_nvm(1, *wrong, 0)) == Status.INVALID_FORMAT
    assert host.read(0, 4) == DATA
    assert host.admin.status(management.format_nvm(1, index, 2, False, 1)) == Status.SUCCESS
    [namespace] = target.namespaces
    assert (namespace.blocks, namespace.block_size, namespace.protection) == (256, 4096, 2)
    assert other.event().kind == EventKind.NAMESPACES_CHANGED
    assert other.io.fetch(nvm.read(1, 255, 1), 4104) == bytes(4096) + b"\xff" * 8
    assert namespace.read(0) == bytes(4096)


def test_a_host_creates_attaches_and_deletes_a_namespace(target, host, other):
    def active(who):
        return unpack_namespace_list(who.identify(2))

    def attach(*hosts, detach=False):
        ids = [each.controller_id for each in hosts]
        return host.admin.status(*management.attachment(2, ids, detach=detach))

    free = host.info().unvmcap
    assert host.admin.execute(*management.create(8, 0, 0, False, True)).result == 2
    assert (active(host), unpack_namespace_list(host.identify(0x10))) == ([1], [1, 2])
    assert (host.info().unvmcap, host.try_read(nsid=2)) == (free - 4096, Status.INVALID_NAMESPACE)
    assert attach(other) == Status.SUCCESS
    assert (other.event().kind, host.event()) == (EventKind.NAMESPACES_CHANGED, None)
    assert (active(host), active(other), other.try_read(nsid=2)) == ([1], [1, 2], Status.SUCCESS)
    assert host.identify(0x12, nsid=2)[:4] == bytes([1, 0, other.controller_id, 0])
    assert attach(other) == Status.NAMESPACE_ALREADY_ATTACHED
    assert attach(host, detach=True) == Status.NAMESPACE_NOT_ATTACHED
    assert attach(other, detach=True) == Status.SUCCESS
    assert active(other) == active(Host(target)) == [1]
    assert host.admin.status(management.delete(2)) == Status.SUCCESS
    assert (len(target.namespaces), attach(host)) == (1, Status.INVALID_NAMESPACE)

    too_large = management.create(free // 512 + 1, 0, 0, False, True)
    assert host.admin.status(*too_large) == Status.INSUFFICIENT_NAMESPACE_CAPACITY
    host.admin.execute(*management.create(8, 0, 0, False, False))
    assert attach(host, other) == Status.NAMESPACE_IS_PRIVATE
    stranger = management.attachment(2, [999], detach=False)
    assert host.admin.status(*stranger) == Status.INVALID_CONTROLLER_LIST


def test_a_rule_answers_what_the_target_does_not_know(target, host):
    sent = []
    target.on(AdminOpcode.GET_LOG_PAGE).respond(b"vendor")
    target.on(0x81).respond(lambda seen, data: sent.append(data), result=7)
    target.on(0x82).respond(lambda seen, data: seen.command.cdw10.to_bytes(16, "big"))
    target.on(IOOpcode.WRITE).respond()
    assert host.log(0xC0, 8) == b"vendor\0\0"
    for in_capsule in (False, True):
        answer = host.io.execute(Command(opcode=0x81), b"abcd", in_capsule=in_capsule)
        assert (answer.status, answer.result, sent.pop()) == (Status.SUCCESS, 7, b"abcd")
    assert host.io.fetch(Command(opcode=0x82, cdw10=5), 16)[-1] == 5
    assert (host.write(0, DATA), host.read(0)) == (Status.SUCCESS, bytes(512))


def test_what_a_responding_function_raises_reaches_the_test(target, host):
    rule = target.on(0x82).respond(lambda seen, data: "text")
    assert host.io.status(Command(opcode=0x82), read=4) == Status.INTERNAL_ERROR
    with pytest.raises(TypeError, match="data from a rule"):
        rule.wait(timeout=0)


def test_any_event_is_sent_on_request_and_in_order(target, host, other):
    discovery = Host(target, subsystem=nvme.DISCOVERY_NQN)
    vendor = nvme.AsyncEvent(type=7, information=1, log_page=LogPage(0xC0))
    host.admin.execute(admin.set_features(nvme.Feature.ASYNC_EVENT_CONFIGURATION, 0))
    target.send_event(vendor, port=host.port)
    target.send_event(0x0002)
    assert [host.event(), host.event().kind, host.event()] == [vendor, 0x200, None]
    assert [other.event().kind, other.event(), discovery.event()] == [0x200, None, None]
    target.send_event(vendor, subsystem=nvme.DISCOVERY_NQN)
    assert discovery.event() == vendor

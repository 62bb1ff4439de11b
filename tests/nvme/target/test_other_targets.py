"""The host against what controllers other than Linux's report, played by the scripted target."""

import dataclasses
import pickle
import time
import uuid

import pytest

import rdmapy
from rdmapy import nvme
from tests.support.nvme_target import connect, discover, open_queue

pytestmark = pytest.mark.device

IDENTIFY, LOG = nvme.AdminOpcode.IDENTIFY, nvme.AdminOpcode.GET_LOG_PAGE
NAMESPACE, CONTROLLER = 0, 1


@pytest.fixture
def target(rdma_address):
    with nvme.Target(rdma_address, 0, size=1 << 20) as target:
        yield target


def report(target, kind, changes, **options):
    """Have Identify carry these bytes at these offsets."""

    def edit(seen, data):
        data = bytearray(data)
        for offset, value in changes.items():
            data[offset : offset + len(value)] = value
        return bytes(data)

    chosen = target.on(IDENTIFY, when=lambda seen: seen.command.cdw10 & 0xFF == kind, **options)
    return chosen.replace_data(edit)


def test_a_host_id_that_is_given_is_sent(target):
    host_id = uuid.uuid4()
    with connect(target, host_id=host_id, io_queues=0) as ctrl:
        ask = nvme.Command(opcode=0x0A, cdw10=nvme.Feature.HOST_IDENTIFIER, cdw11=1)
        assert ctrl.admin.execute(ask, read=16).data == host_id.bytes
    with pytest.raises(TypeError, match="host_id"):
        connect(target, host_id=str(host_id))


def test_an_absent_namespace_is_one_error_on_both_sides_of_nn(target):
    with connect(target, io_queues=0) as ctrl:
        for nsid, status in (2, 0), (ctrl.info.nn + 1, nvme.Status.INVALID_NAMESPACE):
            with pytest.raises(nvme.InactiveNamespace, match=f"{nsid} is not active") as caught:
                ctrl.namespace(nsid)
            error = pickle.loads(pickle.dumps(caught.value))
            assert isinstance(error, ValueError)
            assert isinstance(error, nvme.CommandError)
            assert error.status == status
        target.on(IDENTIFY).fail(nvme.Status.INTERNAL_ERROR)
        with pytest.raises(nvme.CommandError) as caught:
            ctrl.namespace(1)
        assert type(caught.value) is nvme.CommandError


def test_the_default_size_of_a_load_follows_the_blocks(target):
    large = target.add_namespace(size=1 << 20, block_size=16384)
    report(target, NAMESPACE, {26: b"\x10", 128: b"\x08\x00"}, nsid=1)  # 512 + 8 bytes
    target.on(nvme.IOOpcode.READ, nsid=1).fail(nvme.Status.SUCCESS, do_not_retry=False)
    with connect(target) as ctrl:
        for nsid, size in (1, 8 * 520), (large.nsid, 16384):
            load = ctrl.namespace(nsid).run_load(count=2)
            assert (load.size, load.completed) == (size, 2)
            with pytest.raises(ValueError, match="size must be"):
                ctrl.namespace(nsid).run_load(count=2, size=4096)


def test_notices_and_the_keep_alive_time_follow_identify(target):
    kas, oaes = (100).to_bytes(2, "little"), (0x4B00).to_bytes(4, "little")
    report(target, CONTROLLER, {92: oaes, 320: kas})
    for asked, in_force in (None, None), (5, 10), (20, 20):
        with connect(target, io_queues=0, keep_alive=asked) as ctrl:
            assert ctrl.keep_alive == in_force
            assert ctrl.get_feature(nvme.Feature.ASYNC_EVENT_CONFIGURATION) == 0xB00


def test_discovery_reads_a_log_again_only_if_it_changed(target):
    names = [f"nqn.2026-12.test:s{number}" for number in range(8)]
    for name in names:
        target.add_subsystem(name)

    def at_a_later_page(**options):
        return target.on(LOG, when=lambda seen: seen.command.cdw12, **options)

    with at_a_later_page().fail(nvme.Status.INVALID_FIELD) as rule:
        with pytest.raises(nvme.CommandError, match="invalid field"):
            discover(target)
        assert rule.hits == 1
    at_a_later_page(times=1).call(
        lambda seen: [target.set_allowed_hosts([], subsystem=name) for name in names]
    )
    found = [entry.subsystem_nqn for entry in discover(target)]
    assert found == [nvme.DISCOVERY_NQN, target.subsystem]


def test_no_log_is_read_by_offsets_where_the_controller_has_none(target):
    report(target, CONTROLLER, {77: b"\1", 261: b"\0", 262: b"\xff"})  # 8 KiB, and a 16 KiB log
    with connect(target, io_queues=0) as ctrl:
        for length, offset in (64, 64), (8196, 0):
            with pytest.raises(ValueError, match="no offset"):
                ctrl.log_page(nvme.LogPage.ERROR, length, offset=offset)
        assert ctrl.error_log() == []
    for number in range(5):
        target.add_subsystem(f"nqn.2026-12.test:s{number}")
    assert len(discover(target)) == 7
    target.add_subsystem("nqn.2026-12.test:last")
    with pytest.raises(rdmapy.ProtocolError, match="no offset"):
        discover(target)
    assert not any(seen.command.cdw12 for seen in target.commands if seen.command.opcode == LOG)


def test_write_zeroes_deallocates_only_where_that_is_offered(target):
    report(target, NAMESPACE, {33: b"\0"}, skip=1)
    with connect(target) as ctrl:
        for offered in 1, 0:
            ctrl.namespace(1).write_zeroes(0, deallocate=True)
            assert target.commands[-1].command.cdw12 >> 25 == offered


def test_a_host_that_is_not_admitted_is_named_whatever_the_result(target):
    target.on(nvme.FabricsType.CONNECT).fail(nvme.Status.CONNECT_INVALID_HOST, result=0)
    with pytest.raises(nvme.CommandError, match="does not admit this host NQN") as caught:
        connect(target, host_nqn="nqn.2026-12.test:stranger")
    assert caught.value.field == "host_nqn"
    assert "nqn.2026-12.test:stranger" in str(caught.value)


def test_enabling_may_take_as_long_as_crto_says(target):
    def on_get(offset, **options):
        get = nvme.FabricsType.PROPERTY_GET
        return target.on(get, when=lambda seen: seen.command.cdw11 == offset, **options)

    def not_ready_yet(seen, completion):
        time.sleep(0.6)
        return dataclasses.replace(completion, result=0).pack()

    half_a_second, has_crto = 1 << 24, 1 << 59
    on_get(nvme.Property.CAPABILITIES).fail(0, result=127 | half_a_second | has_crto)
    on_get(nvme.Property.STATUS, times=2).replace_completion(not_ready_yet)
    with open_queue(target) as admin:
        admin.connect(target.subsystem)
        with pytest.raises(TimeoutError, match="did not become ready"):
            admin.enable()  # CRTO is refused, which leaves CAP.TO
        on_get(nvme.Property.READY_TIMEOUTS).fail(0, result=60)
        admin.enable()


def test_numbers_beyond_any_float_are_long_or_refused(target):
    huge = 10**400
    with pytest.raises(ValueError, match="keep_alive must be"):
        connect(target, keep_alive=huge)
    with pytest.raises(ValueError, match="finite"):
        target.on().delay(huge)
    with connect(target) as ctrl:
        assert ctrl.namespace(1).run_load(count=2, duration=huge).completed == 2

"""The host against what controllers other than Linux's report, played by the scripted target."""

import pickle
import uuid

import pytest

from rdmapy import nvme

pytestmark = pytest.mark.device

IDENTIFY, LOG = nvme.AdminOpcode.IDENTIFY, nvme.AdminOpcode.GET_LOG_PAGE
NAMESPACE, CONTROLLER = 0, 1


@pytest.fixture
def target(rdma_address):
    with nvme.Target(rdma_address, 0, size=1 << 20) as target:
        yield target


def connect(target, **options):
    options = {"subsystem": target.subsystem, "keep_alive": None, **options}
    return nvme.connect(target.address, port=target.port, **options)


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

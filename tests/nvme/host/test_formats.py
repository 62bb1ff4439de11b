"""Protection information and namespace management, on a scripted target.

For formats that it lacks, its blocks of 1024 bytes pass for 512 of data and 512 of metadata.
"""

import os
import struct

import pytest

from rdmapy import Access, nvme
from rdmapy.nvme import AdminOpcode, IOOpcode
from rdmapy.nvme.wire.protection import crc16
from tests.support.nvme_target import connect

pytestmark = pytest.mark.device

BLOCK = 1024
NAMESPACE, CONTROLLER, EXTENDED_FORMATS = 0, 1, 5
FLBAS, DPS, FIRST_FORMAT, FNA = 26, 29, 128, 524


@pytest.fixture
def target(rdma_address):
    with nvme.Target(rdma_address, 0, size=1 << 20, block_size=BLOCK) as target:
        yield target


def identifying(target, kind):
    return target.on(AdminOpcode.IDENTIFY, when=lambda seen: seen.command.cdw10 & 0xFF == kind)


def claim(target, kind, changes):
    def edit(seen, data):
        data = bytearray(data)
        for offset, value in changes.items():
            data[offset : offset + len(value)] = value
        return bytes(data)

    return identifying(target, kind).replace_data(edit)


def with_metadata(target, *, dps, flbas=0x10):
    layout = nvme.LBAFormat(ms=512, lbads=9).pack()
    return claim(
        target, NAMESPACE, {FLBAS: bytes([flbas]), DPS: bytes([dps]), FIRST_FORMAT: layout}
    )


def sent(target, opcode):
    return [s.command for s in target.commands if s.queue_id and s.command.opcode == opcode]


@pytest.mark.parametrize(("dps", "at"), [(1, BLOCK - 8), (0b1001, 512)])
def test_every_way_to_write_leaves_right_guards_and_tags(target, dps, at):
    with_metadata(target, dps=dps)
    with connect(target) as ctrl, ctrl.pd.allocate(BLOCK, Access.REMOTE_READ) as buffer:
        ns, raw = ctrl.namespace(1), ctrl.namespace(1, protection=False)
        data = bytearray(os.urandom(2 * BLOCK))
        given = bytes(data)
        ns.write(0, data)
        ns.submit_write(2, data).wait()
        ns.write(4, buffer)
        assert data == given
        assert [(c.cdw12 >> 26, c.cdw14) for c in sent(target, IOOpcode.WRITE)] == [
            (0b101, lba) for lba in (0, 2, 4)
        ]
        ns.run_load(count=4, size=2 * BLOCK, lba=5, write_fraction=1)
        load = ns.run_load(count=4, size=2 * BLOCK, lba=13, write_fraction=1, verify=True)
        assert load.verified_blocks == 8
        stored = raw.read(0, blocks=21)
        for lba in range(21):
            block = stored[lba * BLOCK :]
            assert struct.unpack_from(">H2xI", block, at) == (crc16(block[:at]), lba)
        assert stored[:at] + stored[at + 2 : at + 4] == given[:at] + given[at + 2 : at + 4]
        assert ns.read(0, blocks=22) == stored + bytes(BLOCK)
        ns.write_zeroes(30)
        assert [(c.cdw12 >> 26, c.cdw14) for c in sent(target, IOOpcode.WRITE_ZEROES)] == [(8, 30)]
        with pytest.raises(nvme.Unsupported, match="reference tags"):
            ns.copy(0, 40)


def test_a_damaged_or_misplaced_block_is_named_when_it_is_read(target):
    with_metadata(target, dps=1)
    with connect(target) as ctrl:
        ns, raw = ctrl.namespace(1), ctrl.namespace(1, protection=False)
        ns.write(0, b"x" * 3 * BLOCK)
        raw.write(1, b"y" + raw.read(1)[1:])
        for read in (
            lambda: ns.read(0, blocks=3),
            lambda: ns.read_into(1, bytearray(BLOCK)),
            lambda: ns.run_load(count=1),
        ):
            with pytest.raises(nvme.ProtectionError, match="block 1 of namespace 1 has the guard"):
                read()
        raw.write(1, raw.read(2))
        with pytest.raises(nvme.ProtectionError) as caught:
            ns.read(1)
        error = caught.value
        assert (error.lba, error.field, error.expected, error.found) == (1, "reference tag", 1, 2)
        ns.submit_read(2).wait()
        last = sent(target, IOOpcode.READ)[-1]
        assert (last.cdw12 >> 26, last.cdw14) == (0b101, 2)


def test_a_format_that_would_be_written_wrongly_is_only_read(target):
    identifying(target, EXTENDED_FORMATS).respond(bytes(12) + struct.pack("<I", 2 << 7) * 64)
    with connect(target) as ctrl:
        for flbas, why in (0x10, "a 64-bit guard"), (0, "metadata apart from each block"):
            with with_metadata(target, dps=1, flbas=flbas):
                ns = ctrl.namespace(1)
            for write in (
                lambda ns: ns.write(0, bytes(ns.block_size)),
                lambda ns: ns.submit_write(0, bytes(ns.block_size)),
                lambda ns: ns.write_zeroes(0),
                lambda ns: ns.copy(0, 1),
                lambda ns: ns.run_load(count=1, write_fraction=0.5),
            ):
                with pytest.raises(nvme.Unsupported, match=why):
                    write(ns)
            if flbas:
                assert ns.read(0) == bytes(BLOCK)
                ns.compare(0, bytes(BLOCK))
    assert not sent(target, IOOpcode.WRITE)


def test_a_namespace_is_made_formatted_and_deleted(target):
    with connect(target) as ctrl:
        first, nsid = ctrl.namespace(1), ctrl.create_namespace(blocks=100)
        assert ctrl.namespace_ids() == [1]
        ctrl.attach_namespace(nsid)
        plain = ctrl.namespace(nsid)
        index = plain.info.lba_formats.index(nvme.LBAFormat(ms=8, lbads=9))
        with pytest.raises(nvme.CommandError, match=rf"Format NVM \(namespace {nsid}\)"):
            ctrl.format_namespace(nsid, lba_format=63)
        load = plain.run_load(count=1, write_fraction=1, verify=True)
        ctrl.format_namespace(nsid, lba_format=index, protection_type=1)
        for call in (
            lambda: plain.read(0),
            lambda: plain.verify(load),
            plain.flush,
            plain.descriptors,
        ):
            with pytest.raises(ValueError, match="was formatted; get it anew"):
                call()
        protected = ctrl.namespace(nsid)
        protected.write(1, b"x" * 520)
        assert protected.read(1)[512:] == struct.pack(">H2sI", crc16(b"x" * 512), b"xx", 1)
        ctrl.detach_namespace(nsid)
        assert ctrl.namespace_ids() == [1]
        ctrl.delete_namespace(nsid)
        with pytest.raises(ValueError, match="was deleted"):
            protected.read(0)
        assert first.read(0) == bytes(BLOCK)


def test_a_format_that_reaches_every_namespace_has_to_be_allowed(target):
    claim(target, CONTROLLER, {FNA: b"\1"})
    formats = target.on(AdminOpcode.FORMAT_NVM).respond()
    with connect(target) as ctrl:
        ns = ctrl.namespace(1)
        with pytest.raises(nvme.Unsupported, match="every namespace"):
            ctrl.format_namespace(2, lba_format=0)
        assert formats.hits == 0
        ctrl.format_namespace(2, lba_format=0, allow_all=True)
        with pytest.raises(ValueError, match="was formatted"):
            ns.read(0)

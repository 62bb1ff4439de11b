"""Namespaces with protection information."""

import dataclasses
import random
import struct

import pytest

from rdmapy.nvme import Status
from rdmapy.nvme.wire import nvm
from rdmapy.nvme.wire.protection import crc16

ACT, GUARD, APPLICATION, REFERENCE = (1 << bit for bit in (29, 28, 27, 26))
DATA = random.Random(15).randbytes(512)  # with a guard that is not 0


def asking(command, control, **fields):
    fields = {"cdw12": command.cdw12 | control, "cdw14": command.lba, **fields}
    return dataclasses.replace(command, **fields)


def block(reference, application=0, data=DATA):
    return data + struct.pack(">HHI", crc16(data), application, reference)


@pytest.fixture
def namespace(target):
    return target.add_namespace(size=1 << 20, protection=1)


def test_blocks_keep_their_protection_and_a_change_behind_it_is_found(host, namespace):
    info = host.namespace_info(2)
    assert (info.nsze, info.dps, info.flbas, info.lba_formats[0].ms) == (2048, 1, 0x10, 8)
    read, data = asking(nvm.read(2, 5, 2), GUARD | REFERENCE), block(5) + block(6)
    assert host.io.fetch(read, 1040) == (bytes(512) + b"\xff" * 8) * 2
    assert host.io.status(asking(nvm.write(2, 5, 2), GUARD | REFERENCE), data) == Status.SUCCESS
    assert host.io.fetch(read, 1040) == data
    assert host.io.status(nvm.compare(2, 5, 1), block(9)) == Status.SUCCESS
    assert host.io.status(nvm.compare(2, 4, 1), block(4)) == Status.COMPARE_FAILURE
    assert (namespace.read(5), namespace.read_metadata(5)) == (DATA, block(5)[512:])
    namespace.write(6, bytes(512))
    assert host.io.status(read, read=1040) == Status.GUARD_CHECK_ERROR
    assert host.io.status(asking(nvm.verify(2, 5, 2), GUARD)) == Status.GUARD_CHECK_ERROR
    assert host.io.status(nvm.read(2, 5, 2), read=1040) == Status.SUCCESS
    host.io.execute(*nvm.deallocate(2, [(6, 1)]))
    assert host.io.fetch(read, 1040) == block(5) + bytes(512) + b"\xff" * 8


@pytest.mark.parametrize(
    ("data", "fields", "status"),
    [
        (b"?" + block(5, 7)[1:-8] + b"\0\0" + block(5, 7)[-6:], {}, Status.GUARD_CHECK_ERROR),
        (block(5, 8), {}, Status.APPLICATION_TAG_CHECK_ERROR),
        (block(6, 7), {}, Status.REFERENCE_TAG_CHECK_ERROR),
        (block(6, 7), {"cdw14": 6}, Status.INVALID_PROTECTION_INFORMATION),
        (DATA, {}, Status.INVALID_SGL_LENGTH),
    ],
    ids=["guard", "application tag", "reference tag", "command's tag", "no metadata"],
)
def test_a_write_that_fails_a_check_is_not_stored(host, namespace, data, fields, status):
    write = asking(nvm.write(2, 5, 1), GUARD | APPLICATION | REFERENCE, cdw15=0x00FF_0107, **fields)
    assert host.io.status(write, data) == status
    assert namespace.read(5) == bytes(512)
    assert host.io.status(dataclasses.replace(write, cdw14=5), block(5, 7)) == Status.SUCCESS


@pytest.mark.parametrize(("protection", "tags"), [(1, (5, 6)), (2, (5, 6)), (3, (5, 5))])
def test_the_controller_makes_and_strips_it_on_request(target, host, protection, tags):
    target.add_namespace(size=1 << 20, protection=protection)
    assert host.io.status(asking(nvm.write(2, 5, 2), ACT), DATA * 2) == Status.SUCCESS
    assert host.io.fetch(nvm.read(2, 5, 2), 1040) == b"".join(map(block, tags))
    assert host.io.fetch(asking(nvm.read(2, 5, 2), ACT | GUARD), 1024) == DATA * 2
    copy, ranges = nvm.copy(2, [(5, 1)], 900)
    assert host.io.status(asking(copy, ACT | ACT >> 14), ranges) == Status.SUCCESS
    assert host.io.fetch(nvm.read(2, 900, 1), 520) == block(900)
    assert host.io.status(asking(nvm.write_zeroes(2, 5, 600), ACT)) == Status.SUCCESS
    last = block(5 if protection == 3 else 604, data=bytes(512))
    assert host.io.fetch(nvm.read(2, 604, 1), 520) == last

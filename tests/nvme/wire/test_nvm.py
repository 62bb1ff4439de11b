import pytest

from rdmapy.errors import FormatError
from rdmapy.nvme.wire import nvm
from rdmapy.nvme.wire.command import Command, fill
from tests.nvme.wire import captured


def test_a_read_is_built_as_linux_builds_it():
    assert fill(nvm.read(1, 24, 8), 15, Command.unpack(captured.READ).sgl) == captured.READ


@pytest.mark.parametrize(
    ("build", "opcode"), [(nvm.write, 1), (nvm.read, 2), (nvm.compare, 5), (nvm.write_zeroes, 8)]
)
def test_the_largest_lba_and_count_survive_the_wire(build, opcode):
    command = Command.unpack(build(1, (1 << 64) - 2, 65536).pack())
    assert (command.opcode, command.lba, command.blocks) == (opcode, (1 << 64) - 2, 65536)


def test_options_lie_above_the_block_count():
    assert nvm.write(1, 0, 2, force_unit_access=True).cdw12 == 0x4000_0001
    assert nvm.write_zeroes(1, 0, 2, deallocate=True).cdw12 == 0x0200_0001
    assert nvm.flush(3) == Command(opcode=0, nsid=3)


@pytest.mark.parametrize(("lba", "blocks"), [(0, 0), (0, 65537), (-1, 1), (1 << 64, 1)])
def test_a_range_that_does_not_fit_is_refused(lba, blocks):
    with pytest.raises(ValueError, match="must be from"):
        nvm.read(1, lba, blocks)


def test_deallocation_counts_ranges_from_zero_and_blocks_from_one():
    command, data = nvm.deallocate(1, [(0x10, 8), (1 << 40, 1)])
    assert (command.opcode, command.cdw10, command.cdw11) == (9, 1, 4)
    assert data[:16] == bytes.fromhex("00000000 08000000 1000000000000000")
    assert nvm.deallocates(command)
    assert nvm.parse_ranges(command, data + bytes(4064)) == [(0x10, 8), (1 << 40, 1)]


@pytest.mark.parametrize("count", [0, 257])
def test_the_number_of_ranges_is_limited(count):
    with pytest.raises(ValueError, match="number of ranges"):
        nvm.deallocate(1, [(0, 1)] * count)


def test_a_hosts_range_count_is_checked_against_its_data():
    with pytest.raises(FormatError, match="256 ranges need 4096 bytes, but got 16"):
        nvm.parse_ranges(Command(opcode=9, cdw10=255), bytes(16))

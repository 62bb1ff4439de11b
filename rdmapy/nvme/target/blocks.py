"""The commands of an I/O queue."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from rdmapy.nvme.target.catalog import TargetNamespace
from rdmapy.nvme.target.controller import Controller
from rdmapy.nvme.target.task import Refusal, Task
from rdmapy.nvme.wire import nvm
from rdmapy.nvme.wire.opcodes import ALL_NAMESPACES, IOOpcode
from rdmapy.nvme.wire.status import Status


def execute(task: Task) -> None:
    controller = task.queue.controller
    assert controller is not None
    handler = _HANDLERS.get(task.opcode)
    namespace = controller.subsystem.namespaces.get(task.nsid)
    if handler is None:
        raise Refusal(Status.INVALID_OPCODE)
    if namespace is not None:
        handler(task, controller, namespace)
    elif handler is _flush and task.nsid == ALL_NAMESPACES:
        controller.subsystem.flush()
        task.complete()
    else:
        raise Refusal(Status.INVALID_NAMESPACE)


def _extent(task: Task, namespace: TargetNamespace) -> tuple[int, int]:
    """The offset and length, in bytes, of the blocks that the command names."""
    blocks = (task.control & 0xFFFF) + 1
    if task.lba + blocks > namespace.blocks:
        raise Refusal(Status.LBA_OUT_OF_RANGE)
    task.block_size = block_size = namespace.block_size
    return task.lba * block_size, blocks * block_size


def _read(task: Task, controller: Controller, namespace: TargetNamespace) -> None:
    offset, length = _extent(task, namespace)
    task.give(length, partial(namespace._storage.read_into, offset))
    subsystem = controller.subsystem
    subsystem.reads += 1
    subsystem.bytes_read += length


def _write(task: Task, controller: Controller, namespace: TargetNamespace) -> None:
    offset, length = _extent(task, namespace)

    def store(data: memoryview) -> None:
        namespace._storage.write(offset, data)
        subsystem = controller.subsystem
        subsystem.writes += 1
        subsystem.bytes_written += length
        _complete_write(task, controller, namespace)

    task.fetch(length, store)


def _write_zeroes(task: Task, controller: Controller, namespace: TargetNamespace) -> None:
    namespace._storage.zero(*_extent(task, namespace))
    _complete_write(task, controller, namespace)


def _complete_write(task: Task, controller: Controller, namespace: TargetNamespace) -> None:
    if task.control & nvm.FORCE_UNIT_ACCESS or not controller.caches_writes:
        namespace._storage.flush()
    task.complete()


def _compare(task: Task, controller: Controller, namespace: TargetNamespace) -> None:
    offset, length = _extent(task, namespace)

    def compare(data: memoryview) -> None:
        stored = bytearray(length)
        namespace._storage.read_into(offset, memoryview(stored))
        if stored != data:
            raise Refusal(Status.COMPARE_FAILURE)
        task.complete()

    task.fetch(length, compare)


def _flush(task: Task, controller: Controller, namespace: TargetNamespace) -> None:
    namespace._storage.flush()
    task.complete()


def _manage_dataset(task: Task, controller: Controller, namespace: TargetNamespace) -> None:
    command = task.command

    def deallocate(data: memoryview) -> None:
        ranges = nvm.parse_ranges(command, data)
        if any(lba + blocks > namespace.blocks for lba, blocks in ranges):
            raise Refusal(Status.LBA_OUT_OF_RANGE)
        for lba, blocks in ranges if nvm.deallocates(command) else ():
            namespace._storage.zero(lba * namespace.block_size, blocks * namespace.block_size)
        task.complete()

    # Linux may offer room for all 256 ranges, since some drives read that much.
    offered = task.sgl & 0xFFFFFF
    needed = nvm.ranges_length(command)
    task.fetch(offered if needed <= offered <= 4096 else needed, deallocate)


_HANDLERS: dict[int, Callable[[Task, Controller, TargetNamespace], None]] = {
    int(IOOpcode.FLUSH): _flush,
    int(IOOpcode.WRITE): _write,
    int(IOOpcode.READ): _read,
    int(IOOpcode.COMPARE): _compare,
    int(IOOpcode.WRITE_ZEROES): _write_zeroes,
    int(IOOpcode.DATASET_MANAGEMENT): _manage_dataset,
}

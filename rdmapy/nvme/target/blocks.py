"""The commands of an I/O queue."""

from __future__ import annotations

import functools
from collections.abc import Callable

from rdmapy._base.records import struct_of
from rdmapy.nvme.target import reservations
from rdmapy.nvme.target.access import admit
from rdmapy.nvme.target.controller import Controller
from rdmapy.nvme.target.namespace import Namespace
from rdmapy.nvme.target.protected_blocks import Access
from rdmapy.nvme.target.task import Refusal, Task
from rdmapy.nvme.wire import nvm
from rdmapy.nvme.wire.opcodes import IOOpcode
from rdmapy.nvme.wire.status import Status

COPY_RANGES = 128
WRITES = {IOOpcode.WRITE, IOOpcode.WRITE_ZEROES, IOOpcode.DATASET_MANAGEMENT, IOOpcode.COPY}

_unpack_blocks = struct_of(nvm.BlockFields, "lba", "more_blocks", "control").unpack_from
_FORCE_UNIT_ACCESS = nvm.FORCE_UNIT_ACCESS >> 16  # `control` is the upper half of the dword
_READ, _WRITE, _COMPARE = int(IOOpcode.READ), int(IOOpcode.WRITE), int(IOOpcode.COMPARE)
_BLOCK_COMMANDS = {_READ, _WRITE, _COMPARE, int(IOOpcode.WRITE_ZEROES), int(IOOpcode.VERIFY)}


def execute(task: Task) -> None:
    controller, opcode = task.queue.controller, task.opcode
    assert controller is not None
    namespace = controller.namespaces.get(task.nsid)
    if opcode not in _BLOCK_COMMANDS:
        _execute_without_blocks(task, controller, namespace)
        return
    if namespace is None:
        raise Refusal(Status.INVALID_NAMESPACE)
    if namespace.guarded:
        admit(task, controller, namespace)
        if namespace.metadata:
            Access(task, controller, namespace).execute()
            return
    lba, more_blocks, control = _unpack_blocks(task.capsule)
    if lba + more_blocks >= namespace.blocks:
        raise Refusal(Status.LBA_OUT_OF_RANGE)
    size = namespace.block_size
    offset, length = lba * size, (more_blocks + 1) * size
    if opcode == _READ:
        task.give(namespace.storage.read, offset, length)
        usage = namespace.usage
        usage.reads += 1
        usage.bytes_read += length
        return
    syncs = control & _FORCE_UNIT_ACCESS or not controller.caches_writes
    task.place = namespace, offset, syncs
    if opcode == _WRITE:
        task.fetch(length, _store)
    elif opcode == _COMPARE:
        task.fetch(length, _compare)
    elif opcode == IOOpcode.WRITE_ZEROES:
        task.take(functools.partial(_zero, length), memoryview(b""))
    elif length > task.queue.max_transfer:
        raise Refusal(Status.INVALID_FIELD)
    else:
        namespace.storage.read(offset, length)
        task.complete()


def _zero(length: int, task: Task, _: memoryview) -> None:
    namespace, offset, syncs = task.place
    namespace.storage.zero(offset, length)
    if syncs:
        namespace.storage.flush_range(offset, length)
    task.complete()


def _store(task: Task, data: memoryview) -> None:
    namespace, offset, syncs = task.place
    namespace.storage.write(offset, data)
    usage = namespace.usage
    usage.writes += 1
    usage.bytes_written += len(data)
    if syncs:
        namespace.storage.flush_range(offset, len(data))
    task.complete()


def _compare(task: Task, data: memoryview) -> None:
    namespace, offset, _ = task.place
    if bytes(namespace.storage.read(offset, len(data))) != bytes(data):
        raise Refusal(Status.COMPARE_FAILURE)
    task.complete()


def _execute_without_blocks(
    task: Task, controller: Controller, namespace: Namespace | None
) -> None:
    handler = _HANDLERS.get(task.opcode)
    if handler is None:
        raise Refusal(Status.INVALID_OPCODE)
    if namespace is not None:
        admit(task, controller, namespace)
        handler(task, controller, namespace)
    elif task.opcode == IOOpcode.FLUSH:
        for each in controller.named_by(task.nsid):
            admit(task, controller, each)
            each.storage.flush()
        task.complete()
    else:
        raise Refusal(Status.INVALID_NAMESPACE)


def _flush(task: Task, controller: Controller, namespace: Namespace) -> None:
    namespace.storage.flush()
    task.complete()


def _copy(task: Task, controller: Controller, namespace: Namespace) -> None:
    command, most = task.command, task.queue.max_transfer // namespace.block_size
    if nvm.copy_format(command):
        raise Refusal(Status.INVALID_FIELD)

    def copy(task: Task, data: memoryview) -> None:
        sources, size = nvm.parse_copy(command, data), namespace.block_size
        total = sum(blocks for _, blocks in sources)
        if len(sources) > COPY_RANGES or total > most:
            raise Refusal(Status.COMMAND_SIZE_LIMIT_EXCEEDED)
        for lba, blocks in (*sources, (command.lba, total)):
            namespace.check_range(lba, blocks)
        if namespace.metadata:
            Access(task, controller, namespace).copy(sources)
            return
        read = namespace.storage.read
        whole = b"".join(read(lba * size, blocks * size) for lba, blocks in sources)
        syncs = command.cdw12 & nvm.FORCE_UNIT_ACCESS or not controller.caches_writes
        task.place = namespace, command.lba * size, syncs
        _store(task, memoryview(whole))

    task.fetch(nvm.copy_length(command), copy)


def _manage_dataset(task: Task, controller: Controller, namespace: Namespace) -> None:
    command = task.command

    def deallocate(task: Task, data: memoryview) -> None:
        ranges = nvm.parse_ranges(command, data)
        for lba, blocks in ranges:
            namespace.check_range(lba, blocks)
        for lba, blocks in ranges if nvm.deallocates(command) else ():
            span = lba * namespace.stride, blocks * namespace.stride
            namespace.storage.zero(*span)
            if not controller.caches_writes:
                namespace.storage.flush_range(*span)
        task.complete()

    # Linux may offer room for all 256 ranges, since some drives read that much.
    offered = command.sgl.length if command.sgl else 0
    needed = nvm.ranges_length(command)
    task.fetch(offered if needed <= offered <= 4096 else needed, deallocate)


_HANDLERS: dict[int, Callable[[Task, Controller, Namespace], None]] = {
    IOOpcode.FLUSH: _flush,
    IOOpcode.DATASET_MANAGEMENT: _manage_dataset,
    IOOpcode.COPY: _copy,
    IOOpcode.RESERVATION_REGISTER: reservations.change,
    IOOpcode.RESERVATION_ACQUIRE: reservations.change,
    IOOpcode.RESERVATION_RELEASE: reservations.change,
    IOOpcode.RESERVATION_REPORT: reservations.report,
}
OPCODES = _BLOCK_COMMANDS | set(_HANDLERS)

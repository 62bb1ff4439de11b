"""The commands of an I/O queue."""

from __future__ import annotations

import functools

from rdmapy._base.records import struct_of
from rdmapy.nvme.target.access import admit
from rdmapy.nvme.target.controller import Controller
from rdmapy.nvme.target.namespace import Namespace
from rdmapy.nvme.target.task import Refusal, Task
from rdmapy.nvme.wire import nvm
from rdmapy.nvme.wire.opcodes import ALL_NAMESPACES, IOOpcode
from rdmapy.nvme.wire.status import Status

_unpack_blocks = struct_of(nvm.BlockFields, "lba", "more_blocks", "control").unpack_from
_FORCE_UNIT_ACCESS = nvm.FORCE_UNIT_ACCESS >> 16  # `control` is the upper half of the dword
_READ, _WRITE, _COMPARE = int(IOOpcode.READ), int(IOOpcode.WRITE), int(IOOpcode.COMPARE)
_BLOCK_COMMANDS = {_READ, _WRITE, _COMPARE, int(IOOpcode.WRITE_ZEROES)}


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
    else:
        task.take(functools.partial(_zero, length), memoryview(b""))


def _zero(length: int, task: Task, _: memoryview) -> None:
    namespace, offset, syncs = task.place
    namespace.storage.zero(offset, length)
    if syncs:
        namespace.storage.flush()
    task.complete()


def _store(task: Task, data: memoryview) -> None:
    namespace, offset, syncs = task.place
    namespace.storage.write(offset, data)
    usage = namespace.usage
    usage.writes += 1
    usage.bytes_written += len(data)
    if syncs:
        namespace.storage.flush()
    task.complete()


def _compare(task: Task, data: memoryview) -> None:
    namespace, offset, _ = task.place
    if bytes(namespace.storage.read(offset, len(data))) != bytes(data):
        raise Refusal(Status.COMPARE_FAILURE)
    task.complete()


def _execute_without_blocks(
    task: Task, controller: Controller, namespace: Namespace | None
) -> None:
    flushes = task.opcode == IOOpcode.FLUSH
    if not flushes and task.opcode != IOOpcode.DATASET_MANAGEMENT:
        raise Refusal(Status.INVALID_OPCODE)
    if namespace is None and not (flushes and task.nsid == ALL_NAMESPACES):
        raise Refusal(Status.INVALID_NAMESPACE)
    if namespace is not None:
        admit(task, controller, namespace)
    if namespace is not None and not flushes:
        _manage_dataset(task, namespace)
    else:
        (controller.subsystem if namespace is None else namespace.storage).flush()
        task.complete()


def _manage_dataset(task: Task, namespace: Namespace) -> None:
    command = task.command

    def deallocate(task: Task, data: memoryview) -> None:
        ranges = nvm.parse_ranges(command, data)
        if any(lba + blocks > namespace.blocks for lba, blocks in ranges):
            raise Refusal(Status.LBA_OUT_OF_RANGE)
        for lba, blocks in ranges if nvm.deallocates(command) else ():
            namespace.storage.zero(lba * namespace.block_size, blocks * namespace.block_size)
        task.complete()

    # Linux may offer room for all 256 ranges, since some drives read that much.
    offered = command.sgl.length if command.sgl else 0
    needed = nvm.ranges_length(command)
    task.fetch(offered if needed <= offered <= 4096 else needed, deallocate)

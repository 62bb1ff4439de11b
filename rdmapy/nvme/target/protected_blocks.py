"""The commands that name blocks, on a namespace with metadata."""

from __future__ import annotations

from collections.abc import Sequence

from rdmapy.nvme.target.controller import Controller
from rdmapy.nvme.target.namespace import Namespace
from rdmapy.nvme.target.protection import METADATA_SIZE, Block, Checks, inverted, join, split
from rdmapy.nvme.target.task import Refusal, Task
from rdmapy.nvme.wire import nvm
from rdmapy.nvme.wire.opcodes import IOOpcode
from rdmapy.nvme.wire.protection import CHECK_APPLICATION_TAG
from rdmapy.nvme.wire.status import Status

_ZEROED_AT_ONCE = 256
_READ_CONTROL_SHIFT = 14  # from where a Copy has PRINFO for its sources to where others have it


class Access:
    """One command. It keeps the format that it was admitted under, should a Format come between."""

    def __init__(self, task: Task, controller: Controller, namespace: Namespace) -> None:
        self._task, self._namespace, self._command = task, namespace, task.command
        self._size, self._stride = namespace.block_size, namespace.stride
        self._checks = Checks.of(self._command, namespace.protection)
        self._syncs = self._command.cdw12 & nvm.FORCE_UNIT_ACCESS or not controller.caches_writes

    def execute(self) -> None:
        task, command, acts = self._task, self._command, self._checks.controller_acts
        self._namespace.check_range(command.lba, command.blocks)
        length = command.blocks * (self._size if acts else self._stride)
        if task.opcode == IOOpcode.WRITE_ZEROES:
            task.take(self._zero, memoryview(b""))
        elif command.blocks * self._size > task.queue.max_transfer:
            raise Refusal(Status.INVALID_FIELD)
        elif task.opcode == IOOpcode.WRITE:
            task.fetch(length, self._write)
        elif task.opcode == IOOpcode.READ:
            blocks = self._load(command.lba, command.blocks, self._checks)
            data = b"".join(block.data for block in blocks) if acts else join(blocks)
            task.give_bytes(data, length)
            self._namespace.usage.reads += 1
            self._namespace.usage.bytes_read += len(blocks) * self._size
        elif acts:
            raise Refusal(Status.INVALID_FIELD)
        elif task.opcode == IOOpcode.COMPARE:
            task.fetch(length, self._compare)
        else:
            self._load(command.lba, command.blocks, self._checks)
            task.complete()

    def copy(self, sources: Sequence[tuple[int, int]]) -> None:
        """The sources' reference tags are held against their LBAs. Their other tag is ignored."""
        protection = self._checks.type
        control = self._command.cdw12 << _READ_CONTROL_SHIFT if protection else 0
        reading = Checks(protection, control & ~CHECK_APPLICATION_TAG, 0)
        if reading.controller_acts != self._checks.controller_acts:
            raise Refusal(Status.INVALID_FIELD)
        blocks = [
            block
            for lba, count in sources
            for block in self._load(lba, count, reading._replace(reference_tag=lba))
        ]
        if reading.controller_acts:
            blocks = self._checks.generate([block.data for block in blocks])
        self._checks.check(blocks)
        self._store(blocks)

    def _load(self, lba: int, count: int, checks: Checks) -> list[Block]:
        stored = self._namespace.storage.read(lba * self._stride, count * self._stride)
        blocks = inverted(split(stored, self._size))
        checks.check(blocks)
        return blocks

    def _store(self, blocks: Sequence[Block]) -> None:
        self._put(self._command.lba, blocks)
        self._finish(len(blocks))

    def _put(self, lba: int, blocks: Sequence[Block]) -> None:
        self._namespace.storage.write(lba * self._stride, memoryview(join(inverted(blocks))))

    def _finish(self, blocks: int) -> None:
        if self._syncs:
            stride = self._stride
            self._namespace.storage.flush_range(self._command.lba * stride, blocks * stride)
        self._task.complete()

    def _write(self, task: Task, view: memoryview) -> None:
        size, usage = self._size, self._namespace.usage
        if self._checks.controller_acts:
            starts = range(0, len(view), size)
            blocks = self._checks.generate([bytes(view[at : at + size]) for at in starts])
        else:
            self._checks.check(blocks := split(view, size))
        usage.writes += 1
        usage.bytes_written += len(blocks) * size
        self._store(blocks)

    def _zero(self, task: Task, _: memoryview) -> None:
        command, checks, zeros = self._command, self._checks, bytes(self._size)
        for first in range(0, command.blocks, _ZEROED_AT_ONCE):
            count = min(command.blocks - first, _ZEROED_AT_ONCE)
            if checks.controller_acts:
                self._put(command.lba + first, checks.generate([zeros] * count, first))
            else:
                self._put(command.lba + first, [Block(zeros, bytes(METADATA_SIZE))] * count)
        self._finish(command.blocks)

    def _compare(self, task: Task, view: memoryview) -> None:
        self._checks.check(given := split(view, self._size))
        stored = self._load(self._command.lba, len(given), self._checks)
        fields = 1 if self._checks.type else 2  # protection information is not compared
        if any(a[:fields] != b[:fields] for a, b in zip(given, stored, strict=True)):
            raise Refusal(Status.COMPARE_FAILURE)
        task.complete()

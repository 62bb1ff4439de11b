"""I/O on a namespace."""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from rdmapy._base.checks import BytesLike, byte_view, integer
from rdmapy._base.waiting import Exchange, deadline_after
from rdmapy.errors import ProtocolError
from rdmapy.nvme.host.methods import DEFAULT_TIMEOUT, blocking
from rdmapy.nvme.host.request import Request
from rdmapy.nvme.host.transfer import transfer
from rdmapy.nvme.load import runs
from rdmapy.nvme.load.result import LoadResult
from rdmapy.nvme.transport.memory import Data
from rdmapy.nvme.transport.queue_core import Capsule, QueueCore
from rdmapy.nvme.wire import admin, nvm
from rdmapy.nvme.wire.command import USES_SGL
from rdmapy.nvme.wire.identify import IDENTIFY_SIZE, NamespaceInfo, format_in_use
from rdmapy.nvme.wire.namespaces import NamespaceDescriptors
from rdmapy.nvme.wire.opcodes import IdentifyType, IOOpcode
from rdmapy.nvme.wire.sgl import KEYED
from rdmapy.verbs.buffer import Buffer
from rdmapy.verbs.enums import Access

if TYPE_CHECKING:
    from rdmapy.nvme.host.controller import Controller

# Up to here a copy costs less than a registration.
_LONGEST_COPY = 64 << 10
_METADATA_IN_BLOCK = 1 << 4  # of FLBAS
_READ, _WRITE, _COMPARE = IOOpcode.READ, IOOpcode.WRITE, IOOpcode.COMPARE
# As `wire.nvm` builds them, at a tenth of the cost: opcode, flags, nsid, SGL type, LBA, dword 12.
_pack_io = struct.Struct("<BB2xI31xBQI12x").pack

_Memory = memoryview | Buffer


class Namespace:
    """Made by `Controller.namespace`. It goes on working after a reconnect or a reset.

    Data is bytes, an array, a `Buffer` or any other buffer, in whole blocks. Calls that wait split
    it at the transfer limit, and take the I/O queues in turn unless given a `queue_id`.

    Nothing touches your memory after such a call has returned or raised. Where the target reaches
    it in place (`read_into`, a `Buffer`, or a write of more than 64 KiB), that means that a timeout
    or Ctrl-C loses the controller. Otherwise the command stays outstanding and all goes on.
    """

    def __init__(self, controller: Controller, nsid: int, info: NamespaceInfo) -> None:
        self._controller, self._nsid, self._info = controller, nsid, info
        layout = format_in_use(info)
        self._block_size = 1 << layout.lbads
        if info.flbas & _METADATA_IN_BLOCK:
            self._block_size += layout.ms
        self._blocks = info.nsze
        self._turns = itertools.count()
        self._identified_on = controller._association
        if self._block_size > controller.max_transfer:
            raise ProtocolError(
                f"namespace {nsid} has blocks of {self._block_size} bytes, but the controller "
                f"moves at most {controller.max_transfer} at once"
            )

    @property
    def nsid(self) -> int:
        """Its id."""
        return self._nsid

    @property
    def block_size(self) -> int:
        """The bytes in a block, with any metadata that travels inside it."""
        return self._block_size

    @property
    def blocks(self) -> int:
        """How many blocks it has."""
        return self._blocks

    @property
    def info(self) -> NamespaceInfo:
        """Identify Namespace, as it was when this object was made."""
        return self._info

    @blocking
    def descriptors(
        self, *, timeout: float | None = DEFAULT_TIMEOUT
    ) -> Exchange[NamespaceDescriptors]:
        """Its UUID and other identifiers."""
        command = admin.identify(IdentifyType.NAMESPACE_DESCRIPTORS, nsid=self._nsid)
        core = self._controller._association.admin
        raw = yield from core.fetch(command, IDENTIFY_SIZE, deadline_after(timeout))
        return NamespaceDescriptors.unpack(raw)

    @blocking
    def read(
        self,
        lba: int,
        *,
        blocks: int = 1,
        queue_id: int | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Exchange[bytes]:
        """The contents of `blocks` blocks."""
        capsules = self._capsules(_READ, *self._range(lba, blocks), None)
        return transfer(self._queue(queue_id), capsules, deadline_after(timeout))

    @blocking
    def read_into(
        self,
        lba: int,
        buffer: BytesLike | Buffer,
        *,
        queue_id: int | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Exchange[None]:
        """Have the target fill all of `buffer`, with no copy."""
        return self._move(_READ, lba, buffer, 0, queue_id, timeout)

    @blocking
    def write(
        self,
        lba: int,
        data: BytesLike | Buffer,
        *,
        force_unit_access: bool = False,
        queue_id: int | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Exchange[None]:
        """Write all of `data`. With `force_unit_access` it is on the media when this returns."""
        control = nvm.FORCE_UNIT_ACCESS if force_unit_access else 0
        return self._move(_WRITE, lba, data, control, queue_id, timeout)

    @blocking
    def compare(
        self,
        lba: int,
        data: BytesLike | Buffer,
        *,
        queue_id: int | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Exchange[None]:
        """Have the controller compare its blocks with `data`.

        Raises:
            CommandError: with `Status.COMPARE_FAILURE` if they differ.
        """
        return self._move(_COMPARE, lba, data, 0, queue_id, timeout)

    @blocking
    def flush(
        self, *, queue_id: int | None = None, timeout: float | None = DEFAULT_TIMEOUT
    ) -> Exchange[None]:
        """Put every write that has been answered on the media."""
        yield from self._queue(queue_id).execute(nvm.flush(self._nsid), deadline_after(timeout))

    @blocking
    def write_zeroes(
        self,
        lba: int,
        *,
        blocks: int = 1,
        deallocate: bool = False,
        queue_id: int | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Exchange[None]:
        """Make blocks read as zeros. `deallocate` lets the controller free them as well."""
        deadline, association = deadline_after(timeout), self._controller._association
        lba, blocks = self._range(lba, blocks)
        core, most = self._queue(queue_id), nvm.MAX_BLOCKS
        yield from self._check_format(deadline)
        if shift := (yield from association.fetch_nvm_limits(deadline)).wzsl:
            size = association.capabilities.min_page_size << shift
            most = min(most, max(size // self._block_size, 1))
        commands = (
            nvm.write_zeroes(self._nsid, *part, deallocate=deallocate)
            for part in _split(lba, blocks, most)
        )
        yield from transfer(core, map(Capsule.of, commands), deadline)

    @blocking
    def deallocate(
        self,
        lba: int,
        *,
        blocks: int = 1,
        queue_id: int | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Exchange[None]:
        """Tell the controller that blocks are unused. `info.dlfeat` says what they then read as."""
        deadline = deadline_after(timeout)
        lba, blocks = self._range(lba, blocks)
        core = self._queue(queue_id)
        yield from self._check_format(deadline)
        limits = yield from self._controller._association.fetch_nvm_limits(deadline)
        most = min(filter(None, (limits.dmrsl, limits.dmsl, nvm.MAX_RANGE_BLOCKS)))

        def capsule(part: tuple[int, int]) -> Capsule:
            command, ranges = nvm.deallocate(self._nsid, [part])
            return Capsule.of(command, self._data(memoryview(ranges), 0, len(ranges), False))

        yield from transfer(core, map(capsule, _split(lba, blocks, most)), deadline)

    def submit_read(self, lba: int, *, blocks: int = 1, queue_id: int | None = None) -> Request:
        """Start a read of at most `Controller.max_transfer` bytes. They come as `Request.data`.

        Raises:
            QueueFull: the queue, or every queue, has its depth of commands outstanding.
        """
        return self._submit(_READ, *self._range(lba, blocks), None, 0, queue_id)

    def submit_read_into(
        self, lba: int, buffer: BytesLike | Buffer, *, queue_id: int | None = None
    ) -> Request:
        """Like `submit_read`. The target may write to `buffer` until the request is done."""
        with self._memory(_READ, lba, buffer) as (lba, blocks, memory):
            return self._submit(_READ, lba, blocks, memory, 0, queue_id)

    def submit_write(
        self,
        lba: int,
        data: BytesLike | Buffer,
        *,
        force_unit_access: bool = False,
        queue_id: int | None = None,
    ) -> Request:
        """Start a write, as `submit_read` does a read. Leave `data` alone until it is done."""
        control = nvm.FORCE_UNIT_ACCESS if force_unit_access else 0
        with self._memory(_WRITE, lba, data) as (lba, blocks, memory):
            return self._submit(_WRITE, lba, blocks, memory, control, queue_id)

    @blocking
    def run_load(
        self,
        *,
        size: int = 4096,
        depth: int | None = None,
        count: int | None = None,
        duration: float | None = None,
        write_fraction: float = 0,
        random: bool = False,
        seed: int = 0,
        lba: int = 0,
        blocks: int | None = None,
        verify: bool = False,
        queue_id: int = 1,
        progress: Callable[[LoadResult], object] | None = None,
        check: bool = True,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Exchange[LoadResult]:
        """Keep one I/O queue full for `count` commands or `duration` seconds, whichever ends first.

        The first failure stops it. A timeout or Ctrl-C also loses the controller.

        Args:
            size: the bytes in each command.
            depth: how many are kept outstanding; by default as many as the queue takes.
            write_fraction: the share of writes, from 0 to 1. They destroy data.
            random: choose places by `seed`, instead of going through them in order.
            lba: where the range to use begins.
            blocks: its length; by default the rest of the namespace.
            verify: stamp each block that is written, check it whenever it is read, and read all of
                them back at the end. A load without writes checks the stamps of an earlier one.
            progress: gets the figures so far about once a second. Returning False ends the load.
            check: raise what stopped the load. Otherwise that is `LoadResult.error`.
            timeout: the longest that the target may stay silent.

        Raises:
            VerificationError: a block is corrupt, stale or misplaced.
        """
        result = yield from runs.run_load(
            self, size=size, depth=depth, count=count, duration=duration,
            write_fraction=write_fraction, random=random, seed=seed, lba=lba, blocks=blocks,
            verify=verify, queue_id=queue_id, progress=progress, timeout=timeout,
        )  # fmt: skip
        return _checked(result, check)

    @blocking
    def verify(
        self,
        load: LoadResult,
        *,
        queue_id: int = 1,
        check: bool = True,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Exchange[LoadResult]:
        """Read back what an earlier `run_load(verify=True)` wrote, even one that was cut short.

        Blocks whose last write failed or was lost are left out, since either content is right.
        """
        return _checked((yield from runs.read_back(self, load, queue_id, timeout)), check)

    def _check_format(self, deadline: float) -> Exchange[None]:
        """For commands without data, whose length would otherwise betray a changed block size."""
        association = self._controller._association
        if association is not self._identified_on:
            command = admin.identify(IdentifyType.NAMESPACE, nsid=self._nsid)
            raw = yield from association.admin.fetch(command, IDENTIFY_SIZE, deadline)
            now = NamespaceInfo.unpack(raw)
            if now.active and format_in_use(now).lbads != format_in_use(self._info).lbads:
                raise ValueError(f"namespace {self._nsid} has another block size now; get it anew")
            self._identified_on = association

    def _submit(
        self,
        opcode: int,
        lba: int,
        blocks: int,
        memory: _Memory | None,
        control: int,
        queue_id: int | None,
    ) -> Request:
        integer("blocks", blocks, 1, self._most_blocks, limit="what one command moves")
        (capsule,) = self._capsules(opcode, lba, blocks, memory, control)
        return self._queue(queue_id).submit(capsule)

    def _move(
        self,
        opcode: int,
        lba: int,
        data: BytesLike | Buffer,
        control: int,
        queue_id: int | None,
        timeout: float | None,
    ) -> Exchange[None]:
        with self._memory(opcode, lba, data) as (lba, blocks, memory):
            capsules = self._capsules(opcode, lba, blocks, memory, control)
            yield from transfer(self._queue(queue_id), capsules, deadline_after(timeout))

    @contextlib.contextmanager
    def _memory(
        self, opcode: int, lba: int, data: BytesLike | Buffer
    ) -> Iterator[tuple[int, int, _Memory]]:
        name = "buffer" if opcode == _READ else "data"
        if isinstance(data, Buffer):
            if opcode == _READ and not data.access & Access.LOCAL_WRITE:
                raise ValueError("buffer is read-only, but has to be written to")
            yield (*self._covered(name, lba, len(data)), data)
        else:
            with byte_view(name, data, writable=opcode == _READ) as view:
                yield (*self._covered(name, lba, len(view)), view)

    def _covered(self, name: str, lba: int, length: int) -> tuple[int, int]:
        blocks, rest = divmod(length, self._block_size)
        if rest or not blocks:
            raise ValueError(
                f"{name} must be one or more whole blocks of {self._block_size} bytes, "
                f"but has {length} bytes"
            )
        return self._range(lba, blocks)

    def _range(self, lba: int, blocks: int) -> tuple[int, int]:
        lba = integer("lba", lba, 0, self._blocks - 1, limit="the namespace's last block")
        limit = "what is left of the namespace"
        return lba, integer("blocks", blocks, 1, self._blocks - lba, limit=limit)

    @property
    def _most_blocks(self) -> int:
        return min(self._controller.max_transfer // self._block_size, nvm.MAX_BLOCKS)

    def _capsules(
        self, opcode: int, lba: int, blocks: int, memory: _Memory | None, control: int = 0
    ) -> Iterator[Capsule]:
        size = self._block_size
        for first, count in _split(lba, blocks, self._most_blocks):
            packed = _pack_io(opcode, USES_SGL, self._nsid, KEYED, first, control | count - 1)
            data = self._data(memory, (first - lba) * size, count * size, opcode == _READ)
            yield Capsule(packed, data)

    def _data(self, memory: _Memory | None, start: int, length: int, inbound: bool) -> Data:
        association = self._controller._association
        invalidate = association.settings.remote_invalidation
        if inbound:
            return Data(memory, start, length, True, memory is not None, False, invalidate)
        is_buffer = isinstance(memory, Buffer)
        can_copy = not isinstance(memory, Buffer) or memory._region.memory is not None
        if length <= association.in_capsule_size and can_copy:
            return Data(memory, start, length, False, in_capsule=True)
        in_place = is_buffer or length > _LONGEST_COPY
        return Data(memory, start, length, False, in_place, False, invalidate)

    def _queue(self, queue_id: int | None) -> QueueCore:
        queues = self._controller._association.io
        if not queues:
            raise ValueError("the controller was connected with no I/O queues")
        if queue_id is not None:
            return queues[integer("queue_id", queue_id, 1, len(queues)) - 1]
        if len(queues) == 1:
            return queues[0]
        for _ in queues:
            core = queues[next(self._turns) % len(queues)]
            if not core.has_room:
                core.pump()
            if core.has_room:
                return core
        return queues[next(self._turns) % len(queues)]

    def __repr__(self) -> str:
        return f"<Namespace {self._nsid}: {self._blocks} blocks of {self._block_size} bytes>"


def _checked(result: LoadResult, check: bool) -> LoadResult:
    if check and result.error is not None:
        raise result.error
    return result


def _split(lba: int, blocks: int, most: int) -> Iterator[tuple[int, int]]:
    end = lba + blocks
    for first in range(lba, end, most):
        yield first, min(most, end - first)

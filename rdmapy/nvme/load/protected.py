"""A load on a namespace whose blocks carry protection information."""

from __future__ import annotations

from rdmapy.nvme.host.errors import ProtectionError
from rdmapy.nvme.load.verifier import Verifier
from rdmapy.nvme.wire.protection import Protection, ProtectionInfo


class ProtectedSlots:
    """Stands where a `Verifier` would. Any verifier sees the blocks without their protection."""

    def __init__(
        self, protection: Protection, nsid: int, blocks: int, verifier: Verifier | None
    ) -> None:
        self._protection, self._nsid, self._verifier = protection, nsid, verifier
        self._size = blocks * protection.block_size
        self._reading: dict[int, int] = {}
        self.error: ProtectionError | None = None
        offset, bare_size = protection.offset, protection.block_size - ProtectionInfo.SIZE
        self._bare_size = blocks * bare_size
        # What lies before and after each protection information: its place in both forms.
        self._parts = [
            (slice(at + skip, at + skip + length), slice(to + start, to + start + length))
            for at, to in ((n * protection.block_size, n * bare_size) for n in range(blocks))
            for skip, start, length in (
                (0, 0, offset),
                (offset + ProtectionInfo.SIZE, offset, bare_size - offset),
            )
            if length
        ]

    def use(self, memory: memoryview) -> None:
        self._reading.clear()
        self._slots = [memory[at : at + self._size] for at in range(0, len(memory), self._size)]
        if self._verifier is not None:
            size = self._bare_size
            bare = memoryview(bytearray(len(self._slots) * size))
            self._bare = [bare[at : at + size] for at in range(0, len(bare), size)]
            self._verifier.use(bare)

    def before(self, slot: int, lba: int, writes: int) -> int:
        blocks = self._slots[slot]
        if self._verifier is not None:
            lba = self._verifier.before(slot, lba, writes)
            blocks[:] = bytes(self._size)
            for whole, bare in self._parts if writes else ():
                blocks[whole] = self._bare[slot][bare]
        if writes:
            self._protection.fill(blocks, lba)
        else:
            self._reading[slot] = lba
        return lba

    def after(self, slot: int, succeeded: int) -> bool:
        blocks, lba = self._slots[slot], self._reading.pop(slot, None)
        if succeeded and lba is not None:
            if mismatch := self._protection.first_mismatch(blocks, lba):
                self.error = self.error or ProtectionError(self._nsid, *mismatch)
            for whole, bare in self._parts if self._verifier else ():
                self._bare[slot][bare] = blocks[whole]
        goes_on = self._verifier.after(slot, succeeded) if self._verifier else bool(succeeded)
        return goes_on and self.error is None

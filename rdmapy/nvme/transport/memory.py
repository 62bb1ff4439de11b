"""How the data of a command is opened to the target, and taken back."""

from __future__ import annotations

import struct
from typing import NamedTuple

from rdmapy.buffers.cache import BufferCache
from rdmapy.buffers.fast import FastRegPool
from rdmapy.cm.session import Session
from rdmapy.nvme.wire.sgl import KEYED, KEYED_INVALIDATE
from rdmapy.verbs.buffer import Buffer
from rdmapy.verbs.enums import Access
from rdmapy.verbs.handle import Handle

_MAX_IDLE_BYTES = 8 << 20
_pack_keyed = struct.Struct("<QQ").pack


class Data(NamedTuple):
    """`length` bytes of `memory`, from `start`. With no memory, they come back as `Request.data`.

    Attributes:
        inbound: the target writes them.
        in_place: the target reaches `memory` itself, and not a copy.
        in_capsule: they travel with the command.
        invalidate: they get a key of their own, which the target is asked to invalidate.
    """

    memory: memoryview | Buffer | None
    start: int
    length: int
    inbound: bool
    in_place: bool = False
    in_capsule: bool = False
    invalidate: bool = False

    def copy_to(self, destination: memoryview) -> None:
        with self.view() as source:
            destination[:] = source

    def view(self) -> memoryview:
        assert self.memory is not None
        whole = self.memory.view if isinstance(self.memory, Buffer) else self.memory
        return whole[self.start : self.start + self.length]


def keyed_sgl(buffer: Buffer, kind: int = KEYED) -> bytes:
    return _pack_keyed(buffer._address, buffer._length | buffer.rkey << 24 | kind << 56)


class Loan:
    """Memory that the target may reach until `end`.

    Attributes:
        revocable_key: the key that the target was asked to invalidate, if any.
        in_place: the memory is the caller's.
        held: the caller's `Buffer`, which its pool must not lend out again meanwhile.
        key_lives_on: the key is that buffer's own, so the loan cannot revoke it.
    """

    __slots__ = ("held", "in_place", "key_lives_on", "owned", "reply", "revocable_key", "sgl")

    def __init__(self, in_place: bool) -> None:
        self.in_place = in_place
        self.key_lives_on = False
        self.sgl = b""
        self.owned: list[Buffer] = []
        self.held: Handle | None = None
        self.reply: memoryview | None = None
        self.revocable_key: int | None = None

    def end(self, *, succeeded: bool) -> bytes:
        """Revoke the keys that were made for it. Returns the reply, if that has no other home."""
        try:
            return self.reply.tobytes() if succeeded and self.reply is not None else b""
        finally:
            self.reply = None
            while self.owned:
                self.owned.pop().close()
            held, self.held = self.held, None
            if held is not None:
                held.__exit__()


class Lender:
    """Makes the loans of one queue. Nothing of the caller's stays registered after one."""

    def __init__(self, session: Session, depth: int) -> None:
        self._session, self._depth = session, depth
        self._shared_keys = self._cache(Access.REMOTE_READ | Access.REMOTE_WRITE)
        self._fresh_keys: tuple[FastRegPool, BufferCache] | None = None

    def scratch(self, length: int) -> Buffer:
        return self._shared_keys.acquire(length)

    def lend(self, data: Data) -> Loan:
        loan = Loan(data.in_place)
        try:
            if data.invalidate:
                self._lend_under_fresh_key(loan, data)
            elif data.in_place:
                loan.sgl = keyed_sgl(self._expose(loan, data))
            else:
                loan.sgl = keyed_sgl(self._stage(loan, data, self._shared_keys))
        except BaseException:
            loan.end(succeeded=False)
            raise
        return loan

    def _cache(self, access: Access) -> BufferCache:
        cache = BufferCache(self._session.pd, max_idle_bytes=_MAX_IDLE_BYTES, access=access)
        cache._closes_quietly = True
        self._session.on_close(cache.close)
        return cache

    def _stage(self, loan: Loan, data: Data, cache: BufferCache) -> Buffer:
        buffer = cache.acquire(data.length)
        loan.owned.append(buffer)
        if data.inbound:
            # Left-overs could pass for the answer of a target that wrote nothing.
            loan.reply = buffer.view
            loan.reply[:] = bytes(data.length)
        else:
            data.copy_to(buffer.view)
        return buffer

    def _expose(self, loan: Loan, data: Data) -> Buffer:
        memory, pd, access = data.memory, self._session.pd, _access_for(data)
        if isinstance(memory, Buffer):
            memory._handle.__enter__()
            loan.held = memory._handle
            if memory._region.domain >> 1 == pd._number and int(memory.access) & int(access):
                loan.key_lives_on = True
                return memory[data.start : data.start + data.length]
        with data.view() as view:
            loan.owned.append(pd.register(view, access))
        return loan.owned[-1]

    def _lend_under_fresh_key(self, loan: Loan, data: Data) -> None:
        if self._fresh_keys is None:
            pool = FastRegPool(self._session.qp, count=2 * self._depth, max_bytes=0)
            pool._closes_quietly = True
            access = Access.MW_BIND if pool.uses_windows else Access.NONE
            self._fresh_keys = pool, self._cache(access)
        pool, cache = self._fresh_keys
        if not data.in_place:
            mapping, _ = pool._start(self._stage(loan, data, cache), _access_for(data))
        elif isinstance(data.memory, Buffer):
            part = data.memory[data.start : data.start + data.length]
            mapping, _ = pool._start(part, _access_for(data))
        else:
            with data.view() as view:
                mapping, _ = pool._start(view, _access_for(data))
        loan.owned.append(mapping)
        # A plain region cannot be invalidated, and the attempt would break the connection.
        if pool.uses_windows:
            loan.revocable_key = mapping.rkey
        loan.sgl = keyed_sgl(mapping, KEYED_INVALIDATE if pool.uses_windows else KEYED)


def _access_for(data: Data) -> Access:
    return Access.REMOTE_WRITE if data.inbound else Access.REMOTE_READ

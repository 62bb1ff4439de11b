"""Registering memory."""

from __future__ import annotations

import errno
import functools
import mmap
from typing import TYPE_CHECKING, Protocol

from rdmapy._base.checks import BytesLike, byte_view, integer, unsigned
from rdmapy._base.host import explain_locked_memory, locked_memory_limit
from rdmapy._native import Pointer, address_of, error_number, ffi, lib
from rdmapy.errors import RdmaError, RegistrationError
from rdmapy.verbs.buffer import Buffer, Region
from rdmapy.verbs.enums import Access
from rdmapy.verbs.handle import Handle

if TYPE_CHECKING:
    from rdmapy.verbs.domain import ProtectionDomain

LARGEST = (1 << 63) - 1
_KNOWN = sum(map(int, Access.__members__.values()))
_LOCAL_WRITE = int(Access.LOCAL_WRITE)
_MW_BIND = int(Access.MW_BIND)
# The kernel pins memory for writing if a window may be bound to it.
_NEEDS_WRITABLE = int(
    Access.LOCAL_WRITE | Access.REMOTE_WRITE | Access.REMOTE_ATOMIC | Access.MW_BIND
)

access_of = functools.cache(Access)  # making a flag costs thousands of instructions


class Cache(Protocol):
    idle_bytes: int

    def evict_oldest(self) -> int: ...


# The locked-memory limit is for the whole process, so any registration may evict from any cache.
caches: dict[Cache, None] = {}


def check_access(access: Access) -> int:
    flags = int(access) if type(access) is Access else unsigned("access", access, 32)
    if flags & ~_KNOWN:
        raise ValueError(f"access has unknown bits: {flags & ~_KNOWN:#x}")
    return flags


def memory_address(view: memoryview) -> int:
    return Buffer._address_of(view)


def register(pd: ProtectionDomain, memory: BytesLike, access: Access) -> Buffer:
    flags = check_access(access)
    return _whole(pd, register_view(pd, byte_view("memory", memory), flags, pd._handle))


def allocate(pd: ProtectionDomain, size: int, access: Access) -> Buffer:
    size = integer("size", size, 1, LARGEST)
    return _whole(pd, allocate_region(pd, size, check_access(access), pd._handle))


def register_address(pd: ProtectionDomain, address: int, size: int, access: Access) -> Buffer:
    address, size = unsigned("address", address, 64), integer("size", size, 1, LARGEST)
    flags = check_access(access) | _LOCAL_WRITE
    return _whole(pd, register_range(pd, address, size, flags, None, pd._handle))


def register_view(
    pd: ProtectionDomain, view: memoryview, flags: int, parent: Handle, *, for_windows: bool = False
) -> Region:
    """Takes over `view`. `parent` is the domain's handle, or one below it.

    `for_windows` adds MW_BIND even to read-only memory, which works if its pages are writable.
    """
    try:
        if not view:
            raise ValueError("memory is empty, and a region needs at least one byte")
        if not view.readonly:
            flags |= _LOCAL_WRITE
        elif flags & _NEEDS_WRITABLE:
            raise ValueError(f"memory is read-only, so it cannot have {Access(flags)!r}")
        if for_windows:
            flags |= _MW_BIND
        return register_range(pd, memory_address(view), len(view), flags, view, parent)
    except (ValueError, RdmaError):
        view.release()  # or the traceback would keep the caller's object from being resized
        raise


def allocate_region(pd: ProtectionDomain, size: int, flags: int, parent: Handle) -> Region:
    parent.check_open()
    try:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise _failure(pd, errno.ENOMEM, size, "The memory is not there.") from None
    return register_view(pd, memoryview(pages), flags, parent)


def register_dmabuf(
    pd: ProtectionDomain, fd: int, size: int, access: Access, offset: int, address: int | None
) -> Buffer:
    fd, size = unsigned("fd", fd, 31), integer("size", size, 1, LARGEST)
    offset, flags = unsigned("offset", offset, 64), check_access(access) | _LOCAL_WRITE
    address = offset if address is None else unsigned("address", address, 64)
    with pd._handle as domain:
        mr = lib.ibv_reg_dmabuf_mr(domain, offset, size, address, fd, flags)
        if mr:
            return _whole(pd, _wrap(pd, mr, address, size, flags, None, pd._handle))
        code = error_number(-1)
    unsupported = code in (errno.EOPNOTSUPP, errno.EPROTONOSUPPORT, errno.ENOSYS)
    raise _failure(
        pd,
        code,
        size,
        "The device or its driver cannot register a dma-buf."
        if unsupported
        else f"Is descriptor {fd} a dma-buf that long, and do offset and address agree in a page?",
    )


def register_range(
    pd: ProtectionDomain,
    address: int,
    size: int,
    flags: int,
    memory: memoryview | None,
    parent: Handle,
) -> Region:
    with parent:
        domain, start = pd._handle.pointer, ffi.cast("void *", address)
        retried = False
        while not (mr := lib.ibv_reg_mr_iova2(domain, start, size, address, flags)):
            code = error_number(-1)
            # Once even if nothing was idle: finishing work may have deregistered something.
            if code != errno.ENOMEM or (not _make_room(pd, size) and retried):
                raise _explain(pd, code, size, flags)
            retried = True
        return _wrap(pd, mr, address, size, flags, memory, parent)


def _make_room(pd: ProtectionDomain, size: int) -> bool:
    """Evict about `size` idle bytes, from the fullest caches. False if nothing was idle."""
    pd._device._trackers.collect()
    freed = 0
    while freed < size:
        fullest = max(caches.copy(), key=lambda cache: cache.idle_bytes, default=None)
        if fullest is None or not fullest.idle_bytes:
            break
        freed += fullest.evict_oldest()
    return freed > 0


def _explain(pd: ProtectionDomain, code: int, size: int, flags: int) -> RegistrationError:
    largest = pd._device._context.limits.max_region_size
    if size > largest:
        advice = f"The device's largest region has {largest} bytes."
    elif code in (errno.ENOMEM, errno.EPERM):
        advice = explain_locked_memory()
    elif code == errno.EFAULT:
        advice = "The range is not mapped, or is a file or device mapping that cannot be pinned."
    else:
        advice = f"The access asked for was {Access(flags)!r}."
    return _failure(pd, code, size, advice)


def _failure(pd: ProtectionDomain, code: int, size: int, advice: str) -> RegistrationError:
    action = f"register {size} bytes with {pd._device.name}"
    error = RegistrationError._from_errno(code, action, advice)
    error.size, error.locked_memory_limit = size, locked_memory_limit()
    return error


def _wrap(
    pd: ProtectionDomain,
    mr: Pointer,
    address: int,
    size: int,
    flags: int,
    memory: memoryview | None,
    parent: Handle,
) -> Region:
    region = Region()
    region.size, region.native = size, address_of(mr)
    region.address, region.lkey, region.rkey = address, mr.lkey, mr.rkey
    region.access = access_of(flags)
    region.domain = pd._number << 1 | flags & _LOCAL_WRITE
    region.memory, region.is_new = memory, True
    region.reap = pd._device._trackers.collect

    def deregister() -> int:
        result: int = lib.ibv_dereg_mr(mr)
        if result in (0, errno.EIO):
            region.memory = None
        return result

    region.handle = Handle("memory region", mr, deregister, (parent,))
    return region


def _whole(pd: ProtectionDomain, region: Region) -> Buffer:
    return Buffer(region, region.handle, region.address, region.size, pd)

"""Registering memory."""

from __future__ import annotations

import errno
import mmap
from typing import TYPE_CHECKING

from rdmapy._checks import BytesLike, byte_view, integer, unsigned
from rdmapy._host import explain_locked_memory, locked_memory_limit
from rdmapy._native import Pointer, address_of, error_number, ffi, lib
from rdmapy.errors import RegistrationError
from rdmapy.verbs.buffer import Buffer, Region
from rdmapy.verbs.enums import Access
from rdmapy.verbs.handle import Handle

if TYPE_CHECKING:
    from rdmapy.verbs.domain import ProtectionDomain

_LARGEST = (1 << 63) - 1
_KNOWN = sum(map(int, Access.__members__.values()))
_LOCAL_WRITE = int(Access.LOCAL_WRITE)
# The kernel pins memory for writing if a window may be bound to it.
_NEEDS_WRITABLE = int(
    Access.LOCAL_WRITE | Access.REMOTE_WRITE | Access.REMOTE_ATOMIC | Access.MW_BIND
)


def check_access(access: Access) -> int:
    flags = unsigned("access", access, 32)
    if flags & ~_KNOWN:
        raise ValueError(f"access has unknown bits: {flags & ~_KNOWN:#x}")
    return flags


def memory_address(view: memoryview) -> int:
    with ffi.from_buffer(view) as pointer:
        return address_of(pointer)


def register(pd: ProtectionDomain, memory: BytesLike, access: Access) -> Buffer:
    flags = check_access(access)
    view = byte_view("memory", memory)
    try:
        if not view:
            raise ValueError("memory is empty, and a region needs at least one byte")
        if not view.readonly:
            flags |= _LOCAL_WRITE
        elif flags & _NEEDS_WRITABLE:
            raise ValueError(f"memory is read-only, so it cannot have {Access(flags)!r}")
        return _register(pd, memory_address(view), len(view), flags, view)
    except (ValueError, RegistrationError):
        view.release()  # or the traceback would keep the caller's object from being resized
        raise


def allocate(pd: ProtectionDomain, size: int, access: Access) -> Buffer:
    size = integer("size", size, 1, _LARGEST)
    pd._handle.check_open()
    try:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise _failure(pd, error.errno or errno.ENOMEM, size, "The memory is not there.") from None
    return register(pd, pages, access)


def register_address(pd: ProtectionDomain, address: int, size: int, access: Access) -> Buffer:
    address, size = unsigned("address", address, 64), integer("size", size, 1, _LARGEST)
    return _register(pd, address, size, check_access(access) | _LOCAL_WRITE, None)


def register_dmabuf(
    pd: ProtectionDomain, fd: int, size: int, access: Access, offset: int, address: int | None
) -> Buffer:
    fd, size = unsigned("fd", fd, 31), integer("size", size, 1, _LARGEST)
    offset, flags = unsigned("offset", offset, 64), check_access(access) | _LOCAL_WRITE
    address = offset if address is None else unsigned("address", address, 64)
    with pd._handle as domain:
        mr = lib.ibv_reg_dmabuf_mr(domain, offset, size, address, fd, flags)
        if mr:
            return _wrap(pd, mr, address, size, flags, None)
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


def _register(
    pd: ProtectionDomain, address: int, size: int, flags: int, memory: memoryview | None
) -> Buffer:
    with pd._handle as domain:
        mr = lib.ibv_reg_mr_iova2(domain, ffi.cast("void *", address), size, address, flags)
        if mr:
            return _wrap(pd, mr, address, size, flags, memory)
        code = error_number(-1)
    largest = pd._device._context.limits.max_region_size
    if size > largest:
        advice = f"The device's largest region has {largest} bytes."
    elif code in (errno.ENOMEM, errno.EPERM):
        advice = explain_locked_memory()
    elif code == errno.EFAULT:
        advice = "The range is not mapped, or is a file or device mapping that cannot be pinned."
    else:
        advice = f"The access asked for was {Access(flags)!r}."
    raise _failure(pd, code, size, advice)


def _failure(pd: ProtectionDomain, code: int, size: int, advice: str) -> RegistrationError:
    action = f"register {size} bytes with {pd._device.name}"
    error = RegistrationError.from_errno(code, action, advice)
    error.size, error.locked_memory_limit = size, locked_memory_limit()
    return error


def _wrap(
    pd: ProtectionDomain,
    mr: Pointer,
    address: int,
    size: int,
    flags: int,
    memory: memoryview | None,
) -> Buffer:
    region = Region()
    region.address, region.lkey, region.rkey = address, mr.lkey, mr.rkey
    region.access = Access(flags)
    region.domain = pd._number << 1 | flags & _LOCAL_WRITE
    region.memory = memory
    region.reap = pd._device._trackers.collect

    def deregister() -> int:
        result: int = lib.ibv_dereg_mr(mr)
        if result in (0, errno.EIO):
            region.memory = None
        return result

    region.handle = Handle("memory region", mr, deregister, (pd._handle,))
    return Buffer(region, region.handle, address, size, pd)

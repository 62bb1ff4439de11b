"""Where a namespace keeps its bytes."""

from __future__ import annotations

import ctypes
import errno
import io
import itertools
import mmap
import os
import stat
from collections.abc import Callable

_ZEROS_AT_ONCE = 1 << 20
_MFD_CLOEXEC = 1
_UNMAPPED = memoryview(b"")
_UNMAPPED.release()  # so that a read which races with closing raises, and is not just empty


class Storage:
    """The first `size` bytes of a file. Writes go straight to the kernel."""

    _file: io.FileIO
    _name = "the memory"
    size: int  # it only grows, since a command under way may reach beyond a namespace that shrank

    def _open(self, opener: Callable[..., int], *arguments: object) -> None:
        """Without a step of Python in between, at which a signal could lose the descriptor."""
        [self._file] = map(io.FileIO, itertools.starmap(opener, [arguments]), ["r+"])

    @property
    def closed(self) -> bool:
        return self._file.closed

    def read(self, offset: int, length: int) -> bytes | memoryview:
        """The result is good only until the next write."""
        data = b""
        while len(data) < length:
            if not (more := os.pread(self._file.fileno(), length - len(data), offset + len(data))):
                raise OSError(errno.EIO, "the file has become shorter than its namespace")
            data += more
        return data

    def write(self, offset: int, view: memoryview) -> None:
        while view:
            count = os.pwrite(self._file.fileno(), view, offset)
            view, offset = view[count:], offset + count

    def zero(self, offset: int, length: int) -> None:
        """Give back the whole pages among these bytes, where the file system can."""
        page, end = mmap.ALLOCATIONGRANULARITY, offset + length
        first, last = -(-offset // page) * page, end // page * page
        if first < last and self._punch_hole(first, last - first):
            self._write_zeros(offset, first)
            self._write_zeros(last, end)
        else:
            self._write_zeros(offset, end)

    def _punch_hole(self, offset: int, length: int) -> bool:
        try:
            with mmap.mmap(self._file.fileno(), length, offset=offset) as pages:
                pages.madvise(mmap.MADV_REMOVE)
        except (OSError, ValueError):
            return False
        return True

    def _write_zeros(self, start: int, end: int) -> None:
        zeros = memoryview(bytes(min(end - start, _ZEROS_AT_ONCE)))
        for offset in range(start, end, _ZEROS_AT_ONCE):
            self.write(offset, zeros[: end - offset])

    def extend(self, size: int) -> None:
        """Make it at least that large."""
        length = self._file.seek(0, os.SEEK_END)
        if size > length:
            if stat.S_ISBLK(os.fstat(self._file.fileno()).st_mode):
                raise ValueError(f"{self._name} has {length} bytes, not {size}")
            self._file.truncate(size)
        self.size = max(self.size, size)

    def flush(self) -> None:
        os.fdatasync(self._file.fileno())

    def flush_range(self, offset: int, length: int) -> None:
        self.flush()

    def close(self) -> None:
        self._file.close()

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self.close()


class MemoryStorage(Storage):
    """Mapped, so that a read or a write is no system call. Untouched pages take no memory."""

    def __init__(self, size: int) -> None:
        # Through the C library, because conda builds its Pythons without os.memfd_create.
        create = ctypes.CDLL(None, use_errno=True).memfd_create
        ctypes.set_errno(0)
        try:
            self._open(create, b"rdmapy-namespace", _MFD_CLOEXEC)
        except ValueError:
            if hasattr(self, "_file") or not (code := ctypes.get_errno()):
                raise
            raise OSError(code, os.strerror(code)) from None  # the descriptor was -1
        self.size = 0
        self.extend(size)

    def extend(self, size: int) -> None:
        super().extend(size)
        self._pages = memoryview(mmap.mmap(self._file.fileno(), self.size))

    def read(self, offset: int, length: int) -> memoryview:
        return self._pages[offset : offset + length]

    def write(self, offset: int, view: memoryview) -> None:
        self._pages[offset : offset + len(view)] = view

    def flush(self) -> None:
        pass

    def close(self) -> None:
        super().close()
        self._pages = _UNMAPPED


class FileStorage(Storage):
    """Creates the file if there is none, and grows it to `size`. It never shrinks."""

    def __init__(self, path: str, size: int | None, block_size: int, size_if_new: int) -> None:
        try:
            # The kernel then refuses a device that is mounted.
            flags = os.O_EXCL if stat.S_ISBLK(os.stat(path).st_mode) else 0
        except FileNotFoundError:
            flags, size = os.O_CREAT, size or size_if_new
        self._open(os.open, path, os.O_RDWR | flags, 0o666)
        try:
            self._name, self.size = path, 0
            self.extend(self._fit(path, size, block_size))
        except BaseException:
            self._file.close()
            raise

    def _fit(self, path: str, size: int | None, block_size: int) -> int:
        mode = os.fstat(self._file.fileno()).st_mode
        if not stat.S_ISREG(mode) and not stat.S_ISBLK(mode):
            raise ValueError(f"{path} is neither a regular file nor a block device")
        length = self._file.seek(0, os.SEEK_END)
        if size is None:
            size = length - length % block_size
            if not size:
                raise ValueError(f"{path} has {length} bytes, less than a block of {block_size}")
        return size

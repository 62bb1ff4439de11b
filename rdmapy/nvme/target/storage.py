"""Where a namespace keeps its bytes."""

from __future__ import annotations

import ctypes
import errno
import io
import mmap
import os
import stat

_ZEROS_AT_ONCE = 1 << 20
_MFD_CLOEXEC = 1


class Storage:
    """The first `size` bytes of a file. Writes go straight to the kernel."""

    def __init__(self, file: io.FileIO, size: int) -> None:
        self._file = file
        self.size = size

    @property
    def closed(self) -> bool:
        return self._file.closed

    def read_into(self, offset: int, view: memoryview) -> None:
        while view:
            if not (count := os.preadv(self._file.fileno(), [view], offset)):
                raise OSError(errno.EIO, "the file has become shorter than its namespace")
            view, offset = view[count:], offset + count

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

    def flush(self) -> None:
        os.fdatasync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def __del__(self) -> None:
        self.close()


def _memory_file() -> io.FileIO:
    # Through the C library, because conda builds its Pythons without os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"rdmapy-namespace", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return io.FileIO(descriptor, "r+")


class MemoryStorage(Storage):
    """Mapped, so that a read or a write is no system call. Untouched pages take no memory."""

    def __init__(self, size: int) -> None:
        super().__init__(_memory_file(), size)
        self._file.truncate(size)
        self._pages = memoryview(mmap.mmap(self._file.fileno(), size))

    def read_into(self, offset: int, view: memoryview) -> None:
        view[:] = self._pages[offset : offset + len(view)]

    def write(self, offset: int, view: memoryview) -> None:
        self._pages[offset : offset + len(view)] = view

    def flush(self) -> None:
        pass

    def close(self) -> None:
        self._pages = memoryview(b"")
        super().close()


def open_file(path: str, size: int | None, block_size: int, size_if_new: int) -> Storage:
    """Create the file if there is none, and grow it to `size`. It never shrinks."""
    try:
        # The kernel then refuses a device that is mounted.
        exclusive = os.O_EXCL if stat.S_ISBLK(os.stat(path).st_mode) else 0
        descriptor = os.open(path, os.O_RDWR | exclusive)
    except FileNotFoundError:
        descriptor, size = os.open(path, os.O_RDWR | os.O_CREAT, 0o666), size or size_if_new
    file = io.FileIO(descriptor, "r+")
    try:
        mode = os.fstat(descriptor).st_mode
        if not stat.S_ISREG(mode) and not stat.S_ISBLK(mode):
            raise ValueError(f"{path} is neither a regular file nor a block device")
        length = file.seek(0, os.SEEK_END)
        if size is None:
            size = length - length % block_size
            if not size:
                raise ValueError(f"{path} has {length} bytes, less than a block of {block_size}")
        elif size > length:
            if stat.S_ISBLK(mode):
                raise ValueError(f"{path} has {length} bytes, not {size}")
            file.truncate(size)
    except BaseException:
        file.close()
        raise
    return Storage(file, size)

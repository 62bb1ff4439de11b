"""Block devices for the kernel's target. One on a plain file has no choice of block size."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

_LOOP_CTL_GET_FREE, _LOOP_SET_FD, _LOOP_CLR_FD = 0x4C82, 0x4C00, 0x4C01
_LOOP_SET_CAPACITY, _LOOP_SET_BLOCK_SIZE = 0x4C07, 0x4C09
_BLKSSZGET = 0x1268


@contextlib.contextmanager
def loop_device(file: int, block_size: int) -> Iterator[Path]:
    while True:
        with open("/dev/loop-control", "rb") as control:
            path = Path(f"/dev/loop{fcntl.ioctl(control, _LOOP_CTL_GET_FREE)}")
        with open(path, "r+b", buffering=0) as device:
            try:
                fcntl.ioctl(device, _LOOP_SET_FD, file)
            except OSError as error:
                if error.errno == errno.EBUSY:  # another process was offered the same one
                    continue
                raise
            try:
                fcntl.ioctl(device, _LOOP_SET_BLOCK_SIZE, block_size)
                yield path
            finally:
                fcntl.ioctl(device, _LOOP_CLR_FD)
            return


def follow_file_size(loop: Path) -> None:
    with open(loop, "r+b", buffering=0) as device:
        fcntl.ioctl(device, _LOOP_SET_CAPACITY)


def geometry(device: Path) -> tuple[int, int]:
    """The size and the block size."""
    if not (device.exists() and stat.S_ISBLK(device.stat().st_mode)):
        raise ValueError(f"device must be a block device, unlike {str(device)!r}")
    with open(device, "rb", buffering=0) as opened:
        block_size = int.from_bytes(fcntl.ioctl(opened, _BLKSSZGET, bytes(4)), sys.byteorder)
        return opened.seek(0, os.SEEK_END), block_size

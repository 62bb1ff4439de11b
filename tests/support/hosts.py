"""Changes to the host that last for one forked child."""

import contextlib
import ctypes
import os
import resource
import tempfile

from tests.support.connections import Child
from tests.support.processes import NOBODY, open_paths_to_all, run

_NEW_MOUNTS = 0x20000


def in_child(function):
    assert Child(function).wait() == 0


def replace_files(**texts):
    """Give this process its own /etc/NAME for each."""
    assert ctypes.CDLL(None).unshare(_NEW_MOUNTS) == 0
    run(["mount", "--make-rprivate", "/"], check=True)
    for name, text in texts.items():
        with tempfile.NamedTemporaryFile("w", delete=False) as file:
            file.write(text)
        open(f"/etc/{name}", "a").close()
        run(["mount", "--bind", file.name, f"/etc/{name}"], check=True)


def give_up_root():
    """Before anything is opened, since the kernel refuses a context whose user has changed."""
    open_paths_to_all()
    os.setuid(NOBODY)


@contextlib.contextmanager
def descriptors_left(count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
    hogs = []
    with contextlib.suppress(OSError):
        while True:
            hogs.append(os.open(os.devnull, os.O_RDONLY))
    for _ in range(count):
        os.close(hogs.pop())
    try:
        yield
    finally:
        for hog in hogs:
            os.close(hog)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)

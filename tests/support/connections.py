"""Both ends of a connection in one process, and peers in a forked one."""

import contextlib
import os
import signal
import traceback
from concurrent.futures import ThreadPoolExecutor

import rdmapy
from tests.support.capabilities import lacking

WAIT = 20


@contextlib.contextmanager
def in_thread(function, *arguments, **options):
    """The future of a call that runs beside the block."""
    with ThreadPoolExecutor(1) as executor:
        yield executor.submit(function, *arguments, **options)


@contextlib.contextmanager
def connected(address, *, client=None, server=None):
    """A client and a server, made with those options."""
    with (
        rdmapy.listen(address, 0) as listener,
        in_thread(listener.accept, timeout=WAIT, **(server or {})) as accepting,
        rdmapy.connect(*listener.address, timeout=WAIT, **(client or {})) as near,
        accepting.result() as far,
    ):
        yield near, far


def reason(number):
    """What a reject with this reason has on the tests' device. iWARP has no reasons."""
    return None if lacking(["infiniband_cm"]) else number


def unused_port(address):
    with rdmapy.listen(address, 0) as listener:
        return listener.address[1]


class Child:
    """`function` in a forked process, which starts seconds sooner than a new interpreter."""

    def __init__(self, function):
        self.pid = os.fork()
        if self.pid == 0:
            try:
                function()
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)

    def wait(self):
        pid, self.pid = self.pid, None
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def kill(self):
        if self.pid is not None:
            os.kill(self.pid, signal.SIGKILL)
            self.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()

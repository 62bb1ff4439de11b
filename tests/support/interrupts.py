"""Makes a signal arrive at a chosen point of a call. Python delivers it as it does a real one."""

import _thread
import os
import signal
import sys

import rdmapy

PACKAGE = os.path.dirname(rdmapy.__file__)
SIGNAL = int(signal.SIGUSR1)


class Alarm(Exception):
    """What a handler of SIGALRM might raise."""


class _Sender:
    # After a call Python would run the handler at once, in the profiler. After a subscript not.
    __getitem__ = staticmethod(_thread.interrupt_main)


def in_the_library(frame):
    while frame is not None and not frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    return frame is not None


def interrupted(point, call, kind=Alarm):
    """Run `call` with a signal at its inner call number `point`, from 1.

    Returns whether it had that many, and its result, or `kind` if that was raised.
    """
    calls, sender, result = 0, _Sender(), kind

    def handler(_, frame):
        if in_the_library(frame):
            raise kind

    def count(frame, event, argument):
        nonlocal calls
        calls += event in ("call", "c_call")
        if calls == point:
            sys.setprofile(None)
            sender[SIGNAL]

    before = signal.signal(SIGNAL, handler)
    try:
        sys.setprofile(count)
        result = call()
    except kind:
        pass
    finally:
        sys.setprofile(None)
        signal.signal(SIGNAL, before)
    return calls >= point, result

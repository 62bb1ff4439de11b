"""Makes a signal arrive at a chosen point of a call. Python delivers it as it does a real one.

The collector is off meanwhile: it runs others' callbacks, and swallows what they raise.
"""

import _thread
import contextlib
import itertools
import os
import signal
import sys

import rdmapy
from tests.support.collector import collector_off

PACKAGE = os.path.dirname(rdmapy.__file__)
SIGNAL = int(signal.SIGUSR1)
# Python 3.10 runs handlers in each frame that a result or an error passes on its way out.
RETURNS_ARE_ATOMIC = sys.version_info >= (3, 11)


class Alarm(Exception):
    """What a handler of SIGALRM might raise."""


INTERRUPTED = object()
_FINALIZERS = ("__del__", "_dropped")
_WEAKREF_CALLBACKS = ("remove", "_remove")


class _Sender:
    # After a call Python would run the handler at once, in the profiler. After a subscript not.
    __getitem__ = staticmethod(_thread.interrupt_main)


def in_the_library(frame):
    while frame is not None and not frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    return frame is not None


@collector_off()
def interrupted(point, call, kind=Alarm, *, instead=None):
    """Run `call` with a signal at its inner call number `point`, from 1.

    Returns whether it had that many, and its result, or `kind` if that was raised.
    With `instead`, the handler calls that and raises nothing.
    """
    calls, sender, result = 0, _Sender(), kind

    def handler(_, frame):
        if instead is not None:
            instead()
        elif in_the_library(frame):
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


def _folders(parts):
    return tuple(f"{PACKAGE}/{part}" for part in ([parts] if type(parts) is str else parts))


class Sweep:
    """Interrupts a call at each point in the library that it passes, one point an attempt.

        for attempt in Sweep():
            if attempt(call) is INTERRUPTED: ...

    A point is the start or the end of a call, which between them lead to every place where Python
    runs a handler. The loop ends after an attempt that has met no new point.

    Args:
        handler: runs in the signal handler, which then raises nothing.
        kinds: what it raises otherwise, in turn. The library must not take them for its own.
        only, skip: parts of the package, for a call whose other parts have sweeps of their own.
        returns: whether the end of a Python function is a point.
    """

    def __init__(
        self,
        *,
        handler=None,
        only="",
        skip=(),
        kinds=(KeyboardInterrupt, TimeoutError),
        returns=True,
    ):
        self._spared = ("c_return",) if returns else ("c_return", "return")
        self._only, self._skip = _folders(only), _folders(skip)
        self._seen, self._found_new, self._interrupted = set(), True, False
        self._kinds = itertools.cycle(kinds)
        self._handler = handler

    def __iter__(self):
        points = -1
        while self._found_new:
            self._found_new, points = False, points + 1
            yield self._attempt
        # Newer Pythons run no handler inside a function that is one step of C.
        assert self._interrupted or 0 < points <= 2, "the call was never interrupted"

    @collector_off()
    def _attempt(self, call):
        sender, raised, seen = _Sender(), [], self._seen
        only, skip, spared = self._only, self._skip, self._spared

        def handler(_, frame):
            if not in_the_library(frame) or _in_a_finalizer(frame):
                return
            self._interrupted = True
            if self._handler is not None:
                self._handler()
                return
            raised.append(next(self._kinds)(f"at {frame.f_code.co_filename}:{frame.f_lineno}"))
            raise raised[0]

        def watch(frame, event, _):
            caller = frame if event[1] == "_" else frame.f_back
            point = (caller.f_code, caller.f_lasti, frame.f_code, event)
            if point not in seen:
                seen.add(point)
                file = caller.f_code.co_filename
                if not file.startswith(PACKAGE):
                    file = frame.f_code.co_filename
                if event not in spared and file.startswith(only) and not file.startswith(skip):
                    self._found_new = True
                    sys.setprofile(None)
                    sender[SIGNAL]

        before = signal.signal(SIGNAL, handler)
        try:
            sys.setprofile(watch)
            result = call()
        except BaseException as error:
            if error not in raised:
                raise
            result = INTERRUPTED
        finally:
            sys.setprofile(None)
            signal.signal(SIGNAL, before)
        assert result is INTERRUPTED or not raised, f"the interrupt {raised[0]} was swallowed"
        raised.clear()  # its traceback keeps objects alive
        return result


def _in_a_finalizer(frame):
    """Python itself swallows what is raised there."""
    while frame is not None:
        name, file = frame.f_code.co_name, frame.f_code.co_filename
        if name in _FINALIZERS or (name in _WEAKREF_CALLBACKS and "weakref" in file):
            return True
        frame = frame.f_back
    return False


@contextlib.contextmanager
def real_alarms():
    """Gives a function that runs a call under a real timer, which fires later each time."""
    delays = itertools.cycle(range(1, 60))

    def handler(_, frame):
        if in_the_library(frame) and not _in_a_finalizer(frame):
            raise Alarm

    @collector_off()
    def attempt(call):
        try:
            signal.setitimer(signal.ITIMER_REAL, 2e-5 * next(delays))
            return call()
        except Alarm:
            return INTERRUPTED
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    timeout = signal.setitimer(signal.ITIMER_REAL, 0)  # pytest's
    before = signal.signal(signal.SIGALRM, handler)
    try:
        yield attempt
    finally:
        signal.signal(signal.SIGALRM, before)
        signal.setitimer(signal.ITIMER_REAL, *timeout)

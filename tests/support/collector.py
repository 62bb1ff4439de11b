"""Keeps the garbage collector from running at a chance moment."""

import contextlib
import gc


@contextlib.contextmanager
def collector_off():
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()

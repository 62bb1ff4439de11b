"""Telling "there is none" from "this process could not look"."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator

from rdmapy.errors import VerbsError

SHORTAGES = (errno.EMFILE, errno.ENFILE)
ADVICE = "Close some files, or raise the limit with `ulimit -n`."
# What rdma-core and the resolver may have open at once while they look something up.
_NEEDED = 4


@contextlib.contextmanager
def if_present(action: str) -> Iterator[None]:
    """Suppress the failure of a look-up, unless it says nothing of what was looked for."""
    try:
        yield
    except OSError as error:
        if error.errno is None or isinstance(error, VerbsError):  # None: from a signal handler
            raise
        if error.errno in (*SHORTAGES, errno.ENOMEM):
            advice = f" {ADVICE}" if error.errno in SHORTAGES else ""
            cause = f"{error.strerror} ({errno.errorcode[error.errno]})"
            raise VerbsError(f"cannot {action}: {cause}.{advice}", errno=error.errno) from None


def check_descriptors(action: str) -> None:
    """For libraries that report whatever they could not open as absent."""
    with if_present(action), contextlib.ExitStack() as spare:
        for _ in range(_NEEDED):
            spare.enter_context(open(os.devnull, "rb", buffering=0))

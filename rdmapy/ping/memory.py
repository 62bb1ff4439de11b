"""Registered memory for the text of a ping."""

from __future__ import annotations

import mmap

from rdmapy.verbs.buffer import Buffer
from rdmapy.verbs.domain import ProtectionDomain
from rdmapy.verbs.enums import Access
from rdmapy.verbs.handle import quiet


def allocate(pd: ProtectionDomain, size: int, access: Access) -> tuple[mmap.mmap, Buffer]:
    """Like `pd.allocate`, but with the mapping too, which searches and compares quickly."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    return memory, quiet(pd.register(memory, access))

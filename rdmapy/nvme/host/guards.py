"""Checks on every command. They can be set before rdma-core is loaded, or where there is none."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rdmapy.nvme.host.queue_core import QueueCore

# Each sees the queue and the bytes of a command before it is sent, and may raise. With one of
# these the pytest plugin keeps tests from writing to a real target.
guards: list[Callable[[QueueCore, bytes], None]] = []

"""Keeps a user's tests from changing the data on a real target."""

from __future__ import annotations

import atexit
import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

from rdmapy.lab.guest import inside
from rdmapy.nvme.host.guards import guards
from rdmapy.nvme.wire.command import Command
from rdmapy.nvme.wire.opcodes import FabricsType
from rdmapy.testing.harmless import name_if_harmful
from rdmapy.testing.nvme_target import parse_address

if TYPE_CHECKING:
    from rdmapy.nvme.host.queue_core import QueueCore


class WriteGuard:
    """Refuses the harmful commands of one pytest run, and of the threads and handlers it leaves.

    A subsystem may have many addresses, local ones too, so every queue is guarded. Only in the lab,
    where nothing is real, are other ports than the target's exempt.
    """

    def __init__(self) -> None:
        self._port: int | None = None
        self._flag = ""
        self._everywhere = self._in_test = False
        self._later_runs = 0
        self._programs_threads = weakref.WeakSet(threading.enumerate())
        self._left_behind: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        # A target goes by the queue id in Connect, whatever the connection was asked for with.
        self._roles: weakref.WeakKeyDictionary[QueueCore, set[bool]] = weakref.WeakKeyDictionary()

    def protect(self, target: str, flag_to_allow: str) -> None:
        self._port, self._flag = None, flag_to_allow
        with contextlib.suppress(pytest.UsageError):  # the option may yet prove to be a suite's
            self._port = parse_address(target)[1]
        self._guard_everywhere()

    def lift(self) -> None:
        self._everywhere = False
        if self._check in guards:
            guards.remove(self._check)

    def end_run(self) -> None:
        """Give the program that called pytest its own threads back."""
        if not self._everywhere:
            return
        # Handlers run in reverse order, so this comes before all that the run has registered.
        atexit.register(self._guard_everywhere)
        self._left_behind.update(
            thread
            for thread in threading.enumerate()
            if thread not in self._programs_threads and not thread.name.startswith("rdmapy")
        )
        self._everywhere = False
        if not self._left_behind:
            self.lift()  # any guard at all costs every command its fast path

    @contextlib.contextmanager
    def during_a_later_run(self) -> Iterator[None]:
        """That run has a setting of its own, for all but the threads which this one left."""
        self._later_runs += 1
        try:
            yield
        finally:
            self._later_runs -= 1

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self) -> Iterator[None]:
        self._in_test = True
        yield
        self._in_test = False

    def _guard_everywhere(self) -> None:
        self._everywhere = True
        if self._check not in guards:
            guards.append(self._check)

    def _covers(self, thread: threading.Thread) -> bool:
        if self._everywhere or thread in self._left_behind:
            return True
        # Nothing tells who started a thread, and it may have been one that was left behind.
        return not self._later_runs and thread not in self._programs_threads

    def _check(self, queue: QueueCore, packed: bytes) -> None:
        command, session = Command.unpack(packed), queue.session
        if command.fabrics_type == FabricsType.CONNECT:
            self._roles.setdefault(queue, set()).add(not command.cdw10 >> 16)
        roles = self._roles.get(queue, {not queue.queue_id})
        name = next(filter(None, (name_if_harmful(command, admin=admin) for admin in roles)), None)
        if name is None or not self._covers(threading.current_thread()):
            return
        if inside() and self._port not in (None, session.peer[1]):
            return
        why = f"{name} may destroy data or disturb other hosts on {session.name}; see {self._flag}"
        if self._in_test:
            pytest.skip(why)
        raise pytest.UsageError(why)

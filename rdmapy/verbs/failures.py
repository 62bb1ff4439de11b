"""Words for work that failed, and the memory of what stopped a queue pair."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from rdmapy._base.core import core_of
from rdmapy.errors import CompletionError, FlushedByClose
from rdmapy.verbs.enums import CompletionStatus as Status
from rdmapy.verbs.enums import Opcode
from rdmapy.verbs.remote import as_remote

if TYPE_CHECKING:
    from rdmapy.verbs.tracker import Tracker
    from rdmapy.verbs.work import Work

NO_CAUSE_GIVEN = (
    "the device stopped the queue pair and gave no cause (known ones are MTUs that differ, a "
    "changed address or link, and a request that it refused)"
)
_CAUSES = {
    Status.LOCAL_LENGTH_ERROR: "The message is longer than the buffers or the port allow.",
    Status.LOCAL_QP_OPERATION_ERROR: (
        "The device refused the request, or a message was longer than the receive posted for it."
    ),
    Status.LOCAL_PROTECTION_ERROR: "A local buffer is no longer registered, or is not writable.",
    Status.WINDOW_BIND_ERROR: "The window is still bound, or its region does not allow the bind.",
    Status.BAD_RESPONSE: "The peer answered out of turn. Are both ends connected to each other?",
    Status.LOCAL_ACCESS_ERROR: "The peer wrote to memory that its key does not open.",
    Status.REMOTE_INVALID_REQUEST: (
        "The message may be longer than the peer's receive buffer, an atomic may be misaligned, "
        "the MTUs may differ, or the peer's queue pair may not allow this operation."
    ),
    Status.REMOTE_ACCESS_ERROR: (
        "The rkey is wrong or revoked, the range lies outside the peer's region, or that region "
        "was not registered for this access."
    ),
    Status.REMOTE_OPERATION_ERROR: (
        "The peer could not finish it. Its receive buffer may be too short or deregistered."
    ),
    Status.RETRIES_EXCEEDED: (
        "The peer did not answer, or its answer was lost. It may have gone or not be connected, an "
        "IP or MAC address may have changed, or the path may drop packets of this size (check the "
        "MTU on both sides)."
    ),
    Status.RNR_RETRIES_EXCEEDED: "The peer had no receive posted.",
    Status.FATAL_ERROR: "The device failed; see the kernel log.",
}


class Health:
    """What both queues of a queue pair know about why it stopped."""

    def __init__(self, name: str, qp_number: int, trackers: tuple[Tracker, ...]) -> None:
        self.name = name
        self.qp_number = qp_number
        self.trackers = trackers
        self.first_error: CompletionError | None = None
        self.first_opcode: Opcode | None = None  # of the work that `first_error` is about
        self.reason = ""  # what stopped it, if that was no completion
        self.closed = False
        # Runs in whichever thread notices, perhaps more than once. It must not wait.
        self.on_failure: Callable[[], None] | None = None
        # Finds out whether a failure has stopped the queue pair, and acts on that.
        self.check_state: Callable[[], None] | None = None

    def record(self, work: Work, status: Status) -> None:
        if self.first_error is None and status != Status.FLUSHED:
            self.first_opcode, self.first_error = work.opcode, _real_error(work, status)
        if check_state := self.check_state:
            check_state()
        if on_failure := self.on_failure:
            on_failure()

    def stop(self, reason: str) -> None:
        self.reason = self.reason or reason
        if on_failure := self.on_failure:
            on_failure()

    def collect(self) -> None:
        for tracker in self.trackers:
            tracker.collect()


def describe(work: Work) -> str:
    queue = core_of(work)
    opcode, length, remote = queue.details(work)[:3]
    words = f"the {opcode.name.lower().replace('_', '-')}"
    if opcode not in (Opcode.BIND, Opcode.INVALIDATE):
        words += f" of {length} bytes"
    if remote is not None:
        words += f" at {as_remote(remote).address:#x} with rkey {as_remote(remote).rkey:#x}"
    return f"{words} on {queue.health.name}"


def why_late(work: Work) -> str:
    if work.opcode is Opcode.RECEIVE:
        return "Nothing has arrived."
    if work.opcode is Opcode.SEND:
        return "The peer may have no receive posted, or may be gone."
    return "The peer may be gone, or a send ahead of this may be waiting for a receive."


def _real_error(work: Work, status: Status) -> CompletionError:
    details = core_of(work).details(work)
    place, vendor_error = details.place, details.vendor_error
    words = describe(work) + (f" (request {place} of its batch)" if details.is_batch else "")
    vendor = f", vendor error {vendor_error:#x}" if vendor_error else ""
    cause = _CAUSES.get(status, "")
    message = f"{words} failed: status {status} ({status.text}){vendor}.\n{cause}".rstrip()
    return CompletionError(message, status=status, index=place, vendor_error=vendor_error)


def completion_error(work: Work) -> CompletionError:
    assert work.status is not None
    error = _flush_error(work) if work.status == Status.FLUSHED else _real_error(work, work.status)
    error.work = work
    return error


def _flush_error(work: Work) -> CompletionError:
    health = core_of(work).health
    health.collect()  # the real error may wait in the queue pair's other completion queue
    first = health.first_error if health.qp_number else None  # a shared queue outlives failures
    flushed = f"{describe(work)} was flushed (status 5)"
    if first is not None:
        message = f"{first} After that, {flushed}."
    else:
        message = f"{flushed}: {health.reason or NO_CAUSE_GIVEN}."
    kind = FlushedByClose if health.closed else CompletionError
    return kind(message, status=Status.FLUSHED, first_error=first)

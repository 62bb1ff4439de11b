"""Choosing commands, and the faults that can be done to them."""

from __future__ import annotations

import dataclasses
import operator
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rdmapy._base.checks import BytesLike, byte_view, unsigned
from rdmapy._base.records import struct_of
from rdmapy.nvme.target.plan import DO_NOT_RETRY, Plan
from rdmapy.nvme.target.records import ORIGIN, Entry, SeenCommand, decode
from rdmapy.nvme.target.rules import Rule, RuleBook, RuleCore, check_counts, check_function
from rdmapy.nvme.transport.link import SHORT_SIZE
from rdmapy.nvme.wire.admin import parse_log_page
from rdmapy.nvme.wire.command import Command, returns_data, sends_data
from rdmapy.nvme.wire.completion import Completion
from rdmapy.nvme.wire.describe import BLOCK_OPCODES
from rdmapy.nvme.wire.nvm import BlockFields
from rdmapy.nvme.wire.opcodes import AdminOpcode, FabricsType, LogPage
from rdmapy.nvme.wire.status import Status

if TYPE_CHECKING:
    from rdmapy.nvme.target.catalog import Catalog
    from rdmapy.nvme.target.rules import Action
    from rdmapy.nvme.target.task import Task

_FABRICS = int(AdminOpcode.FABRICS)
_unpack_head = struct_of(Command, "opcode", "nsid").unpack
_unpack_blocks = struct_of(BlockFields, "lba", "more_blocks").unpack


class CommandMatch:
    """The commands that `Target.on` chose. Each method adds a rule for them, and returns it."""

    def __init__(
        self,
        book: RuleBook,
        catalog: Catalog,
        opcode: int | None,
        queue_id: int | None,
        port_id: int | None,
        nsid: int | None,
        lba: int | range | None,
        when: Callable[[SeenCommand], object] | None,
        skip: int,
        times: int | None,
    ) -> None:
        self._book, self._catalog, self._port = book, catalog, port_id
        self._opcode = None if opcode is None else unsigned("opcode", opcode, 8)
        self._queue = None if queue_id is None else unsigned("queue_id", queue_id, 16)
        self._nsid = None if nsid is None else unsigned("nsid", nsid, 32)
        self._lbas = _lba_range(lba)
        chosen = None if when is None else check_function("when", when)
        self._when = None if chosen is None else lambda entry: chosen(decode(entry))
        self._counts = check_counts(skip, times)
        self._fabrics_type = None
        if isinstance(opcode, FabricsType):
            self._opcode, self._fabrics_type = _FABRICS, int(opcode)
        self._admin = self._needs_admin_queue(opcode)
        if lba is not None and (self._admin or self._opcode not in (None, *BLOCK_OPCODES)):
            raise ValueError("lba can match only a command that names blocks, such as a Read")

    def _needs_admin_queue(self, opcode: int | None) -> bool | None:
        """Admin and I/O commands share their numbers, so an opcode alone is not enough."""
        on_admin_queue = None if self._queue is None else not self._queue
        if opcode is None or self._opcode == _FABRICS:
            return on_admin_queue
        if type(opcode) is int:
            return bool(on_admin_queue)
        admin = isinstance(opcode, AdminOpcode)
        if on_admin_queue not in (None, admin):
            raise ValueError(f"{opcode!r} is not a command for queue {self._queue}")
        return admin

    def _matches(self, entry: Entry) -> bool:
        """It runs for command after command that it does not choose, so it gives up early."""
        raw, queue, lbas = entry[0], entry[ORIGIN].queue_id, self._lbas
        if lbas is not None:
            lba, more_blocks = _unpack_blocks(raw)
            if lba >= lbas.stop or lba + more_blocks < lbas.start:
                return False
        if self._queue is not None and self._queue != queue:
            return False
        if self._port is not None and self._port != entry[ORIGIN].port_id:
            return False
        opcode, nsid = _unpack_head(raw)
        return (
            (self._nsid is None or (self._nsid == nsid and opcode != _FABRICS))
            and self._opcode in (None, opcode)
            and self._admin in (None, not queue)
            and self._fabrics_type in (None, nsid & 0xFF)
            and (lbas is None or (queue != 0 and opcode in BLOCK_OPCODES))
        )

    def _may_break_log(self, entry: Entry) -> bool:
        """Linux cannot connect without the ANA log, which a test with one port is not about."""
        catalog, page = self._catalog, parse_log_page(Command.unpack(entry[0])).page
        return page != LogPage.ANA or not catalog.limits.ana or len(catalog.ports) > 1

    def _add(
        self, name: str, action: Action, sets: str | None = None, *, is_fault: bool = True
    ) -> Rule:
        """`sets` is the attribute of a plan that only one rule can decide."""
        book, decided = self._book, None if sets is None else operator.attrgetter(sets)
        book.opcodes.update(range(256) if self._opcode is None else [self._opcode])
        breaks_logs = is_fault and self._admin and self._opcode == AdminOpcode.GET_LOG_PAGE
        tests = self._matches, self._when or (self._may_break_log if breaks_logs else None)
        return book.add(RuleCore(book, book.commands, name, *tests, action, *self._counts, decided))

    def _set(self, name: str, flag: str) -> Rule:
        return self._add(name, lambda rule, entry, plan: setattr(plan, flag, True), flag)

    def fail(self, status: int, *, do_not_retry: bool = True, result: int = 0) -> Rule:
        """Answer with `status`, a `Status` or any number up to 0x7FF, and do nothing else."""
        field = unsigned("status", status, 11) | (DO_NOT_RETRY if do_not_retry and status else 0)
        failure = field, unsigned("result", result, 64)

        def act(rule: RuleCore, entry: Entry, plan: Plan) -> None:
            plan.failure = failure

        return self._add(f"fail with status {int(status):#05x}", act, "decision")

    def respond(
        self, data: BytesLike | Callable[[SeenCommand, bytes], BytesLike] = b"", *, result: int = 0
    ) -> Rule:
        """Answer with success, `result` and `data`, and do nothing else: for any command at all.

        The data is cut or padded with zeros to what the command has room for. A function gets the
        command and the data that it sent, if any, and returns the data.
        """
        fixed = b"" if callable(data) else bytes(byte_view("data", data))
        result = unsigned("result", result, 64)

        def act(rule: RuleCore, entry: Entry, plan: Plan) -> None:
            def answer(task: Task, sent: memoryview) -> None:
                reply = None
                with rule.guard():
                    made = data(decode(entry), bytes(sent)) if callable(data) else fixed
                    reply = bytes(byte_view("the data from a rule", b"" if made is None else made))
                if reply is None:
                    task.complete(Status.INTERNAL_ERROR)
                elif task.offered and returns_data(task.command):
                    task.give_bytes(reply, task.offered)
                else:
                    task.complete()

            def response(task: Task) -> None:
                if task.offered and sends_data(task.command):
                    task.fetch(task.offered, answer)
                else:
                    task.take(answer, memoryview(b""))

            plan.response, plan.result = response, result

        return self._add("respond", act, "decision", is_fault=False)

    def delay(self, seconds: float) -> Rule:
        """Carry the command out, and answer that much later. Other commands go on meanwhile."""
        if not 0 <= seconds <= sys.float_info.max:
            raise ValueError(f"seconds must be finite and not negative, but is {seconds}")

        def act(rule: RuleCore, entry: Entry, plan: Plan) -> None:
            plan.delay += seconds

        return self._add(f"delay by {seconds} s", act)

    def hold(self, *, before: bool = False) -> Rule:
        """Carry the command out, and answer at `Rule.release`, or when the host aborts it.

        With `before`, take its data but carry it out only at the release. A write then lands even
        if its connection has ended meanwhile.
        """
        if before:
            return self._add("hold before", lambda rule, entry, plan: rule.block(plan))

        def act(rule: RuleCore, entry: Entry, plan: Plan) -> None:
            plan.holders.add(rule)
            rule.held[plan] = None

        return self._add("hold", act)

    def drop(self) -> Rule:
        """Carry the command out, and never answer."""
        return self._set("drop", "drop")

    def complete_twice(self) -> Rule:
        """Send the completion twice."""
        return self._set("complete twice", "twice")

    def wrong_id(self, command_id: int | None = None) -> Rule:
        """Answer with another command id: by default its own with the top bit flipped."""
        chosen = None if command_id is None else unsigned("command_id", command_id, 16)

        def change(seen: SeenCommand, completion: Completion) -> Completion:
            wrong = completion.command_id ^ 0x8000 if chosen is None else chosen
            return dataclasses.replace(completion, command_id=wrong)

        return self._edit_completion("answer with a wrong id", change)

    def replace_completion(
        self, completion: BytesLike | Callable[[SeenCommand, Completion], Completion | BytesLike]
    ) -> Rule:
        """Answer with other bytes, from none to 4096 of them.

        A function gets the command and its true `Completion`, and returns another, or bytes.
        """
        if callable(completion):
            return self._edit_completion("replace the completion", completion)
        fixed = _completion_bytes(completion)
        return self._edit_completion("replace the completion", lambda *_: fixed)

    def _edit_completion(self, name: str, change: Callable[[SeenCommand, Completion], Any]) -> Rule:
        def act(rule: RuleCore, entry: Entry, plan: Plan) -> None:
            def edit(completion: Completion) -> bytes:
                with rule.guard():
                    return _completion_bytes(change(decode(entry), completion))
                return completion.pack()

            plan.completion_edit = edit

        return self._add(name, act, "completion_edit")

    def corrupt(self, offset: int = 0) -> Rule:
        """Invert one byte of the data, on its way to the host or from it, and report success.

        `offset` counts from the start of the data or, if the match has an `lba`, from the first
        block that matches. It wraps round, so -1 is the last byte.
        """
        offset = range(offset, offset).start  # any integer, and nothing else
        lbas = self._lbas

        def act(rule: RuleCore, entry: Entry, plan: Plan) -> None:
            def edit(data: memoryview) -> None:
                if lbas is not None:
                    lba, more_blocks = _unpack_blocks(entry[0])
                    block_size = len(data) // (more_blocks + 1)
                    data = data[max(lbas.start - lba, 0) * block_size :]
                    data = data[: (lbas.stop - max(lbas.start, lba)) * block_size]
                data[offset % len(data)] ^= 0xFF

            plan.data_edits.append(edit)

        return self._add(f"corrupt byte {offset}", act)

    def replace_data(self, data: BytesLike | Callable[[SeenCommand, bytes], BytesLike]) -> Rule:
        """Return, or store, other data. It is cut or padded with zeros to the command's length.

        A function gets the command and its true data, and returns the other.
        """
        fixed = b"" if callable(data) else bytes(byte_view("data", data))

        def act(rule: RuleCore, entry: Entry, plan: Plan) -> None:
            def edit(view: memoryview) -> None:
                with rule.guard():
                    other = data(decode(entry), bytes(view)) if callable(data) else fixed
                    fitting = byte_view("the data from a rule", other)[: len(view)]
                    view[:] = bytes(fitting).ljust(len(view), b"\0")

            plan.data_edits.append(edit)

        return self._add("replace the data", act)

    def disconnect(self) -> Rule:
        """End the command's connection, instead of carrying it out."""
        return self._set("disconnect", "disconnect")

    def call(self, function: Callable[[SeenCommand], object]) -> Rule:
        """Call `function` with the command, on the target's thread, and then carry it out."""
        check_function("function", function)
        return self._add("call a function", lambda rule, entry, plan: function(decode(entry)))


def _lba_range(lba: int | range | None) -> range | None:
    if lba is None:
        return None
    if not isinstance(lba, range):
        return range(unsigned("lba", lba, 64), lba + 1)
    if not lba or lba.step != 1 or lba.start < 0:
        raise ValueError(f"lba must be a block or a range of neighbouring blocks, not {lba}")
    return lba


def _completion_bytes(completion: Completion | BytesLike) -> bytes:
    if isinstance(completion, Completion):
        return completion.pack()
    data = bytes(byte_view("the completion", completion))
    if len(data) > SHORT_SIZE:
        raise ValueError(f"the completion has {len(data)} bytes; the limit is {SHORT_SIZE}")
    return data

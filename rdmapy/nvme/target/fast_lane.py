"""Short reads and in-capsule writes that are plainly right, while there are no rules.

Bytecode is what limits the target, and this runs far less of it than a task. It refuses nothing:
at the first command that needs a second look, it leaves that command to the queue.
"""

from __future__ import annotations

import struct
import time
from typing import TYPE_CHECKING

from rdmapy.nvme.target.task import STAGING_SIZE, Task, pack_completion
from rdmapy.nvme.wire.command import USES_SGL
from rdmapy.nvme.wire.opcodes import IOOpcode
from rdmapy.nvme.wire.sgl import IN_CAPSULE, KEYED, KEYED_INVALIDATE
from rdmapy.verbs.buffer import Buffer
from rdmapy.verbs.enums import Opcode, SendFlags
from rdmapy.verbs.requests import SEND_WITH_INVALIDATE
from rdmapy.verbs.tracker import ALWAYS, IF_FAILED

if TYPE_CHECKING:
    from rdmapy.nvme.target.controller import Controller
    from rdmapy.nvme.target.queue import Queue

# Longer runs would leave the host idle while they are prepared.
_LONGEST_RUN = 8
_READ_COMMAND, _WRITE_COMMAND = (USES_SGL << 8 | op for op in (IOOpcode.READ, IOOpcode.WRITE))
_SEND, _WRITE, _RECEIVE = Opcode.SEND, Opcode.WRITE, Opcode.RECEIVE
_UNSIGNALED = int(SendFlags.UNSIGNALED)
_KEYED_TYPES = KEYED_INVALIDATE, KEYED
_HIGHEST_ADDRESS = (1 << 64) - STAGING_SIZE
# The length of the SGL comes as its low 16 bits and the 8 above them.
_unpack_command = struct.Struct("<HHI16xQHBIBQI").unpack_from
# A whole struct rp_request with one buffer, as `verbs.requests.encode` puts it together.
_pack_request = struct.Struct("=BBHI24xQQI24s").pack


def serve(queue: Queue, controller: Controller) -> bool:
    """Answer a run of the commands that have arrived. Returns whether there was any."""
    arrived, idle, active = queue.arrived, queue.idle, queue.active
    subsystem, origin, record = controller.subsystem, queue.origin, queue.record
    find_namespace, post_receive = subsystem.namespaces.get, queue.post_receive
    consumed, size, queue_id, now = queue.consumed, queue.size, queue.id, time.monotonic()
    tasks: list[Task] = []
    posts: list[tuple[Opcode, Buffer, bytes]] = []
    for _ in range(min(len(arrived), len(idle), _LONGEST_RUN)):
        receive, task = arrived[0], idle[-1]
        raw = receive.command.tobytes()
        kind, command_id, nsid, address, length, more, key, sgl_type, lba, control = (
            _unpack_command(raw)
        )
        namespace = find_namespace(nsid)
        if namespace is None or more or length > STAGING_SIZE or command_id in active:
            break
        offset = lba * namespace.block_size
        # Any flag in dword 12 makes the two lengths differ.
        if length != (control + 1) * namespace.block_size or offset + length > namespace.size:
            break
        try:
            if kind == _READ_COMMAND and sgl_type in _KEYED_TYPES:
                if receive.length < 64 or address > _HIGHEST_ADDRESS:
                    break
                part = task.part if len(task.part_view) == length else task.short_staging(length)
                namespace._storage.read_into(offset, task.part_view)
                request = _pack_request(
                    _WRITE, _UNSIGNALED, 1, 0, address, length, key, part._local
                )
                posts.append((_WRITE, part, request))
                subsystem.reads += 1
                subsystem.bytes_read += length
            elif kind == _WRITE_COMMAND and sgl_type == IN_CAPSULE and controller.caches_writes:
                # The length has a fourth byte here. Linux leaves an old key in the three after it.
                if address or key & 0xFF or receive.length < 64 + length:
                    break
                namespace._storage.write(offset, receive.view[64 : 64 + length])
                subsystem.writes += 1
                subsystem.bytes_written += length
            else:
                break
        except OSError:
            break
        consumed += 1
        pack_completion(task.reply_view, 0, 0, consumed % size, queue_id, command_id, 0)
        reply = task.reply
        if sgl_type == KEYED_INVALIDATE:
            request = _pack_request(
                SEND_WITH_INVALIDATE, _UNSIGNALED, 1, key, 0, 0, 0, reply._local
            )
        else:
            request = task.silent_reply
        posts.append((_SEND, reply, request))
        record([raw, origin, now, 0])
        tasks.append(idle.pop())
        buffer = arrived.popleft().buffer
        post_receive(_RECEIVE, buffer, None, buffer._handle, receive.request, ALWAYS, receive)
    if tasks:
        queue.consumed, queue.heard = consumed, now
        _post(queue, posts, tasks)
    return bool(tasks)


def _post(queue: Queue, posts: list[tuple[Opcode, Buffer, bytes]], tasks: list[Task]) -> None:
    """Only the last asks for a completion, which frees all the tasks."""
    _, reply, last = posts.pop()
    post, hold = queue.session.qp._send.post, reply._handle
    for opcode, buffer, request in posts:
        post(opcode, buffer, None, hold, request, IF_FAILED, None)
    post(_SEND, reply, None, hold, last[:1] + b"\0" + last[2:], ALWAYS, tasks)

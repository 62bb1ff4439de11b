"""Two commands that a controller carries out as one, provided that nothing comes between them."""

from __future__ import annotations

import dataclasses

from rdmapy._base.checks import BytesLike, integer
from rdmapy._base.waiting import Exchange
from rdmapy.nvme.host.errors import Unsupported
from rdmapy.nvme.host.namespace_core import NamespaceCore
from rdmapy.nvme.host.queue_core import QueueCore, Sent
from rdmapy.nvme.host.request import Request
from rdmapy.nvme.transport import Buffer, insist
from rdmapy.nvme.transport.capsule import IN_PLACE, RESERVED, Capsule
from rdmapy.nvme.wire.command import FUSE_FIRST, FUSE_SECOND, USES_SGL, Command
from rdmapy.nvme.wire.identify import FUSES_COMPARE_AND_WRITE
from rdmapy.nvme.wire.status import Status


def compare_and_write(
    ns: NamespaceCore,
    lba: int,
    old: BytesLike | Buffer,
    new: BytesLike | Buffer,
    queue_id: int | None,
    deadline: float,
) -> Exchange[None]:
    pair = [
        _capsule(ns, ns.compare, FUSE_FIRST, lba, old),
        _capsule(ns, ns.write, FUSE_SECOND, lba, new),
    ]
    if pair[0].length != pair[1].length:
        raise ValueError(f"old has {pair[0].length} bytes, but new has {pair[1].length}")
    # One that ignored the marks would write whatever the comparison said.
    if not (fuses := ns.controller.current().info.fuses) & FUSES_COMPARE_AND_WRITE:
        raise Unsupported(f"the controller does not fuse Compare and Write (FUSES is {fuses:#x})")
    return _execute(ns.queue(queue_id), pair, deadline)


def _capsule(
    ns: NamespaceCore, command: bytes, mark: int, lba: int, data: BytesLike | Buffer
) -> Capsule:
    """Its data is copied, and it may pass the reservation that keeps other commands out."""
    with ns.memory(command, lba, data) as (lba, blocks, memory):
        integer("blocks", blocks, 1, ns.most_blocks, limit="what one command moves")
        copy = memoryview(bytes(memory.view if isinstance(memory, Buffer) else memory))
    (capsule,) = ns.capsules(command, lba, blocks, copy)
    marked = dataclasses.replace(Command.unpack(capsule.command), flags=USES_SGL | mark).pack()
    return capsule._replace(command=marked, how=capsule.how & ~IN_PLACE | RESERVED)


def _execute(core: QueueCore, pair: list[Capsule], deadline: float) -> Exchange[None]:
    """An interrupt may leave the first alone, which then fails."""
    if core.depth < len(pair):
        raise ValueError(f"fused commands need a depth of 2, but {core.name} has {core.depth}")
    for capsule in pair:
        core.check_guards(capsule.command)
    out: list[Sent] = []
    try:
        yield from core.reserve(out, deadline, room=len(pair))
        for capsule in pair:
            core.remember(core.submit(capsule, out))
    finally:
        insist(core.release, out)
    for sent in out:
        yield from core.wait(sent, deadline, check=False)
    # When one fails, the other is aborted with a status that says no more than that.
    out.sort(key=lambda sent: Request(sent).status == Status.FAILED_FUSED_COMMAND)
    for sent in out:
        yield from core.wait(sent, deadline)

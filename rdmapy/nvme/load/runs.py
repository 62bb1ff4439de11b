"""A load from its arguments, and the reading back of what it wrote."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from rdmapy._base.checks import instance, integer
from rdmapy._base.core import core_of
from rdmapy._base.waiting import Exchange, deadline_after
from rdmapy.nvme.load.engine import Engine, Progress
from rdmapy.nvme.load.plan import Plan, at_random, in_order, listed
from rdmapy.nvme.load.result import LoadResult
from rdmapy.nvme.load.verifier import Verifier
from rdmapy.nvme.wire.identify import format_in_use
from rdmapy.nvme.wire.protection import ProtectionInfo

if TYPE_CHECKING:
    from rdmapy.nvme.host.namespace_core import NamespaceCore

# Runs an engine to its end. Without one, that is done on the namespace that the load was made for.
Carrier: TypeAlias = Callable[[Engine], Exchange[LoadResult]]

_ENDLESS = 1 << 63


class _DefaultSize(int):
    """Tells a size that was left out, which adapts to the blocks, from the same number given."""


DEFAULT_SIZE: int = _DefaultSize(4096)


def run_load(
    namespace: NamespaceCore,
    *,
    size: int,
    depth: int | None,
    count: int | None,
    duration: float | None,
    write_fraction: float,
    random: bool,
    seed: int,
    lba: int,
    blocks: int | None,
    verify: bool,
    queue_id: int,
    progress: Progress | None,
    timeout: float | None,
    carrier: Carrier | None = None,
) -> Exchange[LoadResult]:
    deadline_after(timeout)
    core, block_size = namespace.queue(queue_id), namespace.block_size
    if size is DEFAULT_SIZE:
        fitting = size >> format_in_use(namespace.info).lbads
        size = min(fitting or 1, namespace.most_blocks) * block_size
    step = _blocks_in(namespace, size)
    lba, _ = namespace.range(lba, 1)
    _, blocks = namespace.range(lba, namespace.blocks - lba if blocks is None else blocks)
    if blocks < step:
        raise ValueError(f"a command of {size} bytes does not fit in {blocks} blocks")
    starts = range(lba, lba + blocks // step * step, step)
    depth = core.depth if depth is None else depth
    depth = integer("depth", depth, 1, core.depth, limit="the depth of the queue")
    if count is None and duration is None:
        raise ValueError("a load needs a count, a duration or both")
    most = _ENDLESS if count is None else integer("count", count, 1, _ENDLESS)
    if duration is not None and not _number("duration", duration) > 0:
        raise ValueError(f"duration must be more than 0 seconds, but is {duration}")
    if not 0 <= _number("write_fraction", write_fraction) <= 1:
        raise ValueError(f"write_fraction must be from 0 to 1, but is {write_fraction}")
    if progress is not None and not callable(progress):
        raise TypeError(f"progress must be callable, not {type(progress).__name__}")
    seed = integer("seed", seed, 0, (1 << 64) - 1)

    plan = Plan(at_random(starts, seed) if random else in_order(starts), write_fraction, seed)
    if write_fraction:
        namespace.check_writable()
    verifier = None
    if verify:
        verifier = Verifier(starts, _stamped_size(namespace), expect_stamps=not write_fraction)
        depth = min(depth, blocks // step)  # commands must not overlap
    engine = Engine(
        namespace, plan, verifier, queue_id=queue_id, blocks=step, depth=depth, count=most,
        duration=duration, timeout=timeout, progress=progress,
    )  # fmt: skip
    result = yield from _run(engine, namespace, carrier)
    if not core_of(result) or result.error is not None:
        return result
    back = yield from read_back(namespace, result, queue_id, timeout, carrier)
    return dataclasses.replace(
        result,
        verified_blocks=result.verified_blocks + back.verified_blocks,
        bad_blocks=back.bad_blocks,
        error=back.error,
        retried=result.retried + back.retried,
    )


def read_back(
    namespace: NamespaceCore,
    load: LoadResult,
    queue_id: int,
    timeout: float | None,
    carrier: Carrier | None = None,
) -> Exchange[LoadResult]:
    deadline_after(timeout)
    if (stamped := core_of(instance("load", load, LoadResult))) is None:
        raise ValueError("that load did not stamp its blocks; run it with verify=True")
    namespace.check_not_retired()
    step, written = _blocks_in(namespace, load.size), dict(stamped)
    verifier = Verifier(range(0, namespace.blocks, step), _stamped_size(namespace), written=written)
    engine = Engine(
        namespace, Plan(listed(sorted(written))), verifier,
        queue_id=queue_id, blocks=step, depth=load.depth, count=len(written), timeout=timeout,
    )  # fmt: skip
    return _run(engine, namespace, carrier)


def _run(engine: Engine, namespace: NamespaceCore, carrier: Carrier | None) -> Exchange[LoadResult]:
    if carrier is not None:
        return (yield from carrier(engine))
    yield from engine.run(namespace)
    return engine.result()


def checked(result: LoadResult, check: bool) -> LoadResult:
    if check and result.error is not None:
        raise result.error
    return result


def _stamped_size(namespace: NamespaceCore) -> int:
    return namespace.block_size - (ProtectionInfo.SIZE if namespace.protection else 0)


def _blocks_in(namespace: NamespaceCore, size: int) -> int:
    largest = namespace.most_blocks * namespace.block_size
    size = integer("size", size, namespace.block_size, largest, limit="what one command moves")
    blocks, rest = divmod(size, namespace.block_size)
    if rest:
        raise ValueError(f"size must be whole blocks of {namespace.block_size} bytes, not {size}")
    return blocks


def _number(name: str, value: float) -> float:
    if not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return value

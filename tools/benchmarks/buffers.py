"""Instructions to get and give back registered memory, beside registering it each time.

Needs `--count-instructions`, which makes the guest's clock count one nanosecond an instruction.
"""

from __future__ import annotations

import argparse
import contextlib
import mmap
import time
from collections.abc import Callable, Sequence
from typing import Any

import rdmapy
from rdmapy import Access

KIB, MIB = 1 << 10, 1 << 20
SMALL = 4 * KIB
BARE_REGISTRATION = 33_000  # ibv_reg_mr and ibv_dereg_mr of 4 KiB, with no binding around them
READ = Access.REMOTE_READ


def cost(loop: Callable[[range], None], rounds: int) -> int:
    """The median of five runs, so that a timer tick in one of them does not count."""
    loop(range(min(rounds, 20)))
    runs = []
    for _ in range(5):
        start = time.perf_counter_ns()
        loop(range(rounds))
        runs.append((time.perf_counter_ns() - start) // rounds)
    return sorted(runs)[2]


def registering(pd: rdmapy.ProtectionDomain, memory: mmap.mmap) -> int:
    def loop(rounds: range) -> None:
        for _ in rounds:
            pd.register(memory, READ).close()

    return cost(loop, 40)


def pool_hit(pd: rdmapy.ProtectionDomain, entries: int) -> int:
    def loop(rounds: range) -> None:
        for _ in rounds:
            pool.acquire().release()

    with rdmapy.BufferPool(pd, size=KIB, count=entries) as pool:
        return cost(loop, 500)


def cache_hit(pd: rdmapy.ProtectionDomain, entries: int) -> int:
    def loop(rounds: range) -> None:
        for _ in rounds:
            cache.acquire(SMALL).release()

    with rdmapy.BufferCache(pd, max_idle_bytes=1 << 40) as cache:
        for buffer in [cache.acquire(SMALL) for _ in range(entries)]:
            buffer.release()
        result = cost(loop, 500)
        assert cache.stats.misses == cache.stats.entries == entries
    return result


def registration_hit(pd: rdmapy.ProtectionDomain, entries: int) -> int:
    objects = [bytearray(SMALL) for _ in range(entries)]
    spread = objects[:: entries // 100] * 5

    def loop(rounds: range) -> None:
        for memory in spread[: len(rounds)]:
            cache.acquire(memory, READ).release()

    with rdmapy.RegistrationCache(pd, max_entries=entries) as cache:
        for memory in objects:
            cache.acquire(memory, READ).release()
        result = cost(loop, len(spread))
        assert cache.stats.misses == cache.stats.entries == entries
    return result


def mapping(qp: rdmapy.QueuePair, memory: Any) -> int:
    def loop(rounds: range) -> None:
        for _ in rounds:
            fast.map(memory, READ).release()

    with rdmapy.FastRegPool(qp, cache_objects=True) as fast:
        result = cost(loop, 40)
        assert fast.stats.misses <= 1
    return result


def report_hits(pd: rdmapy.ProtectionDomain, ours: int) -> None:
    print(f"{'acquire + release, a hit':26}{'100':>8}{'10,000':>8}  entries; goal")
    for name, measure, share in (
        ("BufferPool", pool_hit, 8),
        ("BufferCache", cache_hit, 8),
        ("RegistrationCache", registration_hit, 6),
    ):
        few, many = measure(pd, 100), measure(pd, 10_000)
        goal = min(ours, BARE_REGISTRATION) // share
        verdict = "met" if max(few, many) <= goal and many <= few * 1.05 else "MISSED"
        print(f"{name:26}{few:8,}{many:8,}  at most {goal:,} and within 5%: {verdict}")


def main(arguments: Sequence[str] | None = None) -> None:
    argparse.ArgumentParser(description=__doc__).parse_args(arguments)
    with rdmapy.open_device() as device, contextlib.ExitStack() as stack:
        pd, cq = (stack.enter_context(made) for made in (device.create_pd(), device.create_cq(64)))
        qp, peer = (stack.enter_context(pd.create_qp(rdmapy.QPType.RC, cq)) for _ in range(2))
        qp.connect(peer.endpoint)
        peer.connect(qp.endpoint)
        memories = [mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) for size in (SMALL, MIB)]
        buffers = [stack.enter_context(pd.register(memory, Access.MW_BIND)) for memory in memories]
        scattered = [[bytes(64), bytes(len(memory) - 64)] for memory in memories]
        rows = {
            "register + close": [registering(pd, memory) for memory in memories],
            "map + release, a Buffer": [mapping(qp, buffer) for buffer in buffers],
            "map + release, an object": [mapping(qp, memory) for memory in memories],
            "map + release, bounced": [mapping(qp, segments) for segments in scattered],
        }
        print(f"{'instructions':26}{'4 KiB':>10}{'1 MiB':>10}")
        for name, (small, large) in rows.items():
            print(f"{name:26}{small:10,}{large:10,}")
        print()
        report_hits(pd, rows["register + close"][0])


if __name__ == "__main__":
    main()

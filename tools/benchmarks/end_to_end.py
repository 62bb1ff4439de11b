"""By the clock: 64 KiB writes beside ib_write_bw, a ping beside rping, and the CPU of idle waits.

Needs `--cpus 2`, since ib_write_bw spins. Emulated time is noisy, so the contestants take turns and
the median counts.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import statistics
import sys
import time
from collections.abc import Callable

import ping_cost
from _support import at_least, at_most, output_of, print_table, serving

import rdmapy
from rdmapy.bench.client import Client

SIZE, WRITES, ROUNDS = 64 << 10, 600, 5
OURS, THEIRS = 7303, 7310
IDLE_SECONDS = 3


def perftest_rate(host: str, port: int) -> float:
    """In bytes a second."""
    command = ["ib_write_bw", "-R", "-F", "-N", "--report_gbits", "-s", SIZE, "-n", WRITES]
    with serving([*command, "-p", port], port):
        lines = [line.split() for line in output_of([*command, "-p", port, host]).splitlines()]
    # Millions of messages a second, which has more digits than the bandwidth.
    return next(float(row[4]) for row in lines if row[:1] == [str(SIZE)]) * 1e6 * SIZE


def our_rate(host: str, seconds: float) -> float:
    with Client(host, OURS, largest=SIZE, timeout=30) as client:
        client.verify(SIZE)
        result = client.throughput("write", SIZE, seconds)
    return result.operations * SIZE / result.seconds


def writes(host: str) -> list[object]:
    theirs, ours = [], []
    with serving([sys.executable, "-m", "rdmapy", "bench", "--listen", "-p", OURS, host], OURS):
        for turn in range(ROUNDS):
            theirs.append(perftest_rate(host, THEIRS + turn))
            ours.append(our_rate(host, WRITES * SIZE / theirs[-1]))
    ratio = at_least(statistics.median(ours) / statistics.median(theirs), 0.95)
    work = "64 KiB writes, MB/s: median (range)"
    return [work, f"ib_write_bw: {spread(theirs, 1e6)}", spread(ours, 1e6), ratio]


def pings(host: str) -> list[object]:
    with ping_cost.both_servers(host):
        theirs = ping_cost.cost(
            ping_cost.rping_client, host, ping_cost.THEIRS, 64, time.monotonic_ns
        )
        ours = ping_cost.cost(ping_cost.our_client, host, ping_cost.OURS, 64, time.monotonic_ns)
    ratio = at_most(ours / theirs, 1.5)
    return ["One ping, ms: best of 3", f"rping: {theirs / 1e6:.2f}", f"{ours / 1e6:.2f}", ratio]


def spread(values: list[float], unit: float) -> str:
    middle, least, most = (f(values) / unit for f in (statistics.median, min, max))
    return f"{middle:.3g} ({least:.3g} to {most:.3g})"


def idle_percent(wait: Callable[..., object]) -> str:
    """Of one CPU, over all the threads of this process."""
    with contextlib.suppress(TimeoutError):
        wait(timeout=0.3)  # the emulator translates code when it first runs
    cpu, began = time.process_time(), time.monotonic()
    with contextlib.suppress(TimeoutError):
        wait(timeout=IDLE_SECONDS)
    return at_most(100 * (time.process_time() - cpu) / (time.monotonic() - began), 1)


def idle_waits(host: str) -> list[list[object]]:
    with rdmapy.listen(host, 0) as listener, contextlib.ExitStack() as stack:
        with concurrent.futures.ThreadPoolExecutor() as pool:
            accepted = pool.submit(listener.accept, timeout=30)
            connection = stack.enter_context(rdmapy.connect(*listener.address))
            stack.enter_context(accepted.result())
        waits = {"Connection.recv": connection.recv, "Listener.accept": listener.accept}
        return [[name, idle_percent(wait)] for name, wait in waits.items()]


def main() -> None:
    host = rdmapy.local_addresses()[0]
    print_table(["By the clock", "Peer", "rdmapy", "Ratio"], [writes(host), pings(host)])
    print_table(["A wait with nothing to do", "Percent of a CPU"], idle_waits(host))


if __name__ == "__main__":
    main()

"""Instructions for one ping, end to end, beside rping: both programs and the kernel between them.

Needs `--count-instructions`. A short run is subtracted from a long one, which leaves out starting
and connecting.
"""

from __future__ import annotations

import contextlib
import io
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from _support import at_most, output_of, print_table, serving

import rdmapy
from rdmapy.cli import main as cli

SHORT, LONG = 20, 220
OURS, THEIRS = 7301, 7302
SIZES = (64, 4096)


def our_client(host: str, port: int, size: int, count: int) -> None:
    options = ["-q", "-i", "0", "-c", str(count), "-s", str(size), "-p", str(port)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        cli(["ping", *options, host], standalone_mode=False)
    if f"{count} sent, {count} received" not in output.getvalue():
        raise SystemExit(output.getvalue())


def rping_client(host: str, port: int, size: int, count: int) -> None:
    output_of(["rping", "-c", "-V", "-a", host, "-p", port, "-S", size, "-C", count])


def busy_ns() -> int:
    """The clock without the time that the guest was idle, in which it runs on."""
    idle = re.findall(r"\.(?:idle|iowait)_sleeptime *: (\d+)", Path("/proc/timer_list").read_text())
    if not idle:
        raise SystemExit("this kernel does not show its idle time in /proc/timer_list")
    return time.perf_counter_ns() - sum(map(int, idle))


def cost(
    client: Callable[[str, int, int, int], None],
    host: str,
    port: int,
    size: int,
    clock: Callable[[], int] = busy_ns,
) -> int:
    def spent(count: int) -> int:
        began = clock()
        client(host, port, size, count)
        return clock() - began

    short, long = (min(spent(count) for _ in range(3)) for count in (SHORT, LONG))
    return round((long - short) / (LONG - SHORT))


@contextlib.contextmanager
def both_servers(host: str) -> Iterator[None]:
    with (
        serving([sys.executable, "-m", "rdmapy", "ping", "--listen", "-p", OURS, host], OURS),
        serving(["rping", "-s", "-P", "-a", host, "-p", THEIRS, "-S", max(SIZES)], THEIRS),
    ):
        yield


def main() -> None:
    host, rows = rdmapy.local_addresses()[0], []
    with both_servers(host):
        for size in SIZES:
            theirs, ours = (
                cost(rping_client, host, THEIRS, size),
                cost(our_client, host, OURS, size),
            )
            rows.append([f"{size} bytes", theirs, ours, at_most(ours / theirs, 1.5)])
    print_table(["One ping", "rping", "rdmapy ping", "Ratio"], rows)


if __name__ == "__main__":
    main()

"""Instructions for one ping, end to end, beside rping: both programs and the kernel between them.

Needs `--count-instructions`. A short run is subtracted from a long one, which leaves out starting
and connecting.
"""

from __future__ import annotations

import contextlib
import io
import sys
import time
from collections.abc import Callable, Iterator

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


def cost(client: Callable[[str, int, int, int], None], host: str, port: int, size: int) -> int:
    def spent(count: int) -> int:
        began = time.perf_counter_ns()
        client(host, port, size, count)
        return time.perf_counter_ns() - began

    # The least of three: the clock also runs while the guest is idle, as on a retransmission.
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

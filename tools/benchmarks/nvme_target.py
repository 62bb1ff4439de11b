"""4 KiB IOPS of `rdmapy.nvme.Target` beside the kernel's target, with fio on the kernel's host.

Runs in the lab, with `--cpus 2` and without `--count-instructions`. The targets keep their blocks
in memory, and take turns, so that a slow spell of the machine hits them all. One of ours has a rule
that looks at every read and write, and matches none.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from _support import print_table

from rdmapy import lab
from rdmapy.nvme import Target

ADDRESS = "192.0.2.1"
RULED = "nqn.2026-12.test:ruled"
SIZE = 16 << 20
CASES = [("randread", 1), ("randread", 32), ("randwrite", 1), ("randwrite", 32)]


def measure(targets: dict[str, Path], seconds: float, rounds: int) -> dict[str, list[float]]:
    """The IOPS of each round, by the name of the job."""
    command = "fio --output-format=json --thread --direct=1 --ioengine=libaio --bs=4k --time_based"
    command += f" --runtime={int(seconds * 1000)}ms --stonewall"
    for _ in range(rounds):
        for pattern, depth in CASES:
            for name, disk in targets.items():
                command += f" --name={name}-{pattern}-{depth} --filename={disk}"
                command += f" --rw={pattern} --iodepth={depth}"
    output = subprocess.run(command.split(), check=True, stdout=subprocess.PIPE).stdout
    results: dict[str, list[float]] = {}
    for job in json.loads(output)["jobs"]:
        results.setdefault(job["jobname"], []).append(job["read"]["iops"] + job["write"]["iops"])
    return results


def main(arguments: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1, help="length of one measurement")
    parser.add_argument("--rounds", type=int, default=3, help="measurements for each median")
    options = parser.parse_args(arguments)
    with contextlib.ExitStack() as stack:
        kernel = stack.enter_context(lab.KernelTarget(ADDRESS, size=SIZE))
        ours = stack.enter_context(Target(ADDRESS, 0, size=SIZE))
        ruled = stack.enter_context(Target(ADDRESS, 0, size=SIZE, subsystem=RULED))
        ruled.on(lba=SIZE).drop()  # far beyond the last block
        kernel.namespaces[0].path.write_bytes(b"\xa5" * SIZE)
        for target in (ours, ruled):
            target.namespaces[0].write(0, b"\xa5" * SIZE)
        targets: dict[str, Target | lab.KernelTarget]
        targets = {"kernel": kernel, "rdmapy": ours, "rule": ruled}
        paths = {}
        for name, target in targets.items():
            host = stack.enter_context(lab.KernelHost())
            host.connect(target)
            paths[name] = host.device()
        results = measure(paths, options.seconds, options.rounds)
    rows = []
    for pattern, depth in CASES:
        theirs, *own = (statistics.median(results[f"{name}-{pattern}-{depth}"]) for name in paths)
        figures = [cell for iops in own for cell in (round(iops), f"{iops / theirs:.2f}")]
        rows.append([pattern.replace("rand", "random "), depth, round(theirs), *figures])
    heading = ["4 KiB I/O", "Depth", "Kernel target", "rdmapy", "Ratio", "With a rule", "Ratio"]
    print_table(heading, rows)


if __name__ == "__main__":
    main(sys.argv[1:])

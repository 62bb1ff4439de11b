"""The NVMe host's own instructions for each 4 KiB read, which are what limits it on an adapter.

Runs in the lab, with `--count-instructions`. It takes the thread's CPU time, less that in the call
that posts a send and in sleeps, where Soft-RoCE does an adapter's work. data_path.py has the cost
of a post. "Host-bound" lets every answer arrive before the host looks, as a fast target would.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from _support import at_most, print_table

from rdmapy import lab, nvme
from rdmapy.verbs.batch import Batch
from rdmapy.verbs.tracker import Tracker

GOAL = 3000
SECONDS_FOR_ALL_ANSWERS = 0.01


class Meter:
    def __init__(self) -> None:
        self.left_out = self.calls = self.overhead = 0
        idle = self.without(int)
        self.overhead = self.cost(lambda count: [idle() for _ in range(count)], 200)

    def without(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            started = time.thread_time_ns()
            result = function(*arguments)
            self.left_out += time.thread_time_ns() - started
            self.calls += 1
            return result

        return call

    def cost(self, run: Callable[[int], object], count: int) -> int:
        """For each of `count` operations. The difference of two runs leaves out their set-up."""

        def total(count: int) -> int:
            self.left_out = self.calls = 0
            started = time.thread_time_ns()
            run(count)
            return time.thread_time_ns() - started - self.left_out - self.calls * self.overhead

        few = count // 16
        run(few)
        return (total(few + count) - total(few)) // count


def main() -> None:
    meter = Meter()
    with (
        lab.KernelTarget() as target,
        nvme.connect(target.address, subsystem=target.subsystem, keep_alive=None) as controller,
    ):
        namespace, commands = controller.namespace(1), controller.io_queues[0]._core.commands
        commands._post = meter.without(commands._post)
        Batch._post_batch = meter.without(Batch._post_batch)
        Tracker.sleep = meter.without(Tracker.sleep)

        def load(count: int, **options: Any) -> int:
            return meter.cost(lambda n: namespace.run_load(count=n, **options), count)

        def read(count: int) -> None:
            for lba in range(count):
                namespace.read(lba, blocks=8)

        rows = [
            ["`read`", meter.cost(read, 200)],
            ["`run_load`, depth 1", load(512, depth=1, random=True)],
            ["`run_load`, depth 32, at Soft-RoCE's pace", load(4096, random=True)],
        ]
        Tracker.sleep = meter.without(lambda *_: time.sleep(SECONDS_FOR_ALL_ANSWERS))
        rows.append(["`run_load`, depth 32, host-bound, in order", load(8192)])
        rows.append(["`run_load`, depth 32, host-bound, random", bound := load(8192, random=True)])
    rows.append([f"The last, over {GOAL:,}", at_most(bound / GOAL, 1)])
    print_table(["4 KiB reads", "Instructions for each"], rows)


if __name__ == "__main__":
    main()

"""Instructions for one write, posted and completed, beside C, pyverbs and PyPI's ibverbs.

Needs `--count-instructions`. null_provider.c stands in for the device, whose cost is the same for
all and would hide the differences.
"""

from __future__ import annotations

import importlib.machinery
import json
import os
import sys

from _support import BUILT, FOLDER, at_most, output_of, print_table

SYSTEM_PYTHON, SYSTEM_PACKAGES = "/usr/bin/python3", "/usr/lib/python3/dist-packages"
PEERS = ("pyverbs", "ibverbs")
# The work, its key for the others, its key for rdmapy, and the goal against the best Python peer.
ROWS = (
    ("One new write", "new", "new", 0.6),
    ("One new write, waited for with a timeout", "new", "new_with_timeout", 0.6),
    ("One prepared write", "prepared", "prepared", 1.0),
    ("Batch of 64, each; the others signal all", "batch_all_signaled", "batch", 0.17),
    ("Batch of 64, each; all signal the last only", "batch", "batch", None),
)


def measure(name: str) -> dict[str, int]:
    environment = {**os.environ, "LD_PRELOAD": str(BUILT / "null_provider.so")}
    python = sys.executable
    if name == "pyverbs":
        # Builds of Python differ in speed, so use this one if the system's pyverbs fits it.
        suffix = importlib.machinery.EXTENSION_SUFFIXES[0]
        if os.path.exists(f"{SYSTEM_PACKAGES}/pyverbs/device{suffix}"):
            environment["PYTHONPATH"] = SYSTEM_PACKAGES
        else:
            python = SYSTEM_PYTHON
    command = [BUILT / "write_in_c"] if name == "C" else [python, FOLDER / "_bindings.py", name]
    costs: dict[str, int] = json.loads(output_of(command, environment))
    return costs


def main() -> None:
    others, ours = {name: measure(name) for name in ("C", *PEERS)}, measure("rdmapy")
    rows = []
    for work, key, our_key, goal in ROWS:
        ratio = ours[our_key] / min(others[peer][key] for peer in PEERS)
        verdict = f"{ratio:.2f}" if goal is None else at_most(ratio, goal)
        rows.append([work, *(c[key] for c in others.values()), ours[our_key], verdict])
    print_table(["Instructions", *others, "rdmapy", "Of the best Python peer"], rows)

    rows = []
    for work, few, many in (
        ("100 and 1,000 in flight", ours["100_in_flight"], ours["1000_in_flight"]),
        ("20 and 200 queue pairs", ours["20_qps"], ours["200_qps"]),
    ):
        rows.append([work, few, many, at_most(many / few, 1.05)])
    print_table(["One new write with", "Few", "Ten times as many", "Ratio"], rows)


if __name__ == "__main__":
    main()

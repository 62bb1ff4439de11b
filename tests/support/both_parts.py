"""Runs the suite as two pytest processes side by side: one native, one in the lab.

The native part collects everything and writes a plan: the files that hold tests for the guest.
Its output is shown first, and the guest's follows. conftest.py is the other half of this.
"""

import collections
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LAB_SECONDS = 1500


def start(part, folder, arguments, **options):
    env = {**os.environ, "RDMAPY_TEST_PART": part, "RDMAPY_TEST_FOLDER": str(folder)}
    # The guest reuses what the native collection compiles.
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    if sys.stdout.isatty():
        env.setdefault("PY_COLORS", "1")
        env.setdefault("COLUMNS", str(shutil.get_terminal_size().columns))
    return subprocess.Popen([sys.executable, "-m", "pytest", *arguments], env=env, **options)


def run_parts(folder, arguments):
    """Return the exit status of each part that ran."""
    parts = {"native": start("native", folder, arguments)}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    signal.signal(signal.SIGINT, lambda *_: None)  # both parts get Ctrl-C, and report
    try:
        plan = folder / "plan.json"
        while not plan.exists() and parts["native"].poll() is None:
            time.sleep(0.05)
        if plan.exists() and json.loads(plan.read_text()):
            lab = ["--rdma-lab", f"--rdma-lab-share={folder}", f"--rdma-lab-timeout={LAB_SECONDS}"]
            lab.append("--override-ini=cache_dir=.pytest_cache/lab")
            # A file, because a full pipe would hold the guest up.
            with open(folder / "lab.log", "wb") as log:
                parts["lab"] = start(
                    "lab", folder, lab + arguments, stdin=subprocess.DEVNULL, stdout=log, stderr=log
                )
        parts["native"].wait()
        if "lab" in parts:
            print("\nIn the lab:", flush=True)
            follow(folder / "lab.log", parts["lab"])
        return {name: process.wait() for name, process in parts.items()}
    finally:
        for process in parts.values():
            process.kill()


def follow(path, process):
    with open(path, "rb") as log:
        while True:
            ended = process.poll() is not None
            sys.stdout.buffer.write(log.read())
            sys.stdout.flush()
            if ended:
                return
            time.sleep(0.1)


def main(arguments):
    totals = collections.Counter()
    with tempfile.TemporaryDirectory(prefix="rdmapy-test-") as name:
        statuses = run_parts(Path(name), arguments)
        for part, status in statuses.items():
            path = Path(name, f"{part}.json")
            counts = json.loads(path.read_text()) if path.exists() else {}
            totals.update(counts)
            if (status or (part == "lab" and not counts)) and not counts.get("failed"):
                print(f"The {part} part did not run to its end (exit status {status}).")
                totals["failed"] += 1
    if totals["inapplicable"]:
        print(f"{totals['inapplicable']} deselected for a capability that the device lacks")
    if totals["skipped"]:
        print(f"{totals['skipped']} skipped or expected to fail, for the reasons given above")
    print(f"{totals['passed']} passed, {totals['failed']} failed", flush=True)
    return 1 if totals["failed"] else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

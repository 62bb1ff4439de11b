"""What several benchmarks share."""

from __future__ import annotations

import contextlib
import subprocess
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
ROOT = FOLDER.parents[1]
BUILT = ROOT / "build" / "benchmarks"


def print_table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In Markdown, ready for the docs."""
    for row in (heading, ["---"] * len(heading), *rows):
        cells = (f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |")
    print(flush=True)


def at_most(value: float, goal: float) -> str:
    return f"{value:.2f} (goal: at most {goal:g}{'' if value <= goal else '; MISSED'})"


def at_least(value: float, goal: float) -> str:
    return f"{value:.2f} (goal: at least {goal:g}{'' if value >= goal else '; MISSED'})"


def output_of(command: Sequence[object], env: dict[str, str] | None = None) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, env=env, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(words)}: status {done.returncode}\n{done.stdout}{done.stderr}")
    return done.stdout


@contextlib.contextmanager
def serving(command: Sequence[object], port: int) -> Iterator[None]:
    """Run a server, from when it listens on the RDMA port number `port` until the block ends."""
    words = [str(word) for word in command]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while f":{port} " not in output_of(["rdma", "resource", "show", "cm_id"]):
                if server.poll() is not None:
                    raise SystemExit(f"{' '.join(words)} ended with status {server.returncode}")
                time.sleep(0.1)
            yield
        finally:
            server.kill()

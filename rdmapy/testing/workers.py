"""The workers of pytest-xdist share one kernel, so each needs names of its own there."""

from __future__ import annotations

import os
import re

from rdmapy.lab.guest import configure

_LAB_ADDRESS, _PORT = "192.0.2.1", 4420
_FIRST_ADDRESS, _LAST_ADDRESS = 128, 254


def _worker() -> int | None:
    found = re.fullmatch(r"gw(\d+)", os.environ.get("PYTEST_XDIST_WORKER", ""))
    return int(found[1]) if found else None


def own_nqn(nqn: str) -> str:
    return nqn if (worker := _worker()) is None else f"{nqn}-gw{worker}"


def own_endpoint(address: str) -> tuple[str, int]:
    """Another address rather than another port, since tests take the usual port for granted."""
    if (worker := _worker()) is None:
        return address, _PORT
    if address != _LAB_ADDRESS or _FIRST_ADDRESS + worker > _LAST_ADDRESS:
        return address, 0
    address = f"192.0.2.{_FIRST_ADDRESS + worker}"
    configure("ip", "address", "replace", f"{address}/24", "dev", "lab0")
    return address, _PORT

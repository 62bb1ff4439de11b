"""The software RDMA drivers that a guest can run on."""

from __future__ import annotations

import os

SOFT_ROCE, SOFT_IWARP = "rxe", "siw"  # as `rdma link add` names them
PROVIDERS = (SOFT_ROCE, SOFT_IWARP)


def checked_provider(choice: str | None) -> str:
    name = "provider"
    if choice is None:
        name = "RDMAPY_LAB_PROVIDER"
        choice = os.environ.get(name) or SOFT_ROCE
    if choice not in PROVIDERS:
        raise ValueError(f"{name} must be rxe (Soft-RoCE) or siw (Soft-iWARP), not {choice!r}")
    return choice

"""The NVMe part of the pytest plugin. Every pytest run loads it, so its imports wait for use."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

from rdmapy.lab.plugin import require_lab

if TYPE_CHECKING:
    from rdmapy.lab import KernelTarget


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("rdmapy")


@pytest.fixture
def kernel_target(rdma_address: str) -> Iterator[KernelTarget]:
    """An open `rdmapy.lab.KernelTarget` with one namespace of 64 MiB. Only in the lab."""
    require_lab("The kernel target")
    from rdmapy.lab import KernelTarget

    with KernelTarget(rdma_address) as target:
        yield target

"""The `scripted_target` fixture. Every pytest run loads this, so its imports wait for use.

PYTEST_DONT_REWRITE
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from rdmapy.nvme.target.target import Target

_targets: dict[pytest.Item, Target] = {}


@pytest.fixture
def scripted_target(request: pytest.FixtureRequest, rdma_address: str) -> Iterator[Target]:
    """A running `rdmapy.nvme.Target` on a free port, with one namespace of 64 MiB in memory.

    Under pytest-xdist, each worker's has an NQN of its own.
    """
    from rdmapy.nvme.target.target import DEFAULT_SUBSYSTEM, Target
    from rdmapy.testing.workers import own_nqn

    with Target(rdma_address, 0, subsystem=own_nqn(DEFAULT_SUBSYSTEM)) as target:
        _targets[request.node] = target
        try:
            yield target
        finally:
            del _targets[request.node]


@pytest.hookimpl(trylast=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    """Closing would raise a rule's exception too, but that makes an error of a test that passed."""
    if item in _targets:
        from rdmapy._base.core import core_of

        core_of(_targets[item]).raise_failure()

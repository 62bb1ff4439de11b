"""The NVMe part of the pytest plugin. Every pytest run loads it, so its imports wait for use."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

from rdmapy.testing.plugin import require_lab

if TYPE_CHECKING:
    from rdmapy import nvme
    from rdmapy.lab import KernelTarget
    from rdmapy.testing.nvme_target import TargetUnderTest

pytest_plugins = ["rdmapy.testing.scripted_fixture"]


def pytest_addoption(parser: pytest.Parser) -> None:
    option = parser.getgroup("rdmapy").addoption
    option(
        "--nvme-target",
        metavar="HOST[:PORT]",
        help="A real target for the nvme_* fixtures, in place of the lab's.",
    )
    option("--nvme-subsystem", metavar="NQN", help="Its subsystem, if it has several.")
    option("--nvme-namespace", type=int, metavar="NSID", help="Its namespace (the first).")
    option("--nvme-host-nqn", metavar="NQN", help="The host NQN that it admits.")
    option(
        "--nvme-allow-writes",
        action="store_true",
        help="Let tests destroy the data on --nvme-target. Otherwise those that try are skipped.",
    )


def pytest_configure(config: pytest.Config) -> None:
    if config.option.nvme_target is not None:
        from rdmapy.testing.nvme_target import parse_address
        from rdmapy.testing.write_guard import protect

        _, port = parse_address(config.option.nvme_target)
        if not config.option.nvme_allow_writes:
            config.add_cleanup(protect(port))


@pytest.fixture
def kernel_target(rdma_address: str) -> Iterator[KernelTarget]:
    """An open `rdmapy.lab.KernelTarget` with one namespace of 64 MiB. Only in the lab."""
    require_lab("The kernel target")
    from rdmapy.lab import KernelTarget

    with KernelTarget(rdma_address) as target:
        yield target


@pytest.fixture
def nvme_target(request: pytest.FixtureRequest, rdma_address: str) -> TargetUnderTest:
    """Where the target is: `--nvme-target`, or else `kernel_target`.

    It has `address`, `port`, `subsystem`, `host_nqn` and `connect(**options)`.
    """
    from rdmapy.testing.nvme_target import TargetUnderTest, find_target

    option = request.config.option
    if option.nvme_target is not None:
        return find_target(option.nvme_target, option.nvme_subsystem, option.nvme_host_nqn)
    require_lab("Without --nvme-target, the target")
    kernel = request.getfixturevalue("kernel_target")
    return TargetUnderTest(kernel.address, kernel.port, kernel.subsystem, option.nvme_host_nqn)


@pytest.fixture
def nvme_controller(
    request: pytest.FixtureRequest, nvme_target: TargetUnderTest
) -> Iterator[nvme.Controller]:
    """A `rdmapy.nvme.Controller` of `nvme_target`. A failure's report shows its last commands."""
    with nvme_target.connect() as controller:
        yield controller
        for queue in (controller.admin, *controller.io_queues):
            lines = "\n".join(queue.history)
            request.node.add_report_section("teardown", f"NVMe queue {queue.queue_id}", lines)


@pytest.fixture
def nvme_namespace(pytestconfig: pytest.Config, nvme_controller: nvme.Controller) -> nvme.Namespace:
    """A `rdmapy.nvme.Namespace` of `nvme_controller`: `--nvme-namespace`, or else the first."""
    chosen = pytestconfig.option.nvme_namespace
    nsids = nvme_controller.namespace_ids() if chosen is None else [chosen]
    if not nsids:
        pytest.fail("The subsystem shows this host no namespace.", pytrace=False)
    return nvme_controller.namespace(nsids[0])

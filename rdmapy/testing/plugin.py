"""The pytest plugin: `--rdma-lab`, and fixtures for tests that need a device.

pytest loads this wherever rdmapy is installed, so it imports the rest only when that is used.
PYTEST_DONT_REWRITE
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import TYPE_CHECKING

import pytest

import rdmapy
from rdmapy._base import units
from rdmapy.testing import options

if TYPE_CHECKING:
    from rdmapy.lab import Link

pytest_plugins = ["rdmapy.testing.start_up", "rdmapy.testing.nvme_fixtures"]

_ADVICE = "To run this test on Soft-RoCE in a throwaway guest, use `pytest --rdma-lab`."
_SECONDS_TO_CONNECT = 20


class _PlainImports:
    """Finds rdmapy's modules before pytest does, which would compile each anew for its assertions.

    In the guest, where the result is not kept, that takes many seconds.
    """

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        return PathFinder.find_spec(name, path) if name.startswith("rdmapy.") else None

    def remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    if config := pluginmanager.get_plugin("pytestconfig"):
        sys.meta_path.insert(0, finder := _PlainImports())
        config.add_cleanup(finder.remove)
    option = parser.getgroup("rdmapy", "RDMA (rdmapy)").addoption
    option("--rdma-lab", action="store_true", help="Run in a throwaway guest with Soft-RoCE.")
    option(
        "--rdma-lab-kernel",
        metavar="KERNEL",
        help="The guest's kernel: 6.12 (the default), 6.1, latest, a .deb or a vmlinuz.",
    )
    option(
        "--rdma-lab-provider",
        metavar="PROVIDER",
        help="The guest's devices: rxe (Soft-RoCE, the default) or siw (Soft-iWARP).",
    )
    option(
        "--rdma-lab-cpus", type=units.integer, default=1, metavar="N", help="The guest's CPUs (1)."
    )
    option(
        "--rdma-lab-memory",
        type=units.mebibytes,
        default=2048,
        metavar="MIB",
        help="The guest's memory (2048).",
    )
    option(
        "--rdma-lab-timeout",
        type=units.seconds,
        metavar="SECONDS",
        help="Stop the guest after this.",
    )
    option(
        "--rdma-lab-share",
        action="append",
        default=[],
        metavar="FOLDER",
        help="A further folder that the guest may write. May be repeated.",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    if not config.option.rdma_lab or config.option.help or config.option.version:
        return None
    from rdmapy.lab.guest import inside

    if inside():
        return None
    from rdmapy.testing.lab_run import run_pytest_in_lab

    return run_pytest_in_lab(config)


def require_lab(what: str) -> None:
    """Fail the test, with advice, unless it runs in the guest."""
    from rdmapy.lab.guest import inside

    if not inside():
        pytest.fail(f"{what} exists only in the lab.\n{_ADVICE}", pytrace=False)


@pytest.fixture
def rdma_device(pytestconfig: pytest.Config) -> Iterator[rdmapy.Device]:
    """An open `rdmapy.Device`: `--rdma-device`, or else the first with an active port."""
    from rdmapy.lab.guest import inside, own_device

    # An open link's devices must not take the place of the lab's own.
    name = options.option(pytestconfig, "--rdma-device") or (own_device() if inside() else None)
    try:
        device = rdmapy.open_device(name)
    except rdmapy.RdmaUnavailable as error:
        raise pytest.fail.Exception(f"{error}\n{_ADVICE}", pytrace=False) from None
    with device:
        yield device


@pytest.fixture(scope="session")
def rdma_address(pytestconfig: pytest.Config) -> str:
    """A local IP address that an RDMA device serves: `--rdma-address`, or else the first."""
    from rdmapy.lab.guest import inside

    if chosen := options.option(pytestconfig, "--rdma-address"):
        return str(chosen)
    if inside():
        return "192.0.2.1"
    try:
        addresses = rdmapy.local_addresses()
    except rdmapy.RdmaUnavailable as error:
        raise pytest.fail.Exception(f"{error}\n{_ADVICE}", pytrace=False) from None
    if not addresses:
        pytest.fail(f"No active RDMA port here has an IP address.\n{_ADVICE}", pytrace=False)
    return addresses[0]


@pytest.fixture
def rdma_pair(rdma_address: str) -> Iterator[tuple[rdmapy.Connection, rdmapy.Connection]]:
    """Both ends of one connection, as `(client, server)`."""
    from concurrent.futures import ThreadPoolExecutor
    from contextlib import ExitStack

    with ExitStack() as connections:
        # The listener closes first, so that a failed connect ends the accept at once.
        with ThreadPoolExecutor(1) as thread, rdmapy.listen(rdma_address, 0) as listener:
            accepting = thread.submit(listener.accept, timeout=_SECONDS_TO_CONNECT)
            client = rdmapy.connect(*listener.address, timeout=_SECONDS_TO_CONNECT)
            connections.enter_context(client)
            server = connections.enter_context(accepting.result())
        yield client, server


@pytest.fixture
def rdma_link() -> Iterator[Link]:
    """An open `rdmapy.lab.Link`, with no delay or loss yet. Only in the lab."""
    require_lab("The link")
    from rdmapy.lab.link import Link

    with Link() as link:
        yield link

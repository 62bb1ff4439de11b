"""Where pytest finds the plugin, which is in `rdmapy.testing`. PYTEST_DONT_REWRITE"""

from rdmapy.testing.plugin import (
    pytest_addoption,
    pytest_cmdline_main,
    pytest_plugins,
    rdma_address,
    rdma_device,
    rdma_link,
    rdma_pair,
    require_lab,
)

__all__ = [
    "pytest_addoption",
    "pytest_cmdline_main",
    "pytest_plugins",
    "rdma_address",
    "rdma_device",
    "rdma_link",
    "rdma_pair",
    "require_lab",
]

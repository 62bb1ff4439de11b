"""The example of a failover, run as it stands."""

from examples.test_nvme_failover import *  # noqa: F403

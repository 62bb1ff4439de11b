"""The example scenarios, run as they stand."""

import pytest

from examples.test_nvme_scenarios import *  # noqa: F403

pytestmark = pytest.mark.lab_only

"""The example scenarios, run as they stand."""

import pytest

from examples.test_nvme_authentication import *  # noqa: F403
from examples.test_nvme_fencing import *  # noqa: F403
from examples.test_nvme_scenarios import *  # noqa: F403

pytestmark = pytest.mark.lab_only

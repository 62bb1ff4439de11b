"""The types of the pytest plugin's fixtures."""

from typing import TYPE_CHECKING

from rdmapy._base.exports import publish

if TYPE_CHECKING:
    from rdmapy.testing.nvme_target import TargetUnderTest

__all__ = ["TargetUnderTest"]

publish(__name__)

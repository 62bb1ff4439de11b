"""RDMA for Python."""

from rdmapy._reject_reason import RejectReason

__version__ = "0.1.0"
__all__ = ["RejectReason"]

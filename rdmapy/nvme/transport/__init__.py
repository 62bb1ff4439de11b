"""The only NVMe code that knows RDMA. The rest gets the few types that it names from here."""

from rdmapy.cm.path_options import PathOptions
from rdmapy.verbs.buffer import Buffer
from rdmapy.verbs.domain import ProtectionDomain
from rdmapy.verbs.handle import Handle, Resource, insist, quiet

__all__ = ["Buffer", "Handle", "PathOptions", "ProtectionDomain", "Resource", "insist", "quiet"]

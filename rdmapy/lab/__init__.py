"""Real RDMA on a machine that has none: a throwaway QEMU guest with Soft-RoCE or Soft-iWARP.

`run` starts a guest. `Link`, `Switch` and `KernelTarget` are for the code that runs inside it.
"""

from typing import TYPE_CHECKING

from rdmapy._base.exports import publish

if TYPE_CHECKING:
    from rdmapy.lab.errors import LabError, LabTimeout
    from rdmapy.lab.guest import inside
    from rdmapy.lab.launch import run
    from rdmapy.lab.link import Link, LinkEnd
    from rdmapy.lab.switch import Switch, SwitchPort
    from rdmapy.lab.target import KernelNamespace, KernelTarget

__all__ = [
    "KernelNamespace",
    "KernelTarget",
    "LabError",
    "LabTimeout",
    "Link",
    "LinkEnd",
    "Switch",
    "SwitchPort",
    "inside",
    "run",
]

publish(__name__)

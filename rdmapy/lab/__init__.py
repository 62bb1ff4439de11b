"""Real RDMA on a machine that has none: a throwaway QEMU guest with Soft-RoCE or Soft-iWARP.

`run` starts a guest. `Link`, `Switch`, `KernelTarget` and `KernelHost` are for the code that runs
inside it.
"""

from typing import TYPE_CHECKING

from rdmapy._base.exports import publish

if TYPE_CHECKING:
    from rdmapy.lab.errors import LabError, LabTimeout
    from rdmapy.lab.guest import inside
    from rdmapy.lab.kernel_host import KernelHost, KernelPath
    from rdmapy.lab.launch import run
    from rdmapy.lab.link import Link, LinkEnd
    from rdmapy.lab.switch import Switch, SwitchPort
    from rdmapy.lab.target import KernelNamespace, KernelTarget
    from rdmapy.lab.target_port import KernelPort

__all__ = [
    "KernelHost",
    "KernelNamespace",
    "KernelPath",
    "KernelPort",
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

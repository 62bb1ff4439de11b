"""The local port that a measurement goes through."""

from __future__ import annotations

from rdmapy._base.sysfs import SysfsPort
from rdmapy.cm.id_core import IdCore


def local_port(core: IdCore) -> SysfsPort:
    with core.handle as native:
        return SysfsPort(core.device_name, native.port_num)

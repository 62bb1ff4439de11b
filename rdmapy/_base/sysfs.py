"""What the kernel says of RDMA devices in sysfs, which needs neither rdma-core nor permission."""

from __future__ import annotations

import os
import socket
from typing import NamedTuple

from rdmapy._base.descriptors import if_present

DEVICES = "/sys/class/infiniband"
VERBS = "/sys/class/infiniband_verbs"
INTERFACES = "/sys/class/net"


def read(path: str) -> str:
    """Empty if it cannot be read: attributes come and go with the state of a device."""
    with if_present(f"read {path}"), open(path, "rb", buffering=0) as file:
        return os.fsdecode(file.readall()).strip()
    return ""


def entries(folder: str) -> list[str]:
    with if_present(f"list {folder}"):
        return sorted(os.listdir(folder))
    return []


def device_names() -> list[str]:
    return entries(DEVICES)


def verbs_node(device: str) -> str | None:
    """The name of the device's node, such as "uverbs0"."""
    return next((node for node in entries(VERBS) if read(f"{VERBS}/{node}/ibdev") == device), None)


def with_lower_interfaces(interface: str) -> set[str]:
    """`interface`, and those that it is a VLAN, bond or bridge of."""
    found = {interface}
    for entry in entries(f"{INTERFACES}/{interface}"):
        if entry.startswith("lower_"):
            found |= with_lower_interfaces(entry.removeprefix("lower_"))
    return found


class SysfsPort(NamedTuple):
    device: str
    number: int

    def __str__(self) -> str:
        return f"{self.device} port {self.number}"

    @property
    def folder(self) -> str:
        return f"{DEVICES}/{self.device}/ports/{self.number}"

    def _read(self, attribute: str) -> str:
        return read(f"{self.folder}/{attribute}")

    @property
    def state(self) -> str:
        """DOWN, INIT, ARMED or ACTIVE."""
        return self._read("state").rpartition(" ")[2]

    @property
    def physical_state(self) -> str:
        """Such as Polling, Disabled or LinkUp."""
        return self._read("phys_state").rpartition(" ")[2]

    @property
    def rate_gbps(self) -> float:
        return float(self._read("rate").partition(" ")[0] or 0)

    @property
    def is_infiniband(self) -> bool:
        return self._read("link_layer") == "InfiniBand"

    @property
    def interface(self) -> str | None:
        """Its network interface, by the name that it has in its own network namespace."""
        device = f"{DEVICES}/{self.device}"
        # The first GID may go when the link does. Soft-RoCE has a parent, and hardware a slot.
        if name := self.interface_of_gid(0) or read(f"{device}/parent"):
            return name
        for name in entries(f"{device}/device/net"):
            if read(f"{device}/device/net/{name}/dev_port") == str(self.number - 1):
                return name
        return None

    @property
    def local_interface(self) -> str | None:
        """Its interface, if that is in this network namespace."""
        name = self.interface
        if name not in [local for _, local in socket.if_nameindex()]:
            return None
        # A container's eth0 is not the host's. RoCE's first GID ends as the MAC address does.
        gid = self._read("gids/0").replace(":", "")
        mac = read(f"{INTERFACES}/{name}/address").replace(":", "")
        comparable = mac and gid.startswith("fe80") and not self.is_infiniband
        return None if comparable and gid[-6:] != mac[-6:] else name

    def interface_of_gid(self, index: int) -> str:
        return self._read(f"gid_attrs/ndevs/{index}")


def ports(device: str | None = None) -> list[SysfsPort]:
    """The ports of one device, or of all."""
    return [
        SysfsPort(name, int(number))
        for name in (device_names() if device is None else [device])
        for number in entries(f"{DEVICES}/{name}/ports")
    ]

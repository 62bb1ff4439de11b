"""What differs between InfiniBand, RoCE and iWARP."""

from __future__ import annotations

import dataclasses

from rdmapy._native import Pointer, lib
from rdmapy.verbs.enums import Access, LinkLayer
from rdmapy.verbs.port import link_layer_of, query_attributes


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fabric:
    """The defaults are RoCE's.

    Attributes:
        uses_lids: packets find their way by LID, and a subnet manager hands out the paths.
        has_datagrams: it has UD queue pairs, and so look-ups, multicast and a GSI.
        has_paths: the CM chooses a path, and we move the queue pair along it. Otherwise the driver
            makes the connection, and a queue pair may send only once that is ESTABLISHED.
        waits_for_receives: a sender is held back while the peer has no receive posted. Otherwise
            that ends the connection.
        disconnect: what a disconnect that we did not ask for tells.
        read_sink: the access that memory needs for the answer to a read.
        private_data: the most bytes in each step of a connection, and of a look-up.
        obstacle: what may keep a connection request from a host that is up.
        path_advice: for when no path is found.
    """

    name: str
    uses_lids: bool = False
    has_datagrams: bool = True
    has_paths: bool = True
    waits_for_receives: bool = True
    disconnect: str = "the peer disconnected"
    read_sink: Access = Access.NONE
    private_data: dict[str, tuple[int, int]] = dataclasses.field(
        default_factory=lambda: {"connect": (56, 180), "accept": (196, 136), "reject": (148, 136)}
    )
    obstacle: str = "a firewall may drop UDP port 4791"
    path_advice: str = "Check that the interface is up and its MTU is at least 1280."


ROCE = Fabric(name="RoCE")
INFINIBAND = Fabric(
    name="InfiniBand",
    uses_lids=True,
    obstacle="it may not be in this partition",
    path_advice="Check the subnet manager, and that both ports share a partition.",
)
IWARP = Fabric(
    name="iWARP",
    has_datagrams=False,
    has_paths=False,
    waits_for_receives=False,
    disconnect="the peer disconnected, or a device refused a message",
    read_sink=Access.REMOTE_WRITE,
    private_data=dict.fromkeys(ROCE.private_data, (255, 255)),
    obstacle="a firewall may drop that TCP port",
    path_advice="Check that the interface is up.",
)


def is_iwarp(device: Pointer) -> bool:
    return bool(device.transport_type == lib.IBV_TRANSPORT_IWARP)


def fabric_of(context: Pointer, port: int) -> Fabric:
    """A port with no link layer, as EFA's, is addressed by GID as RoCE is."""
    if is_iwarp(context.device):
        return IWARP
    on_infiniband = link_layer_of(query_attributes(context, port)) == LinkLayer.INFINIBAND
    return INFINIBAND if on_infiniband else ROCE

"""The way to a host, as the connection manager has resolved it."""

from __future__ import annotations

import dataclasses

from rdmapy.cm import sockaddr
from rdmapy.cm.mailbox import Mailbox
from rdmapy.cm.sockaddr import Address
from rdmapy.verbs.fabric import Fabric
from rdmapy.verbs.path import Path


@dataclasses.dataclass(frozen=True, kw_only=True)
class Way:
    """iWARP has no `path` and no `mtu`, and a `traffic_class` only if one was chosen.

    Attributes:
        mtu: the most payload that this host would put in a packet.
    """

    peer: Address
    local: Address
    device: str
    fabric: Fabric
    path: Path | None
    mtu: int | None
    traffic_class: int | None

    @classmethod
    def of(cls, resolved: Mailbox) -> Way:
        core = resolved.core
        peer, local = sockaddr.parse(*core.peer), sockaddr.parse(*core.address)
        assert peer is not None
        assert local is not None
        path, mtu, traffic_class = None, None, core.options.traffic_class
        if core.fabric.has_paths:
            path = resolved.id.path
            with core.handle as native:
                mtu, traffic_class = 128 << native.route.path_rec.mtu, path.traffic_class
        return cls(
            peer=peer,
            local=local,
            device=core.device_name,
            fabric=core.fabric,
            path=path,
            mtu=mtu,
            traffic_class=traffic_class,
        )

"""Two devices joined by a wire that can be slowed, made lossy and tapped."""

from __future__ import annotations

import contextlib
import math
import os

from rdmapy.lab.capture import capturing
from rdmapy.lab.errors import LabError
from rdmapy.lab.wiring import DEFAULT_MTU, Adapter, Wiring


class LinkEnd:
    """One end of a `Link`."""

    def __init__(self, core: Adapter) -> None:
        self._core = core

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.device} on {self.address}>"

    @property
    def device(self) -> str:
        """The RDMA device's name."""
        return self._core.device

    @property
    def interface(self) -> str:
        """The network interface under the device."""
        return self._core.interface

    @property
    def address(self) -> str:
        """The interface's IPv4 address."""
        return self._core.address

    @property
    def delay(self) -> float:
        """Seconds added to each packet that this end sends."""
        return self._core.settings.delay

    @property
    def loss(self) -> float:
        """The share of the packets that this end sends which are lost, from 0 to 1."""
        return self._core.settings.loss

    @property
    def rate(self) -> float:
        """The most bits that this end sends in a second. `math.inf` is no limit."""
        return self._core.settings.rate

    @property
    def mtu(self) -> int:
        """The interface's MTU. The device follows it, and larger packets do not arrive."""
        return self._core.settings.mtu

    def set(
        self,
        *,
        delay: float | None = None,
        loss: float | None = None,
        rate: float | None = None,
        mtu: int | None = None,
    ) -> None:
        """Change the given settings, at once if the link is open."""
        self._core.set(delay=delay, loss=loss, rate=rate, mtu=mtu)


def settings_of(end: LinkEnd) -> dict[str, float]:
    return {"delay": end.delay, "loss": end.loss, "rate": end.rate, "mtu": end.mtu}


class Link:
    """Two more devices, whose traffic crosses a wire. Open it, in the lab, with `with`.

    A connection to `b.address` starts from `a`, and the other way round. The settings apply to
    both directions, so `delay` counts twice in a round trip. A guest has one link at a time.

    Closing removes the faults. The devices and their addresses stay for the next `Link`, because
    the kernel cannot remove a software device that a process has open. If a program has broken
    them, the next `Link` makes new ones under other names.

    Attributes:
        a: the end on 198.51.100.1.
        b: the end on 198.51.100.2.
    """

    def __init__(
        self, *, delay: float = 0, loss: float = 0, rate: float = math.inf, mtu: int = DEFAULT_MTU
    ) -> None:
        ends = Adapter("198.51.100.1", "a", "wa"), Adapter("198.51.100.2", "b", "wb")
        self._wiring = _Cable("link", [ends])
        self.a, self.b = map(LinkEnd, ends)
        self.set(delay=delay, loss=loss, rate=rate, mtu=mtu)

    def set(
        self,
        *,
        delay: float | None = None,
        loss: float | None = None,
        rate: float | None = None,
        mtu: int | None = None,
    ) -> None:
        """Change the given settings at both ends. See `LinkEnd`."""
        for end in (self.a, self.b):
            end.set(delay=delay, loss=loss, rate=rate, mtu=mtu)

    def capture(self, path: str | os.PathLike[str]) -> contextlib.AbstractContextManager[None]:
        """Write the RDMA packets that cross the link, during a `with` block, as pcap."""
        if not self._wiring.is_open:
            raise LabError("The link is not open: capture inside its `with` block.")
        return capturing({self.a.interface, self.b.interface}, path)

    def __enter__(self) -> Link:
        self._wiring.open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Remove the faults and free the link for the next user. This may be repeated."""
        self._wiring.close()


class _Cable(Wiring):
    """Each end has one peer, so the destination alone chooses the route."""

    def to_replace(self, broken: list[Adapter]) -> list[Adapter]:
        return self.adapters if broken else []

    def cables(self, new: list[Adapter]) -> list[str]:
        a, b = new
        return [
            f"link add {a.interface} address {a.mac} type veth peer {b.interface} address {b.mac}"
        ]

    def routes(self, adapter: Adapter, peers: list[Adapter]) -> list[str]:
        way = f"dev {adapter.interface} src {adapter.address}"
        return [f"route replace {peer.address} {way} table 20" for peer in peers]

    def rules(self, adapter: Adapter) -> list[str]:
        return [f"rule add pref 20 to {adapter.address} iif lo lookup 20"]

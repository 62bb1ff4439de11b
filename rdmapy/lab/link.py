"""Two Soft-RoCE devices joined by a wire that can be slowed, made lossy and tapped."""

from __future__ import annotations

import contextlib
import glob
import os
import socket
import time
from pathlib import Path

from rdmapy.lab.capture import capturing
from rdmapy.lab.errors import LabError
from rdmapy.lab.guest import configure, load_modules, require_guest

_DEFAULT_MTU = 4200  # the largest RDMA packet, 4096 bytes, with its headers
_LEAST_MTU = 336  # likewise the smallest, 256
_SECONDS_TO_COME_UP = 20

# Both addresses are the guest's own, so the kernel would deliver locally. These rules send what
# the guest itself originates through table 20, and so over the wire, before it can.
_RULES = ("rule add pref 20 iif lo lookup 20", "rule add pref 30 lookup local", "rule del pref 0")


class EndCore:
    """The interface and the device behind a `LinkEnd`."""

    def __init__(self, letter: str, number: int) -> None:
        self._letter = letter
        self._number = number
        self.take_names(0)
        self.address = f"198.51.100.{number}"
        self.delay = self.loss = 0.0
        self.mtu = _DEFAULT_MTU
        self.is_open = False

    def set(self, delay: float | None, loss: float | None, mtu: int | None) -> None:
        self.delay = self.delay if delay is None else float(delay)
        self.loss = self.loss if loss is None else float(loss)
        self.mtu = self.mtu if mtu is None else int(mtu)
        if self.is_open and mtu is not None:
            Path(f"/sys/class/net/{self.interface}/mtu").write_text(str(self.mtu))
        if self.is_open and (delay is not None or loss is not None):
            self.impair()

    def take_names(self, generation: int) -> None:
        self.device = f"rxe{self._letter}{generation or ''}"
        self.interface = f"w{self._letter}{generation or ''}"
        self.mac = f"02:00:00:{generation:02x}:64:{self._number:02x}"

    def impair(self) -> None:
        load_modules("sch_netem")
        settings = f"limit 100000 delay {self.delay * 1e6:.0f}us loss {self.loss * 100:f}%"
        configure("tc", *f"qdisc replace dev {self.interface} root netem {settings}".split())

    def reset(self, mtu: int) -> None:
        Path(f"/sys/class/net/{self.interface}/mtu").write_text(str(mtu))
        if os.path.exists("/sys/module/sch_netem"):
            with contextlib.suppress(LabError):  # it had no queue
                configure("tc", "qdisc", "del", "dev", self.interface, "root")

    def is_ready(self) -> bool:
        port = Path(f"/sys/class/infiniband/{self.device}/ports/1")
        packed = socket.inet_aton(self.address).hex(":", 2)
        return "ACTIVE" in (port / "state").read_text() and any(
            (port / "gids" / str(index)).read_text().strip().endswith(f"ffff:{packed}")
            for index in range(4)
        )


class LinkEnd:
    """One end of a `Link`."""

    def __init__(self, core: EndCore) -> None:
        self._core = core

    def __repr__(self) -> str:
        return f"<LinkEnd {self.device} on {self.address}>"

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
        return self._core.delay

    @property
    def loss(self) -> float:
        """The share of the packets that this end sends which are lost, from 0 to 1."""
        return self._core.loss

    @property
    def mtu(self) -> int:
        """The interface's MTU. The device follows it, and larger packets do not arrive."""
        return self._core.mtu

    def set(
        self, *, delay: float | None = None, loss: float | None = None, mtu: int | None = None
    ) -> None:
        """Change the given settings, at once if the link is open."""
        if delay is not None and not 0 <= delay <= 60:
            raise ValueError(f"delay must be from 0 to 60 seconds, not {delay}")
        if loss is not None and not 0 <= loss <= 1:
            raise ValueError(f"loss must be from 0 to 1 (0.05 is 5%), not {loss}")
        if mtu is not None and not _LEAST_MTU <= mtu <= 65535:
            raise ValueError(f"mtu must be from {_LEAST_MTU} to 65535 bytes, not {mtu}")
        self._core.set(delay, loss, mtu)


class Link:
    """Two more devices, whose traffic crosses a wire. Open it, in the lab, with `with`.

    A connection to `b.address` starts from `a`, and the other way round. The settings apply to
    both directions, so `delay` counts twice in a round trip. A guest has one link at a time.

    Closing removes the delay and loss and restores the MTU. The devices and their addresses stay
    for the next `Link`, because the kernel cannot remove a Soft-RoCE device that a process has
    open. If a program has broken them, the next `Link` makes new ones under other names.

    Attributes:
        a: the end on 198.51.100.1.
        b: the end on 198.51.100.2.
    """

    def __init__(self, *, delay: float = 0, loss: float = 0, mtu: int = _DEFAULT_MTU) -> None:
        self._ends = EndCore("a", 1), EndCore("b", 2)
        self.a, self.b = map(LinkEnd, self._ends)
        self._claim: socket.socket | None = None
        self.set(delay=delay, loss=loss, mtu=mtu)

    def set(
        self, *, delay: float | None = None, loss: float | None = None, mtu: int | None = None
    ) -> None:
        """Change the given settings at both ends. See `LinkEnd`."""
        for end in (self.a, self.b):
            end.set(delay=delay, loss=loss, mtu=mtu)

    def capture(self, path: str | os.PathLike[str]) -> contextlib.AbstractContextManager[None]:
        """Write the RoCE packets that cross the link, during a `with` block, as pcap."""
        if self._claim is None:
            raise LabError("The link is not open: capture inside its `with` block.")
        return capturing({self.a.interface, self.b.interface}, path)

    def __enter__(self) -> Link:
        require_guest("A Link")
        self._claim = _claim_link()
        try:
            self._find_or_make_devices()
            for end in self._ends:
                end.reset(end.mtu)  # a process that was killed may have left its faults
                end.is_open = True
                if end.delay or end.loss:
                    end.impair()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Remove the faults and free the link for the next user. This may be repeated."""
        if self._claim is None:
            return
        with self._claim:
            self._claim = None
            for end in self._ends:
                if end.is_open:
                    end.is_open = False
                    end.reset(_DEFAULT_MTU)

    def _find_or_make_devices(self) -> None:
        ends = self._ends
        made = len(glob.glob("/sys/class/net/wa*"))
        if made == 0:
            lines = list(_RULES)
        else:
            for end in ends:
                end.take_names(made - 1)
            if self._is_sound():
                return
            lines = [f"address flush dev {end.interface}" for end in ends]
            lines += [f"link set {end.interface} down" for end in ends]
        for end in ends:
            end.take_names(made)
        self._make_devices(lines)

    def _is_sound(self) -> bool:
        # Soft-RoCE's QP 1, which the CM needs, fails for good if it cannot send a packet, and on
        # Linux 6.12 as soon as its interface goes down.
        queue_pairs = configure("rdma", "resource", "show", "qp", "type", "GSI")
        return all(
            end.is_ready() and f"{end.device}/1 lqpn 1 type GSI state RTS" in queue_pairs
            for end in self._ends
        )

    def _make_devices(self, lines: list[str]) -> None:
        a, b = self._ends
        load_modules("veth")
        peer_end = f"peer {b.interface} address {b.mac}"
        lines.append(f"link add {a.interface} address {a.mac} type veth {peer_end}")
        for end in (a, b):
            lines.append(f"address add {end.address}/24 dev {end.interface}")
            lines.append(f"link set {end.interface} mtu {_DEFAULT_MTU} up")
        for end, peer in ((a, b), (b, a)):
            lines.append(f"route add {peer.address} dev {end.interface} src {end.address} table 20")
            # A lost ARP packet would add a second to whichever connection met it.
            lines.append(f"neighbour add {peer.address} lladdr {peer.mac} dev {end.interface}")
        configure("ip", "-batch", "-", lines="\n".join(lines))

        for end in (a, b):
            Path(f"/proc/sys/net/ipv4/conf/{end.interface}/accept_local").write_text("1")
            configure("rdma", "link", "add", end.device, "type", "rxe", "netdev", end.interface)
        for node in glob.glob("/dev/infiniband/uverbs*"):
            os.chmod(node, 0o666)

        deadline = time.monotonic() + _SECONDS_TO_COME_UP
        while not (a.is_ready() and b.is_ready()):
            if time.monotonic() > deadline:
                raise LabError(f"{a.device} and {b.device} did not become active.")
            time.sleep(0.01)


def _claim_link() -> socket.socket:
    """A name in the abstract socket space is free again as soon as its holder dies."""
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind("\0rdmapy-lab-link")
    except OSError:
        claim.close()
        raise LabError("The guest has one link, and it is open already.") from None
    return claim

"""One port of the kernel's NVMe-oF target."""

from __future__ import annotations

from pathlib import Path

from rdmapy._base.checks import integer
from rdmapy._base.text import format_address
from rdmapy.lab import configfs
from rdmapy.lab.errors import LabError
from rdmapy.nvme.wire.ana import ANAState

# The kernel cannot say which port it chose. A port's id is unique, and these are not ephemeral.
_FIRST_FREE_PORT = 14420
_MOST_GROUPS = 128
ANA_WORDS = {
    ANAState.OPTIMIZED: "optimized",
    ANAState.NON_OPTIMIZED: "non-optimized",
    ANAState.INACCESSIBLE: "inaccessible",
    ANAState.PERSISTENT_LOSS: "persistent-loss",
    ANAState.CHANGE: "change",
}
ANA_STATES = {word: state for state, word in ANA_WORDS.items()}


def checked_group(group: int) -> int:
    return integer("the ANA group", group, 1, _MOST_GROUPS)


class PortCore:
    """`subsystems` is the target's own list, and so is always current."""

    def __init__(self, address: str, port: int, subsystems: list[str]) -> None:
        configfs.endpoint_attributes(address, port or _FIRST_FREE_PORT)
        self._folder = configfs.make_numbered(configfs.ROOT / "ports")
        self._subsystems = subsystems
        self.id = int(self._folder.name)
        self.address, self.port = address, port or _FIRST_FREE_PORT + self.id
        self.running = self.removed = False

    @property
    def folder(self) -> Path:
        if self.removed:  # and its id may be another's by now
            raise LabError("This port's target is closed.")
        return self._folder

    def add_group(self, group: int) -> None:
        if not (folder := self.folder / "ana_groups" / str(group)).exists():
            folder.mkdir()
            configfs.write(folder, ana_state=ANA_WORDS[ANAState.OPTIMIZED])

    def group(self, group: int) -> Path:
        if not (folder := self.folder / "ana_groups" / str(checked_group(group))).exists():
            raise ValueError(f"no namespace of this target has been in ANA group {group}")
        return folder

    def serve(self, nqn: str) -> None:
        # The kernel starts to listen when a port gets its first subsystem.
        with configfs.explained(f"listen on {self.address}, port {self.port}"):
            (self.folder / "subsystems" / nqn).symlink_to(configfs.ROOT / "subsystems" / nqn)

    def start(self) -> None:
        if not self.running:
            configfs.write(self.folder, **configfs.endpoint_attributes(self.address, self.port))
            for nqn in self._subsystems:
                self.serve(nqn)
            self.running = True

    def stop(self) -> None:
        for link in list((self.folder / "subsystems").iterdir()):
            link.unlink()
        self.running = False

    def remove(self) -> None:
        self.stop()
        for folder in [*self.folder.glob("referrals/*"), *self.folder.glob("ana_groups/*")]:
            if folder != self.group(1):  # which is the kernel's own
                folder.rmdir()
        self.folder.rmdir()
        self.removed = True


class KernelPort:
    """A way into a `KernelTarget`. Each serves all its subsystems, with ANA states of its own."""

    def __init__(self, core: PortCore) -> None:
        self._core = core

    @property
    def id(self) -> int:
        """Its port id in the discovery log."""
        return self._core.id

    @property
    def address(self) -> str:
        """Where it listens."""
        return self._core.address

    @property
    def port(self) -> int:
        """Its RDMA port number."""
        return self._core.port

    def stop(self) -> None:
        """Stop listening, and drop this port's connections."""
        self._core.stop()

    def start(self) -> None:
        """Listen again after `stop`."""
        self._core.start()

    def ana_state(self, *, group: int = 1) -> ANAState:
        """The state of an ANA group through this port. Each starts optimized."""
        return ANA_STATES[(self._core.group(group) / "ana_state").read_text().strip()]

    def set_ana_state(self, state: ANAState, *, group: int = 1) -> None:
        """Change it. The hosts on this port are told."""
        if state not in ANA_WORDS:
            raise ValueError(f"state must be an nvme.ANAState, not {state!r}")
        configfs.write(self._core.group(group), ana_state=ANA_WORDS[state])

    def __repr__(self) -> str:
        stopped = "" if self._core.running else ", stopped"
        return f"<KernelPort {self.id} at {format_address((self.address, self.port))}{stopped}>"

"""The Linux kernel's NVMe-oF host, driven through /dev/nvme-fabrics and sysfs."""

from __future__ import annotations

import contextlib
import os
import re
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, TypeVar

from rdmapy._base.checks import instance, integer
from rdmapy._base.core import core_of
from rdmapy._base.text import format_address
from rdmapy._base.waiting import deadline_after
from rdmapy.errors import TimedOut
from rdmapy.lab import features
from rdmapy.lab.errors import LabError
from rdmapy.lab.guest import load_modules, require_guest
from rdmapy.lab.target_hosts import checked_secrets
from rdmapy.lab.target_port import ANA_STATES
from rdmapy.nvme.wire.ana import ANAState
from rdmapy.nvme.wire.dhchap import Secret
from rdmapy.nvme.wire.hiding import hiding_secrets

_T = TypeVar("_T")
_CONTROLLERS = Path("/sys/class/nvme")
_SECRET = re.compile(r"DHHC-1:\S*")  # which the kernel logs if it dislikes one
_DELETED = "deleted"
_POLL = 0.02
_LONGEST_LOG = 1 << 20


class _Listening(Protocol):
    @property
    def address(self) -> str: ...

    @property
    def port(self) -> int: ...


class KernelPath:
    """One controller of a `KernelHost`. Made by its `connect`.

    Attributes:
        name: the kernel's, such as "nvme0". With "/dev/" before it, it is for nvme-cli.
        address: the target's.
        port: the target's RDMA port number.
        subsystem: the target's NQN.
    """

    def __init__(self, name: str, address: str, port: int, subsystem: str) -> None:
        self.name, self.address, self.port, self.subsystem = name, address, port, subsystem
        self._core = _Controller(name)

    @property
    def state(self) -> str:
        """The kernel's word, such as "live", "resetting" or "connecting"; in the end "deleted"."""
        return self._core.read("state") or _DELETED

    @property
    def controller_id(self) -> int | None:
        """The id that the target gave last, or None once the path is deleted."""
        text = self._core.read("cntlid")
        return None if text is None else int(text)

    def ana_state(self, nsid: int = 1) -> ANAState | None:
        """A namespace's state on this path, as far as the kernel knows one."""
        folder = self._core.namespaces().get(nsid)
        return ANA_STATES.get((folder and self._core.read(f"{folder}/ana_state")) or "")

    def wait_for(self, state: str | ANAState, *, nsid: int = 1, timeout: float | None = 30) -> None:
        """Wait until that is the path's `state`, or its `ana_state`."""

        def now() -> str | ANAState | None:
            return self.state if isinstance(state, str) else self.ana_state(nsid)

        if not _poll(lambda: now() == state, timeout):
            raise TimedOut(f"{self.name} did not become {state!r} in time: it is {now()!r}")

    def reset(self) -> None:
        """Have the kernel reset the controller and connect again."""
        try:
            self._core.write("reset_controller")
        except OSError as error:
            raise LabError(f"Linux could not reset {self.name}: {error.strerror}.") from None

    def disconnect(self) -> None:
        """Shut the controller down and delete it. This may be repeated."""
        with contextlib.suppress(OSError):  # the kernel has given it up
            self._core.write("delete_controller")

    def __repr__(self) -> str:
        where = format_address((self.address, self.port))
        return f"<KernelPath {self.name} to {where}, {self.state}>"


class _Controller:
    """A folder in sysfs. Once that has gone, its name may be given to another's controller."""

    def __init__(self, name: str) -> None:
        self._folder = _CONTROLLERS / name
        self._identity = self._inode()

    def _inode(self) -> int | None:
        try:
            return self._folder.stat().st_ino
        except FileNotFoundError:
            return None

    def _path(self, name: str) -> Path:
        if self._inode() != self._identity:
            raise FileNotFoundError(2, "it has been deleted")
        return self._folder / name

    def read(self, name: str) -> str | None:
        with contextlib.suppress(OSError):
            return self._path(name).read_text().strip()
        return None

    def write(self, name: str) -> None:
        self._path(name).write_text("1")

    def namespaces(self) -> dict[int, str]:
        """The folder of each, by its id."""
        with contextlib.suppress(OSError):
            names = [folder.name for folder in self._path("").glob("nvme*n*")]
            return {int(nsid): name for name in names if (nsid := self.read(f"{name}/nsid"))}
        return {}


class KernelHost:
    """The kernel's NVMe-oF host, on RDMA. Open it, in the lab, with `with`.

    Closing disconnects its paths.

    Args:
        host_nqn: by default one made from `host_id`.
        host_id: by default a random one. Linux lets an id have one NQN, and an NQN one id.

    Attributes:
        host_nqn: the name by which targets know it.
        host_id: and its id.
    """

    def __init__(self, *, host_nqn: str | None = None, host_id: uuid.UUID | None = None) -> None:
        self.host_id = uuid.uuid4() if host_id is None else instance("host_id", host_id, uuid.UUID)
        made_up = f"nqn.2014-08.org.nvmexpress:uuid:{self.host_id}"
        self.host_nqn = made_up if host_nqn is None else _checked_word("host_nqn", host_nqn)
        self._paths: list[KernelPath] = []
        self._messages: int | None = None
        self._log = ""

    def __enter__(self) -> KernelHost:
        require_guest("A KernelHost")
        if self._messages is not None:
            raise LabError("This host is open already.")
        load_modules("nvme_rdma")
        self._messages = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
        os.lseek(self._messages, 0, os.SEEK_END)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def paths(self) -> tuple[KernelPath, ...]:
        """Its controllers that have not been deleted, oldest first."""
        return tuple(path for path in self._paths if path.state != _DELETED)

    @property
    def devices(self) -> tuple[Path, ...]:
        """The block devices that its paths lead to now, by subsystem and namespace id."""
        return tuple(device for _, device in sorted(self._devices().items()))

    @property
    def log(self) -> str:
        """What the whole kernel has logged since this was opened, up to the last MiB."""
        self._read_log()
        return self._log

    @hiding_secrets
    def connect(
        self,
        target: _Listening | tuple[str, int],
        *,
        subsystem: str | None = None,
        dhchap_secret: str | Secret | None = None,
        dhchap_controller_secret: str | Secret | None = None,
        source: str | None = None,
        io_queues: int | None = None,
        queue_depth: int | None = None,
        keep_alive: int | None = None,
        reconnect_delay: int = 1,
    ) -> KernelPath:
        """Add a path. Linux joins the paths to one subsystem, and has its own time limits.

        Args:
            target: `(address, port)`, or anything with those attributes, as any target or port has.
            subsystem: by default the target's, or else that of the latest path.
            keep_alive: whole seconds. This and the other options default to the kernel's own.
            reconnect_delay: the whole seconds between tries, once the path is lost.

        Raises:
            LabError: the kernel could not connect. The error has what it logged.
        """
        if self._messages is None:
            raise LabError("The host is not open: use it inside its `with` block.")
        address, port = target if isinstance(target, tuple) else (target.address, target.port)
        subsystem = subsystem or getattr(target, "subsystem", None)
        if subsystem is None and not self._paths:
            raise ValueError("name the subsystem, since this target does not")
        subsystem = subsystem or self._paths[-1].subsystem
        options: dict[str, object] = {
            "transport": "rdma",
            "traddr": _checked_word("address", address),
            "trsvcid": integer("port", port, 1, 0xFFFF),
            "nqn": _checked_word("subsystem", subsystem),
            "hostnqn": self.host_nqn,
            "hostid": self.host_id,
            "reconnect_delay": integer("reconnect_delay", reconnect_delay, 1, 600),
        }
        if source is not None:
            options["host_traddr"] = _checked_word("source", source)
        if io_queues is not None:
            options["nr_io_queues"] = integer("io_queues", io_queues, 1, 0xFFFF)
        if queue_depth is not None:
            options["queue_size"] = integer("queue_depth", queue_depth, 16, 1024)
        if keep_alive is not None:
            options["keep_alive_tmo"] = integer("keep_alive", keep_alive, 0, 86400)
        secrets = checked_secrets(dhchap_secret, dhchap_controller_secret)
        if any(secrets) and not features.host_authenticates():
            raise features.lacking("host", "authentication")
        options["dhchap_secret"], options["dhchap_ctrl_secret"] = secrets
        self._read_log()
        with open("/dev/nvme-fabrics", "r+b", buffering=0) as fabrics:
            try:
                fabrics.write(_spelt(options))
            except OSError as error:
                where = f"{subsystem} at {format_address((address, port))}"
                message = f"Linux could not connect to {where}: {error.strerror}."
                raise LabError(message, console=self._read_log()) from error
            number = fabrics.read(4096).decode().partition(",")[0].removeprefix("instance=")
        self._paths.append(KernelPath(f"nvme{number}", address, port, subsystem))
        return self._paths[-1]

    def device(
        self, nsid: int = 1, *, subsystem: str | None = None, timeout: float | None = 30
    ) -> Path:
        """Wait for the block device of a namespace. `subsystem` is by default the first path's."""
        if not self._paths:
            raise LabError("This host has no path yet: call `connect` first.")
        key = subsystem or self._paths[0].subsystem, nsid
        if found := _poll(lambda: self._devices().get(key), timeout):
            return found
        raise TimedOut(f"Linux showed no device for namespace {nsid} of {key[0]} in time")

    def close(self) -> None:
        """Disconnect every path. This may be repeated."""
        while self._paths:
            self._paths[-1].disconnect()
            self._paths.pop()
        if self._messages is not None:
            self._read_log()
            descriptor, self._messages = self._messages, None
            os.close(descriptor)

    def _devices(self) -> dict[tuple[str, int], Path]:
        # With multipath, nvme0c3n1 is controller 3's hidden way to the device nvme0n1.
        found = {
            (path.subsystem, nsid): Path("/dev", re.sub(r"c\d+n", "n", folder))
            for path in self._paths
            for nsid, folder in core_of(path).namespaces().items()
        }
        return {key: device for key, device in found.items() if _opens(device)}

    def _read_log(self) -> str:
        """Returns what is new."""
        lines = []
        while self._messages is not None:
            try:
                record = os.read(self._messages, 8192).decode(errors="replace")
            except BrokenPipeError:  # the kernel has overwritten some
                continue
            except BlockingIOError:
                break
            lines.append(record.partition(";")[2].partition("\n")[0] + "\n")
        news = _SECRET.sub("(a secret)", "".join(lines))
        self._log = (self._log + news)[-_LONGEST_LOG:]
        return news


def _spelt(options: dict[str, object]) -> bytes:
    return ",".join(
        f"{name}={value.reveal() if isinstance(value, Secret) else value}"
        for name, value in options.items()
        if value is not None
    ).encode()


def _checked_word(name: str, text: str) -> str:
    """The kernel would take what follows a comma for another option."""
    if not instance(name, text, str) or "," in text or not text.isprintable():
        raise ValueError(f"{name} must be printable text with no comma, unlike {text!r}")
    return text


def _opens(device: Path) -> bool:
    """The node appears a moment before the disk is ready."""
    try:
        os.close(os.open(device, os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def _poll(look: Callable[[], _T], timeout: float | None) -> _T:
    """sysfs announces none of this."""
    deadline = deadline_after(timeout)
    while not (found := look()) and time.monotonic() < deadline:
        time.sleep(_POLL)
    return found

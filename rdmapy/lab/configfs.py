"""Where the kernel's NVMe-oF target is configured. Several processes may be at it together."""

from __future__ import annotations

import contextlib
import ipaddress
import itertools
from collections.abc import Iterator
from pathlib import Path

from rdmapy.lab.errors import LabError
from rdmapy.lab.guest import configure, load_modules

ROOT = Path("/sys/kernel/config/nvmet")
_LONGEST_NQN = 223


def mount() -> None:
    load_modules("nvmet_rdma", "loop")
    if not ROOT.exists():
        try:
            configure("mount", "-t", "configfs", "configfs", str(ROOT.parent))
        except LabError:
            if not ROOT.exists():  # or another process was faster
                raise


@contextlib.contextmanager
def explained(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LabError(f"The kernel target could not {action}: {error.strerror}.") from error


def write(folder: Path, **attributes: object) -> None:
    for name, value in attributes.items():
        with explained(f"set {name} to {value}"):
            (folder / name).write_text(str(value))


def make_numbered(parent: Path) -> Path:
    numbers = itertools.count(1)
    while True:
        with contextlib.suppress(FileExistsError):
            (folder := parent / str(next(numbers))).mkdir()
            return folder


def endpoint_attributes(address: str, port: int) -> dict[str, object]:
    family = f"ipv{ipaddress.ip_address(address).version}"
    if not 0 < port < 65536:
        raise ValueError(f"port must be from 1 to 65535, not {port}")
    return {
        "addr_trtype": "rdma",
        "addr_adrfam": family,
        "addr_traddr": address,
        "addr_trsvcid": port,
    }


def checked_nqn(nqn: str) -> str:
    # It becomes the name of a folder.
    if not nqn.strip(".") or "/" in nqn or len(nqn.encode()) > _LONGEST_NQN:
        raise ValueError(f"an NQN here has 1 to {_LONGEST_NQN} bytes and no slash, unlike {nqn!r}")
    return nqn

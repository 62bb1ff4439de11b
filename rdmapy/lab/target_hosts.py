"""The hosts that the kernel's target admits, and their secrets.

The kernel has one entry for a host NQN, whichever subsystems admit it. So targets share an entry
only while it has no secret, and otherwise take turns.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import time
from pathlib import Path
from typing import ClassVar

from rdmapy.lab import configfs, features
from rdmapy.lab.errors import LabError
from rdmapy.nvme.wire.dhchap import HashFunction, Secret, checked_secret, secret_or_error
from rdmapy.nvme.wire.ffdhe import DHGroup

_LOCKS = Path("/run/rdmapy-nvme-hosts")
_PATIENCE = 120


def checked_secrets(
    secret: str | Secret | None, controller_secret: str | Secret | None
) -> tuple[Secret | None, Secret | None]:
    own = checked_secret(secret_or_error("dhchap_secret", secret))
    other = checked_secret(secret_or_error("dhchap_controller_secret", controller_secret))
    if own is None and other is not None:
        raise ValueError("dhchap_controller_secret needs a dhchap_secret")
    return own, other


def secret_attributes(
    own: Secret | None, other: Secret | None, hash: HashFunction | None, dh_group: DHGroup
) -> dict[str, Secret | str]:
    if hash not in (None, *HashFunction):
        raise ValueError(f"hash must be an nvme.HashFunction or None, not {hash!r}")
    if dh_group not in list(DHGroup):
        raise ValueError(f"dh_group must be an nvme.DHGroup, not {dh_group!r}")
    if own is None:
        return {}
    if not features.target_authenticates():
        raise features.lacking("target", "authentication")
    attributes: dict[str, Secret | str] = {"dhchap_key": own}
    if other is not None:
        attributes["dhchap_ctrl_key"] = other
    if hash is not None:  # after the key, which brings a hash of its own
        attributes["dhchap_hash"] = f"hmac({HashFunction(hash).name.lower()})"
    return attributes | {"dhchap_dhgroup": DHGroup(dh_group).name.lower()}


class HostEntry:
    """One target's hold on the entry of a host."""

    _open: ClassVar[set[HostEntry]] = set()

    def __init__(self, nqn: str, secrets: dict[str, Secret | str]) -> None:
        self.folder, self._alone = configfs.ROOT / "hosts" / nqn, bool(secrets)
        _LOCKS.mkdir(exist_ok=True)
        self._lock = (_LOCKS / hashlib.sha256(nqn.encode()).hexdigest()).open("w")
        try:
            self._take_turn()
            self._open.add(self)
            self.folder.mkdir(exist_ok=True)
            for name, value in secrets.items():
                action = f"take the {name} of {nqn}"
                with configfs.explained(action), open(self.folder / name, "w") as file:
                    file.write(value.reveal() if isinstance(value, Secret) else value)
        except BaseException:
            self.close()
            raise

    def _take_turn(self) -> None:
        ours = any(other.folder == self.folder for other in list(self._open))
        deadline = time.monotonic() + (0 if ours else _PATIENCE)
        while not self._try_lock(fcntl.LOCK_EX if self._alone else fcntl.LOCK_SH):
            if time.monotonic() >= deadline:
                raise LabError(
                    f"Another KernelTarget admits {self.folder.name} too, and Linux has one set of "
                    "secrets for a host NQN.\nGive each target a host NQN of its own."
                )
            time.sleep(0.1)

    def _try_lock(self, kind: int) -> bool:
        try:
            fcntl.flock(self._lock, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def close(self) -> None:
        """The last to leave removes the entry, which is the only way to be rid of its secrets."""
        self._open.discard(self)
        with self._lock:
            if self._try_lock(fcntl.LOCK_EX):
                with contextlib.suppress(OSError):  # a subsystem made by other means may admit it
                    self.folder.rmdir()

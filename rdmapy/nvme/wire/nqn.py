"""NVMe qualified names, and the identity that this host gives by default."""

from __future__ import annotations

import contextlib
import os
import re
import uuid
from pathlib import Path

from rdmapy.errors import FormatError
from rdmapy.nvme.wire.identity_file import mentions, read_value

DISCOVERY_NQN = "nqn.2014-08.org.nvmexpress.discovery"
MAX_NQN_BYTES = 223

_UUID_PREFIX = "nqn.2014-08.org.nvmexpress:uuid:"
_QUALIFIED = re.compile(r"nqn\.[0-9]{4}-(0[1-9]|1[0-2])\.[^\s:].*")
_CONFIG_DIRECTORY = Path("/etc/nvme")

_generated_ids: dict[int, uuid.UUID] = {}


def check_nqn(nqn: str, *, what: str = "NQN", strict: bool = False) -> str:
    """Return `nqn` if it can be sent, and otherwise raise ValueError about `what`.

    Linux serves names such as "testnqn", so the form nqn.yyyy-mm.domain is demanded only
    when `strict`.
    """
    if not isinstance(nqn, str):
        raise TypeError(f"{what} must be a str, not {type(nqn).__name__}")
    if not nqn:
        raise ValueError(f"{what} is empty")
    if not nqn.isprintable():
        raise ValueError(f"{what} {nqn!r} has a character that cannot be printed")
    if nqn != nqn.strip():
        raise ValueError(f"{what} {nqn!r} begins or ends with a space")
    if (length := len(nqn.encode())) > MAX_NQN_BYTES:
        raise ValueError(f"{what} is {length} bytes long; the limit is {MAX_NQN_BYTES}")
    if strict and not _QUALIFIED.fullmatch(nqn):
        raise ValueError(f"{what} {nqn!r} is not of the form nqn.2026-12.com.example:name")
    return nqn


def default_host_nqn(directory: Path = _CONFIG_DIRECTORY) -> str:
    """The NQN in /etc/nvme/hostnqn, else one made from the default host id.

    Raises:
        FormatError: the file holds something other than one NQN.
        OSError: it is there, but could not be read.
    """
    if configured := read_value(directory / "hostnqn", _parse_host_nqn):
        return configured
    return f"{_UUID_PREFIX}{_configured_host_id(directory) or _generated_host_id()}"


def default_host_id(host_nqn: str, directory: Path = _CONFIG_DIRECTORY) -> uuid.UUID:
    """The id to send with `host_nqn`.

    /etc/nvme/hostid belongs to the default NQN alone: a script that plays several hosts needs
    an id for each, as reservations go by the id. Any other NQN gets the UUID inside it, or
    one derived from it, so a host keeps its id when it reconnects.

    Raises:
        FormatError: the file holds something other than one UUID.
        OSError: it is there, but could not be read.
    """
    if _is_configured(host_nqn, directory) and (found := _configured_host_id(directory)):
        return found
    if host_nqn.startswith(_UUID_PREFIX):
        with contextlib.suppress(ValueError):
            return uuid.UUID(host_nqn.removeprefix(_UUID_PREFIX))
    return uuid.uuid5(uuid.NAMESPACE_URL, ascii(host_nqn))


def parse_host_id(text: str) -> uuid.UUID:
    try:
        return uuid.UUID(text)
    except ValueError:
        raise ValueError(f"{text[:64]!r} is not a UUID; `uuidgen` makes one") from None


def _parse_host_nqn(text: str) -> str:
    try:
        return check_nqn(text, what="the host NQN")
    except ValueError as error:
        raise ValueError(f"{error}; `nvme gen-hostnqn` makes one") from None


def _is_configured(host_nqn: str, directory: Path) -> bool:
    """A caller who names the host does not need the file, so a lasting fault in it is no error."""
    try:
        return mentions(directory / "hostnqn", host_nqn)
    except (FormatError, PermissionError, IsADirectoryError):
        return False


def _configured_host_id(directory: Path) -> uuid.UUID | None:
    return read_value(directory / "hostid", parse_host_id)


def _generated_host_id() -> uuid.UUID:
    # By process id, so that a forked child is a host of its own.
    return _generated_ids.setdefault(os.getpid(), uuid.uuid4())

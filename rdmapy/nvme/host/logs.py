"""Reading logs and lists that may be longer than one command carries."""

from __future__ import annotations

import contextlib

from rdmapy._base.waiting import Exchange
from rdmapy.errors import FormatError, ProtocolError
from rdmapy.nvme.host.association import Association, ControllerCore
from rdmapy.nvme.host.errors import CommandError
from rdmapy.nvme.wire import admin, ana, discovery
from rdmapy.nvme.wire.discovery import DiscoveryEntry, DiscoveryHeader
from rdmapy.nvme.wire.identify import IDENTIFY_SIZE, LPA_OFFSETS
from rdmapy.nvme.wire.namespaces import NAMESPACES_PER_LIST, unpack_namespace_list
from rdmapy.nvme.wire.opcodes import ALL_NAMESPACES, IdentifyType, LogPage
from rdmapy.nvme.wire.reservations import ReservationNotification
from rdmapy.nvme.wire.status import Status

# The one length that every discovery controller is known to serve.
_DISCOVERY_PAGE = 4096
_ATTEMPTS = 10
_MOST_NAMESPACES = 1 << 16
_LARGEST_ANA_LOG = 4 << 20
_NOTIFICATIONS_AT_ONCE = 1024


def read_log(
    association: Association,
    page: int,
    length: int,
    deadline: float,
    *,
    offset: int = 0,
    nsid: int | None = None,
    retain_event: bool = False,
    step: int | None = None,
) -> Exchange[bytes]:
    admin.get_log_page(page, length, offset=offset, nsid=nsid)  # checks the arguments
    step = step or association.max_transfer
    if not association.info.lpa & LPA_OFFSETS and (offset or length > step):
        raise ValueError(
            f"this controller takes no offset into a log (LPA is {association.info.lpa:#x}), so "
            f"only the first {step} bytes can be read, from offset 0"
        )
    parts = []
    for start in range(0, length, step):
        size = min(step, length - start)
        retain = retain_event or start + size < length
        command = admin.get_log_page(
            page, size, offset=offset + start, nsid=nsid, retain_event=retain
        )
        parts.append((yield from association.admin.fetch(command, size, deadline)))
    return b"".join(parts)


def read_discovery_log(association: Association, deadline: float) -> Exchange[list[DiscoveryEntry]]:
    step = _DISCOVERY_PAGE if association.info.lpa & LPA_OFFSETS else None

    def read(length: int) -> Exchange[bytes]:
        return read_log(association, LogPage.DISCOVERY, length, deadline, step=step)

    def read_header() -> Exchange[DiscoveryHeader]:
        return DiscoveryHeader.unpack((yield from read(DiscoveryHeader.SIZE)))

    def read_unchanged() -> Exchange[bytes | None]:
        before = yield from read_header()
        size = discovery.log_size(before)
        if step is None and size > association.max_transfer:
            raise ProtocolError(
                f"the discovery log has {size} bytes, but {association.admin.session.name} moves "
                f"at most {association.max_transfer} at once and takes no offset into a log"
            )
        try:
            log = yield from read(size)
        except CommandError:  # a page may lie beyond the end of a log that has shrunk
            if (yield from read_header()) == before:
                raise
            return None
        return log if before == DiscoveryHeader.unpack(log) == (yield from read_header()) else None

    for _ in range(_ATTEMPTS):
        try:
            if log := (yield from read_unchanged()):
                return discovery.unpack_discovery_log(log)
        except CommandError as error:
            if error.status != Status.DISCOVER_RESTART:
                raise
    raise ProtocolError(
        f"the discovery log of {association.admin.session.name} changed during each of "
        f"{_ATTEMPTS} readings"
    )


def read_ana_log(association: Association, deadline: float) -> Exchange[ana.ANALog]:
    info, name = association.info, association.admin.session.name
    most = _LARGEST_ANA_LOG if info.lpa & LPA_OFFSETS else association.max_transfer
    size = min(ana.log_size(info), most)

    def read(length: int) -> Exchange[bytes]:
        return read_log(association, LogPage.ANA, length, deadline)

    # The groups in use nearly always fit in one command, which sees them at one moment.
    first = yield from read(min(size, association.max_transfer))
    for _ in range(_ATTEMPTS):
        try:
            return ana.ANALog.unpack(first)
        except FormatError as error:
            if len(first) == size:
                raise ProtocolError(f"at {name}, {error}") from None
        whole = yield from read(size)
        again = yield from read(len(first))
        first = whole if whole.startswith(again) else again
    raise ProtocolError(f"the ANA log of {name} changed during each of {_ATTEMPTS} readings")


def take_notifications(
    controller: ControllerCore, nsid: int, deadline: float
) -> Exchange[list[ReservationNotification]]:
    """The log is the controller's, and reading empties it, so other namespaces' are kept."""
    kept, page = controller.notifications, LogPage.RESERVATION_NOTIFICATION
    for _ in range(_NOTIFICATIONS_AT_ONCE):
        raw = yield from read_log(
            controller.current(), page, ReservationNotification.SIZE, deadline
        )
        if not (notification := ReservationNotification.unpack(raw)).type:
            break
        kept.append(notification)
    taken = []
    for notification in kept.copy():
        if notification.nsid == nsid:
            with contextlib.suppress(ValueError):  # another thread has taken it
                kept.remove(notification)
                taken.append(notification)
    return taken


def list_namespaces(association: Association, deadline: float) -> Exchange[list[int]]:
    nsids: list[int] = []
    while len(nsids) <= _MOST_NAMESPACES:
        after = nsids[-1] if nsids else 0
        command = admin.identify(IdentifyType.ACTIVE_NAMESPACES, nsid=after)
        raw = yield from association.admin.fetch(command, IDENTIFY_SIZE, deadline)
        nsids += (page := unpack_namespace_list(raw, after=after))
        if len(page) < NAMESPACES_PER_LIST or nsids[-1] == ALL_NAMESPACES - 1:
            return nsids
    raise ProtocolError(f"the controller lists more than {_MOST_NAMESPACES} namespaces")

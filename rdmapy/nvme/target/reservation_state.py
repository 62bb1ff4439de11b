"""Who has registered with a namespace and what is reserved, and the rules for changing that."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias
from uuid import UUID

from rdmapy.nvme.target.task import Refusal
from rdmapy.nvme.wire.reservations import (
    AcquireAction,
    RegisterAction,
    ReleaseAction,
    ReservationNotice,
    ReservationRequest,
    ReservationType,
)
from rdmapy.nvme.wire.status import Status

MAX_REGISTRANTS = 1024

# A host id. One of zero ties a controller to no other, so the controller's id stands for it.
HostId: TypeAlias = UUID | int
Notices: TypeAlias = dict[HostId, ReservationNotice]

_HOLDER_ONLY = {ReservationType.WRITE_EXCLUSIVE, ReservationType.EXCLUSIVE_ACCESS}
_HELD_BY_ALL = {
    ReservationType.WRITE_EXCLUSIVE_ALL_REGISTRANTS,
    ReservationType.EXCLUSIVE_ACCESS_ALL_REGISTRANTS,
}
_KEEP_READERS_OUT = {
    ReservationType.EXCLUSIVE_ACCESS,
    ReservationType.EXCLUSIVE_ACCESS_REGISTRANTS_ONLY,
    ReservationType.EXCLUSIVE_ACCESS_ALL_REGISTRANTS,
}


def _require(condition: object, status: Status) -> None:
    if not condition:
        raise Refusal(status)


class Reservations:
    """Each command raises Refusal and changes nothing, or returns what other hosts are told."""

    def __init__(self) -> None:
        self.keys: dict[HostId, int] = {}
        self.type: ReservationType | None = None
        self.generation = 0
        self.persists = False
        self._holder: HostId | None = None

    def holds(self, host: HostId) -> bool:
        if self.type in _HELD_BY_ALL:
            return host in self.keys
        return self.type is not None and host == self._holder

    def allows(self, host: HostId, *, writes: bool) -> bool:
        if self.type is None or not (writes or self.type in _KEEP_READERS_OUT):
            return True
        return host == self._holder if self.type in _HOLDER_ONLY else host in self.keys

    def lose_power(self) -> None:
        self.generation = 0
        if not self.persists:
            self.keys, self.type = {}, None

    def register(self, host: HostId, request: ReservationRequest) -> Notices:
        action, new_key, notices = request.action, request.other_key, {}
        _require(action in list(RegisterAction), Status.INVALID_FIELD)
        _require(new_key or action == RegisterAction.UNREGISTER, Status.INVALID_FIELD)
        if action == RegisterAction.REGISTER:
            _require(self.keys.get(host, new_key) == new_key, Status.RESERVATION_CONFLICT)
            _require(host in self.keys or len(self.keys) < MAX_REGISTRANTS, Status.INTERNAL_ERROR)
        elif request.ignore_key:
            _require(host in self.keys, Status.RESERVATION_CONFLICT)
        else:
            self._check_key(host, request)
        if action != RegisterAction.UNREGISTER:
            self.keys[host] = new_key
        else:
            if self.holds(host) and self.type not in _HELD_BY_ALL:
                notices = self._release(host)
            self._unregister([host])
        if request.persist is not None:
            self.persists = request.persist
        self._count_change()
        return notices

    def acquire(self, host: HostId, request: ReservationRequest) -> Notices:
        known = request.action in list(AcquireAction) and request.type in list(ReservationType)
        _require(known and not request.ignore_key, Status.INVALID_FIELD)
        self._check_key(host, request)
        if request.action != AcquireAction.ACQUIRE:
            return self._preempt(host, request.other_key, request.type)
        if self.type is None:
            self._holder, self.type = host, request.type
        _require(self.holds(host) and self.type == request.type, Status.RESERVATION_CONFLICT)
        return {}

    def release(self, host: HostId, request: ReservationRequest) -> Notices:
        known = request.action in list(ReleaseAction)
        _require(known and not request.ignore_key, Status.INVALID_FIELD)
        self._check_key(host, request)
        if request.action == ReleaseAction.CLEAR:
            notices = self._tell_others(host, ReservationNotice.RESERVATION_PREEMPTED)
            self._unregister(self.keys)
            self._count_change()
            return notices
        if not self.holds(host):
            return {}
        _require(request.type == self.type, Status.INVALID_FIELD)
        return self._release(host)

    def _preempt(self, host: HostId, key: int, new_type: ReservationType) -> Notices:
        old_type, victims = self.type, [other for other in self.keys if self.keys[other] == key]
        if old_type in _HELD_BY_ALL:
            takes_over, victims = not key, victims if key else list(self.keys)
        else:
            takes_over = old_type is not None and self._holder in victims
            _require(key or old_type is None, Status.INVALID_FIELD)
        _require(victims, Status.RESERVATION_CONFLICT)
        others = [victim for victim in victims if victim != host]
        self._unregister(others if takes_over else victims)
        notices = dict.fromkeys(others, ReservationNotice.REGISTRATION_PREEMPTED)
        if takes_over:
            self._holder, self.type = host, new_type
            if new_type != old_type:
                notices |= self._tell_others(host, ReservationNotice.RESERVATION_RELEASED)
        self._count_change()
        return notices

    def _release(self, host: HostId) -> Notices:
        shared, self.type = self.type not in _HOLDER_ONLY, None
        return self._tell_others(host, ReservationNotice.RESERVATION_RELEASED) if shared else {}

    def _unregister(self, hosts: Iterable[HostId]) -> None:
        for host in list(hosts):
            del self.keys[host]
        if not self.keys:
            self.type = None

    def _check_key(self, host: HostId, request: ReservationRequest) -> None:
        _require(self.keys.get(host) == request.key, Status.RESERVATION_CONFLICT)

    def _tell_others(self, host: HostId, notice: ReservationNotice) -> Notices:
        return {other: notice for other in self.keys if other != host}

    def _count_change(self) -> None:
        self.generation = self.generation + 1 & 0xFFFF_FFFF

"""The data of the log pages."""

from __future__ import annotations

from rdmapy.nvme.target.controller import (
    ERROR_LOG_ENTRIES,
    TEMPERATURE,
    Controller,
)
from rdmapy.nvme.target.discovery import discovery_log
from rdmapy.nvme.target.identity import FIRMWARE, controller_info
from rdmapy.nvme.target.task import Refusal
from rdmapy.nvme.wire import admin, ana
from rdmapy.nvme.wire.logs import ErrorLogEntry, FirmwareLog, SmartLog
from rdmapy.nvme.wire.namespaces import (
    pack_changed_namespaces,
)
from rdmapy.nvme.wire.opcodes import ALL_NAMESPACES, LogPage
from rdmapy.nvme.wire.status import Status


def log_data(controller: Controller, request: admin.LogRequest) -> bytes:
    """The whole log, whichever part of it the host asks for."""
    page = request.page
    if controller.is_discovery != (page == LogPage.DISCOVERY):
        raise Refusal(Status.INVALID_LOG_PAGE)
    if page == LogPage.DISCOVERY:
        return discovery_log(controller)
    if page == LogPage.ANA and controller.server.catalog.limits.ana:
        return _ana_log(controller, request)
    if page == LogPage.ERROR:
        entries = b"".join(entry.pack() for entry in controller.errors)
        return entries.ljust(ERROR_LOG_ENTRIES * ErrorLogEntry.SIZE, b"\0")
    if page == LogPage.SMART:
        if request.nsid not in (0, ALL_NAMESPACES):
            raise Refusal(Status.INVALID_FIELD)
        return _smart_log(controller).pack()
    if page == LogPage.FIRMWARE_SLOT:
        return FirmwareLog(active_slot=1, revisions=(FIRMWARE,)).pack()
    if page == LogPage.CHANGED_NAMESPACES:
        return pack_changed_namespaces(controller.changed_namespaces)
    if page == LogPage.RESERVATION_NOTIFICATION:
        return controller.notifications.oldest().pack()
    raise Refusal(Status.INVALID_LOG_PAGE)


def _smart_log(controller: Controller) -> SmartLog:
    usage = controller.subsystem.usage
    return SmartLog(
        critical_warning=admin.TEMPERATURE_WARNING if controller.warns_of_temperature else 0,
        temperature_kelvin=TEMPERATURE,
        available_spare=100,
        data_units_read=-(-usage.bytes_read // 512_000),
        data_units_written=-(-usage.bytes_written // 512_000),
        read_commands=usage.reads,
        write_commands=usage.writes,
        power_cycles=usage.power_cuts,
        unsafe_shutdowns=usage.power_cuts,
        error_log_entries=usage.errors,
    )


def _ana_log(controller: Controller, request: admin.LogRequest) -> bytes:
    changes, states = controller.ana_changes(), controller.port.groups
    groups = tuple(
        ana.ANAGroup(
            group_id=group,
            state=states[group].state,
            nsids=() if request.specific & ana.GROUPS_ONLY else tuple(nsids),
            change_count=1 + changes[group],
        )
        for group, nsids in controller.ana_groups().items()
    )
    log = ana.ANALog(change_count=changes.total(), groups=groups)
    return log.pack().ljust(ana.log_size(controller_info(controller)), b"\0")

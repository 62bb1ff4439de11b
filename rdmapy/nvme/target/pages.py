"""The data of Identify and of the log pages."""

from __future__ import annotations

import dataclasses
import uuid

from rdmapy import __version__
from rdmapy.nvme.target.catalog import MAX_NAMESPACES
from rdmapy.nvme.target.controller import (
    CRITICAL_TEMPERATURE,
    ERROR_LOG_ENTRIES,
    EVENT_REQUESTS,
    KAS,
    TEMPERATURE,
    WARNING_TEMPERATURE,
    Controller,
)
from rdmapy.nvme.target.discovery import discovery_log
from rdmapy.nvme.target.namespace import Namespace
from rdmapy.nvme.target.ports import ANA_GROUPS
from rdmapy.nvme.target.task import Refusal
from rdmapy.nvme.wire import admin, ana, identify
from rdmapy.nvme.wire.identify import ControllerInfo, LBAFormat, NamespaceInfo, NVMLimits
from rdmapy.nvme.wire.logs import ErrorLogEntry, SmartLog
from rdmapy.nvme.wire.namespaces import NamespaceDescriptors, pack_namespace_list
from rdmapy.nvme.wire.opcodes import ALL_NAMESPACES, IdentifyType, LogPage
from rdmapy.nvme.wire.properties import Version
from rdmapy.nvme.wire.status import Status

VERSION = Version(major=1, minor=4)

_FIRMWARE = __version__[:8]
_ONE_READ_ONLY_SLOT = 0b11
_FLUSHES_ALL_NAMESPACES = 0b110
_DEALLOCATED_READS_ZEROS = 0b1001
_OUT_OF_REACH = ana.ANAState.INACCESSIBLE, ana.ANAState.PERSISTENT_LOSS


def identify_data(controller: Controller, request: admin.IdentifyRequest) -> bytes:
    kind, nsid = request.kind, request.nsid
    if kind == IdentifyType.CONTROLLER:
        return _controller_info(controller).pack()
    namespaces = controller.subsystem.namespaces
    if controller.is_discovery:
        raise Refusal(Status.INVALID_FIELD)
    if kind == IdentifyType.COMMAND_SET_CONTROLLER and not request.command_set:
        return NVMLimits().pack()  # of a later version, but Linux asks regardless
    if kind == IdentifyType.ACTIVE_NAMESPACES:
        if nsid >= ALL_NAMESPACES - 1:
            raise Refusal(Status.INVALID_NAMESPACE)
        return pack_namespace_list(list(namespaces), after=nsid)
    if kind not in (IdentifyType.NAMESPACE, IdentifyType.NAMESPACE_DESCRIPTORS):
        raise Refusal(Status.INVALID_FIELD)
    namespace = namespaces.get(nsid)
    if kind == IdentifyType.NAMESPACE and 0 < nsid <= MAX_NAMESPACES:
        info = NamespaceInfo() if namespace is None else _namespace_info(controller, namespace)
        return info.pack()
    if namespace is None:
        raise Refusal(Status.INVALID_NAMESPACE)
    return NamespaceDescriptors(nguid=namespace.uuid.bytes, uuid=namespace.uuid).pack()


def _controller_info(controller: Controller) -> ControllerInfo:
    limits, nqn = controller.server.catalog.limits, controller.subsystem.nqn
    stores = not controller.is_discovery
    optional_commands = (
        identify.ONCS_COMPARE | identify.ONCS_DATASET_MANAGEMENT | identify.ONCS_WRITE_ZEROES
    )
    in_capsule = identify.SGLS_IN_CAPSULE if limits.inline_size else 0
    info = ControllerInfo(
        serial=uuid.uuid5(uuid.NAMESPACE_URL, nqn).hex[:20],
        model="rdmapy test target",
        firmware=_FIRMWARE,
        cmic=identify.CMIC_MULTIPLE_PORTS | identify.CMIC_MULTIPLE_CONTROLLERS,
        mdts=(limits.max_transfer // 4096).bit_length() - 1,
        controller_id=controller.id,
        version=VERSION,
        oaes=admin.NAMESPACE_CHANGE_NOTICES if stores else admin.DISCOVERY_CHANGE_NOTICES,
        ctratt=identify.CTRATT_128_BIT_HOST_ID | identify.CTRATT_TRAFFIC_KEEPS_ALIVE,
        cntrltype=identify.CNTRLTYPE_IO if stores else identify.CNTRLTYPE_DISCOVERY,
        acl=3,
        aerl=EVENT_REQUESTS - 1,
        frmw=_ONE_READ_ONLY_SLOT,
        lpa=identify.LPA_OFFSETS,
        elpe=ERROR_LOG_ENTRIES - 1,
        wctemp=WARNING_TEMPERATURE if stores else 0,
        cctemp=CRITICAL_TEMPERATURE if stores else 0,
        kas=KAS,
        maxcmd=limits.max_queue_depth,
        nn=MAX_NAMESPACES if stores else 0,
        oncs=optional_commands if stores else 0,
        vwc=identify.VWC_PRESENT | _FLUSHES_ALL_NAMESPACES if stores else 0,
        sgls=identify.SGLS_SUPPORTED | identify.SGLS_KEYED | in_capsule,
        subsystem_nqn=nqn,
        ioccsz=identify.capsule_units(limits.inline_size),
    )
    if not stores or not limits.ana:
        return info
    return dataclasses.replace(
        info,
        cmic=info.cmic | identify.CMIC_ANA,
        oaes=info.oaes | admin.ANA_CHANGE_NOTICES,
        anatt=limits.ana_transition_time,
        anacap=ana.ANACAP_ALL_STATES,
        anagrpmax=ANA_GROUPS,
        nanagrpid=ANA_GROUPS,
        mnan=MAX_NAMESPACES,
    )


def _namespace_info(controller: Controller, namespace: Namespace) -> NamespaceInfo:
    known = controller.ana_state(namespace) not in _OUT_OF_REACH
    return NamespaceInfo(
        nsze=namespace.blocks,
        ncap=namespace.blocks,
        nuse=namespace.blocks if known else 0,
        nmic=identify.NMIC_SHARED,
        dlfeat=_DEALLOCATED_READS_ZEROS,
        nvmcap=namespace.blocks * namespace.block_size if known else 0,
        anagrpid=namespace.ana_group if controller.server.catalog.limits.ana else 0,
        nguid=namespace.uuid.bytes,
        lba_formats=(LBAFormat(lbads=namespace.block_size.bit_length() - 1),),
    )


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
        return (b"\1".ljust(8, b"\0") + _FIRMWARE.encode().ljust(8)).ljust(512, b"\0")
    if page == LogPage.CHANGED_NAMESPACES:
        return pack_namespace_list(controller.changed_namespaces)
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
    return log.pack().ljust(ana.log_size(_controller_info(controller)), b"\0")

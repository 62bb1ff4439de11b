"""The data of Identify."""

from __future__ import annotations

import dataclasses
import uuid

from rdmapy import __version__
from rdmapy.nvme.target import management
from rdmapy.nvme.target.blocks import COPY_RANGES
from rdmapy.nvme.target.catalog import MAX_NAMESPACES
from rdmapy.nvme.target.controller import (
    CRITICAL_TEMPERATURE,
    ERROR_LOG_ENTRIES,
    EVENT_REQUESTS,
    KAS,
    WARNING_TEMPERATURE,
    Controller,
)
from rdmapy.nvme.target.namespace import COMMON_FORMATS, Namespace, lba_format
from rdmapy.nvme.target.ports import ANA_GROUPS
from rdmapy.nvme.target.task import Refusal
from rdmapy.nvme.wire import admin, ana, identify, reservations
from rdmapy.nvme.wire.identify import ControllerInfo, LBAFormat, NamespaceInfo, NVMLimits
from rdmapy.nvme.wire.namespaces import (
    NamespaceDescriptors,
    pack_namespace_list,
)
from rdmapy.nvme.wire.opcodes import ALL_NAMESPACES, IdentifyType
from rdmapy.nvme.wire.properties import Version
from rdmapy.nvme.wire.status import Status

VERSION = Version(major=1, minor=4)

FIRMWARE = __version__[:8]
_ONE_READ_ONLY_SLOT = 0b11
_FLUSHES_ALL_NAMESPACES = 0b110
_DEALLOCATED_READS_ZEROS = 0b1001
_OPTIONAL_COMMANDS = (
    identify.ONCS_COMPARE
    | identify.ONCS_DATASET_MANAGEMENT
    | identify.ONCS_WRITE_ZEROES
    | identify.ONCS_RESERVATIONS
    | identify.ONCS_VERIFY
    | identify.ONCS_COPY
)
_ALL_OF_RESERVATIONS = (
    reservations.RESCAP_PERSISTS | reservations.RESCAP_ALL_TYPES | reservations.RESCAP_IGNORES_KEY
)
_HOSTS_CHOOSE_GROUPS = 1 << 7
_METADATA_IN_BLOCKS = 1 << 0
_ALL_PROTECTION_TYPES_AT_THE_END = 0b1_0111
_OUT_OF_REACH = ana.ANAState.INACCESSIBLE, ana.ANAState.PERSISTENT_LOSS


def identify_data(controller: Controller, request: admin.IdentifyRequest) -> bytes:
    kind, nsid = request.kind, request.nsid
    if kind == IdentifyType.CONTROLLER:
        return controller_info(controller).pack()
    namespaces = controller.attached()
    if controller.is_discovery:
        raise Refusal(Status.INVALID_FIELD)
    if kind == IdentifyType.COMMAND_SET_CONTROLLER and not request.command_set:
        # Of a later version, but Linux asks regardless.
        return NVMLimits(vsl=controller_info(controller).mdts).pack()
    if kind in (IdentifyType.CONTROLLERS, IdentifyType.NAMESPACE_CONTROLLERS):
        return _controller_list(controller, request)
    if kind in (IdentifyType.ALLOCATED_NAMESPACES, IdentifyType.ALLOCATED_NAMESPACE):
        namespaces = controller.namespaces.copy()
    if kind in (IdentifyType.ACTIVE_NAMESPACES, IdentifyType.ALLOCATED_NAMESPACES):
        if nsid >= ALL_NAMESPACES - 1:
            raise Refusal(Status.INVALID_NAMESPACE)
        return pack_namespace_list(namespaces, after=nsid)
    namespace = namespaces.get(nsid)
    if kind == IdentifyType.NAMESPACE and nsid == ALL_NAMESPACES:
        return _capabilities(COMMON_FORMATS).pack()
    if kind in (IdentifyType.NAMESPACE, IdentifyType.ALLOCATED_NAMESPACE):
        if not 0 < nsid <= MAX_NAMESPACES:
            raise Refusal(Status.INVALID_NAMESPACE)
        info = NamespaceInfo() if namespace is None else _namespace_info(controller, namespace)
        return info.pack()
    if kind != IdentifyType.NAMESPACE_DESCRIPTORS:
        raise Refusal(Status.INVALID_FIELD)
    if namespace is None:
        raise Refusal(Status.INVALID_NAMESPACE)
    return NamespaceDescriptors(nguid=namespace.uuid.bytes, uuid=namespace.uuid).pack()


def _controller_list(controller: Controller, request: admin.IdentifyRequest) -> bytes:
    peers = [peer for peer in controller.peers() if peer.id >= request.controller_id]
    if request.kind == IdentifyType.NAMESPACE_CONTROLLERS:
        if not 0 < request.nsid <= MAX_NAMESPACES:
            raise Refusal(Status.INVALID_NAMESPACE)
        namespace = controller.namespaces.get(request.nsid)
        peers = [peer for peer in peers if namespace and peer.has(namespace)]
    return management.pack_controller_list([peer.id for peer in peers])


def controller_info(controller: Controller) -> ControllerInfo:
    limits, nqn = controller.server.catalog.limits, controller.subsystem.nqn
    stores = not controller.is_discovery
    in_capsule = identify.SGLS_IN_CAPSULE if limits.inline_size else 0
    total, free = management.capacities(controller.subsystem) if stores else (0, 0)
    info = ControllerInfo(
        serial=uuid.uuid5(uuid.NAMESPACE_URL, nqn).hex[:20],
        model="rdmapy test target",
        firmware=FIRMWARE,
        cmic=identify.CMIC_MULTIPLE_PORTS | identify.CMIC_MULTIPLE_CONTROLLERS,
        mdts=(limits.max_transfer // 4096).bit_length() - 1,
        controller_id=controller.id,
        version=VERSION,
        oaes=admin.NAMESPACE_CHANGE_NOTICES if stores else admin.DISCOVERY_CHANGE_NOTICES,
        ctratt=identify.CTRATT_128_BIT_HOST_ID | identify.CTRATT_TRAFFIC_KEEPS_ALIVE,
        cntrltype=identify.CNTRLTYPE_IO if stores else identify.CNTRLTYPE_DISCOVERY,
        oacs=identify.OACS_FORMAT | identify.OACS_NAMESPACE_MANAGEMENT if stores else 0,
        tnvmcap=total,
        unvmcap=free,
        acl=3,
        aerl=EVENT_REQUESTS - 1,
        frmw=_ONE_READ_ONLY_SLOT,
        lpa=identify.LPA_OFFSETS | (identify.LPA_EFFECTS if stores else 0),
        elpe=ERROR_LOG_ENTRIES - 1,
        wctemp=WARNING_TEMPERATURE if stores else 0,
        cctemp=CRITICAL_TEMPERATURE if stores else 0,
        kas=KAS,
        maxcmd=limits.max_queue_depth,
        nn=MAX_NAMESPACES if stores else 0,
        oncs=_OPTIONAL_COMMANDS if stores else 0,
        fuses=identify.FUSES_COMPARE_AND_WRITE if stores else 0,
        acwu=limits.max_transfer // 512 - 1 if stores else 0,
        ocfs=identify.OCFS_FORMAT_0 if stores else 0,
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
        anacap=ana.ANACAP_ALL_STATES | _HOSTS_CHOOSE_GROUPS,
        anagrpmax=ANA_GROUPS,
        nanagrpid=ANA_GROUPS,
        mnan=MAX_NAMESPACES,
    )


def _capabilities(formats: tuple[LBAFormat, ...]) -> NamespaceInfo:
    has_metadata = any(each.ms for each in formats)
    return NamespaceInfo(
        nlbaf=len(formats) - 1,
        mc=_METADATA_IN_BLOCKS if has_metadata else 0,
        dpc=_ALL_PROTECTION_TYPES_AT_THE_END if has_metadata else 0,
        nmic=identify.NMIC_SHARED,
        lba_formats=formats,
    )


def _namespace_info(controller: Controller, namespace: Namespace) -> NamespaceInfo:
    known = controller.ana_state(namespace) not in _OUT_OF_REACH
    longest = controller.server.catalog.limits.max_transfer // namespace.block_size
    index = namespace.formats.index(lba_format(namespace.block_size, namespace.metadata))
    return dataclasses.replace(
        _capabilities(namespace.formats),
        nsze=namespace.blocks,
        ncap=namespace.blocks,
        nuse=namespace.blocks if known else 0,
        nmic=identify.NMIC_SHARED if namespace.shared else 0,
        dlfeat=_DEALLOCATED_READS_ZEROS,
        nvmcap=namespace.size if known else 0,
        anagrpid=namespace.ana_group if controller.server.catalog.limits.ana else 0,
        nguid=namespace.uuid.bytes,
        flbas=index | (identify.FLBAS_METADATA_IN_BLOCK if namespace.metadata else 0),
        dps=namespace.protection,
        rescap=_ALL_OF_RESERVATIONS,
        mssrl=longest,
        mcl=longest,
        msrc=COPY_RANGES - 1,
    )

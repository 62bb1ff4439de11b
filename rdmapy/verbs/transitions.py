"""The attributes of a queue pair, and which of them each change of state takes."""

from __future__ import annotations

import dataclasses
import errno
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from rdmapy._base.checks import instance, unsigned
from rdmapy._base.host import errno_error
from rdmapy._native import Pointer, ffi, lib
from rdmapy.errors import TransitionError
from rdmapy.verbs.endpoint import MTUS
from rdmapy.verbs.enums import Access, QPState, QPType
from rdmapy.verbs.path import Path, explain_path, path_from_native, path_to_native
from rdmapy.verbs.port import mtu_bytes, query_attributes


@dataclasses.dataclass(frozen=True, kw_only=True)
class QPAttributes:
    """What `QueuePair.query` returns and `QueuePair.modify` takes.

    `path_mtu` is in bytes. `ack_timeout` and `min_rnr_timer` are InfiniBand's codes: the first
    means 4.096 us times 2 to that power, with 0 for never. An `rnr_retry` of 7 means for ever.
    """

    state: QPState
    port: int
    pkey_index: int
    qkey: int
    access: Access
    path: Path
    path_mtu: int
    dest_qp_number: int
    rq_psn: int
    sq_psn: int
    max_dest_rd_atomic: int
    max_rd_atomic: int
    min_rnr_timer: int
    ack_timeout: int
    retry_count: int
    rnr_retry: int


class _Attribute(NamedTuple):
    member: str
    mask: str
    bits: int


_ATTRIBUTES = {
    "state": _Attribute("qp_state", "IBV_QP_STATE", 3),
    "port": _Attribute("port_num", "IBV_QP_PORT", 8),
    "pkey_index": _Attribute("pkey_index", "IBV_QP_PKEY_INDEX", 16),
    "qkey": _Attribute("qkey", "IBV_QP_QKEY", 32),
    "access": _Attribute("qp_access_flags", "IBV_QP_ACCESS_FLAGS", 4),
    "path": _Attribute("ah_attr", "IBV_QP_AV", 0),
    "path_mtu": _Attribute("path_mtu", "IBV_QP_PATH_MTU", 0),
    "dest_qp_number": _Attribute("dest_qp_num", "IBV_QP_DEST_QPN", 24),
    "rq_psn": _Attribute("rq_psn", "IBV_QP_RQ_PSN", 24),
    "sq_psn": _Attribute("sq_psn", "IBV_QP_SQ_PSN", 24),
    "max_dest_rd_atomic": _Attribute("max_dest_rd_atomic", "IBV_QP_MAX_DEST_RD_ATOMIC", 8),
    "max_rd_atomic": _Attribute("max_rd_atomic", "IBV_QP_MAX_QP_RD_ATOMIC", 8),
    "min_rnr_timer": _Attribute("min_rnr_timer", "IBV_QP_MIN_RNR_TIMER", 5),
    "ack_timeout": _Attribute("timeout", "IBV_QP_TIMEOUT", 5),
    "retry_count": _Attribute("retry_cnt", "IBV_QP_RETRY_CNT", 3),
    "rnr_retry": _Attribute("rnr_retry", "IBV_QP_RNR_RETRY", 3),
}

DATAGRAM_ATTRIBUTES = ("state", "port", "pkey_index", "qkey", "sq_psn")
_RC_PATH = "path ack_timeout retry_count rnr_retry max_rd_atomic max_dest_rd_atomic min_rnr_timer"
_CONNECT = "path path_mtu dest_qp_number rq_psn"
_WHILE_SENDING = (("", "access min_rnr_timer"), ("", "access"), ("", "qkey"))
_NOTHING = (("", ""),) * 3
# For RC, UC and UD: the attributes that are required, and those that are optional.
_RULES = {
    (QPState.RESET, QPState.INIT): (
        ("pkey_index port access", ""),
        ("pkey_index port access", ""),
        ("pkey_index port qkey", ""),
    ),
    (QPState.INIT, QPState.INIT): (
        ("", "pkey_index port access"),
        ("", "pkey_index port access"),
        ("", "pkey_index port qkey"),
    ),
    (QPState.INIT, QPState.RTR): (
        (f"{_CONNECT} max_dest_rd_atomic min_rnr_timer", "access pkey_index"),
        (_CONNECT, "access pkey_index"),
        ("", "pkey_index qkey"),
    ),
    (QPState.RTR, QPState.RTS): (
        ("sq_psn ack_timeout retry_count rnr_retry max_rd_atomic", "access min_rnr_timer"),
        ("sq_psn", "access"),
        ("sq_psn", "qkey"),
    ),
    (QPState.RTS, QPState.RTS): _WHILE_SENDING,
    (QPState.RTS, QPState.SQ_DRAINED): _NOTHING,
    (QPState.SQ_DRAINED, QPState.RTS): _WHILE_SENDING,
    (QPState.SQ_DRAINED, QPState.SQ_DRAINED): (
        ("", f"port access pkey_index {_RC_PATH}"),
        ("", "path access pkey_index"),
        ("", "pkey_index qkey"),
    ),
    (QPState.SQ_ERROR, QPState.RTS): (("", ""), ("", "access"), ("", "qkey")),
}  # fmt: skip


def to_native(attributes: Mapping[str, Any], context: Pointer, port: int) -> tuple[Pointer, int]:
    """A new struct ibv_qp_attr, and its mask."""
    native, mask = ffi.new("struct ibv_qp_attr *"), 0
    for name, value in attributes.items():
        if name not in _ATTRIBUTES:
            raise TypeError(f"a queue pair has no attribute {name!r}, but {', '.join(_ATTRIBUTES)}")
        attribute = _ATTRIBUTES[name]
        mask |= getattr(lib, attribute.mask)
        if name == "path":
            port = unsigned("port", attributes.get("port", port), 8)
            path = path_to_native(instance(name, value, Path), context, port)
            native.ah_attr = path[0]
        elif name == "path_mtu":
            if value not in MTUS:
                raise ValueError(f"path_mtu must be one of {MTUS}, not {value!r}")
            native.path_mtu = MTUS.index(value) + 1
        else:
            setattr(native, attribute.member, unsigned(name, value, attribute.bits))
    return native, mask


def query_mask(names: Iterable[str] = _ATTRIBUTES) -> int:
    return sum(getattr(lib, _ATTRIBUTES[name].mask) for name in names)


def from_native(native: Pointer) -> QPAttributes:
    values = {name: getattr(native, attribute.member) for name, attribute in _ATTRIBUTES.items()}
    values.update(
        state=QPState(native.qp_state),
        access=Access(native.qp_access_flags),
        path=path_from_native(native.ah_attr),
        path_mtu=mtu_bytes(native.path_mtu) if native.path_mtu else 0,
    )
    return QPAttributes(**values)


def transition_error(
    code: int,
    name: str,
    kind: QPType,
    before: QPState,
    native: Pointer,
    mask: int,
    context: Pointer,
) -> TransitionError:
    """Why the driver refused. It is asked first, because devices allow more than the table does."""
    given = [key for key, attribute in _ATTRIBUTES.items() if mask & getattr(lib, attribute.mask)]
    after = QPState(native.qp_state) if "state" in given else before
    rules = _NOTHING if after in (QPState.RESET, QPState.ERROR) else _RULES.get((before, after))
    missing: tuple[str, ...] = ()
    illegal: tuple[str, ...] = ()
    if rules is None:
        advice = "There is no such transition: the order is RESET, INIT, RTR, RTS."
    else:
        required, optional = (names.split() for names in rules[kind - QPType.RC])
        missing = tuple(key for key in required if key not in given)
        illegal = tuple(key for key in given if key not in ("state", *required, *optional))
        advice = f"Missing: {', '.join(missing)}. " if missing else ""
        advice += f"Not allowed here: {', '.join(illegal)}." if illegal else ""
        advice = advice or _explain_values(code, given, native, context)
    action = f"move {name} from {before.name} to {after.name}"
    error = errno_error(TransitionError, code, action, advice)
    error.from_state, error.to_state, error.missing, error.illegal = before, after, missing, illegal
    return error


def _explain_values(code: int, given: Collection[str], native: Pointer, context: Pointer) -> str:
    if "qkey" in given and code == errno.EPERM and native.qkey >> 31:
        return f"Q_Key {native.qkey:#x} is a controlled one, which needs CAP_NET_RAW."
    device = ffi.new("struct ibv_device_attr *")
    if lib.ibv_query_device(context, device):
        return "The device has failed or was removed."
    limits = {
        "port": device.phys_port_cnt,
        "max_rd_atomic": device.max_qp_init_rd_atom,
        "max_dest_rd_atomic": device.max_qp_rd_atom,
    }
    for name, limit in limits.items():
        if name in given and (value := getattr(native, _ATTRIBUTES[name].member)) > limit:
            return f"{name} is {value}, but the device's limit is {limit}."
    if "path" in given:
        port = query_attributes(context, native.ah_attr.port_num)
        if "path_mtu" in given and native.path_mtu > port.active_mtu:
            return (
                f"path_mtu is more than the port's {mtu_bytes(port.active_mtu)}: it is "
                f"{mtu_bytes(native.path_mtu)}. Give both network interfaces the same MTU."
            )
        return explain_path(native.ah_attr, context)
    if "pkey_index" in given:
        return f"Check that pkey_index {native.pkey_index} is in the port's table."
    return f"The device refused a value among: {', '.join(given)}."

"""Management datagrams and connection manager messages. Nothing here needs a device."""

from rdmapy.mad._addressing import IPHeader, service_id
from rdmapy.mad._exchange import Exchange, Outcome
from rdmapy.mad._header import Mad
from rdmapy.mad._messages import (
    CMMessage,
    CMPath,
    Drep,
    Dreq,
    MessageKind,
    Mra,
    Rep,
    Req,
    Rtu,
    SidrRep,
    SidrReq,
    SidrStatus,
)
from rdmapy.mad._reject import Rej
from rdmapy.mad._reject_info import RejectInfo
from rdmapy.mad._states import CMState
from rdmapy.mad._tracker import Tracker

__all__ = [
    "CMMessage",
    "CMPath",
    "CMState",
    "Drep",
    "Dreq",
    "Exchange",
    "IPHeader",
    "Mad",
    "MessageKind",
    "Mra",
    "Outcome",
    "Rej",
    "RejectInfo",
    "Rep",
    "Req",
    "Rtu",
    "SidrRep",
    "SidrReq",
    "SidrStatus",
    "Tracker",
    "service_id",
]

"""Management datagrams and connection manager messages. Nothing here needs a device."""

from rdmapy._base.exports import publish
from rdmapy.mad.addressing import IPHeader, service_id
from rdmapy.mad.exchange import Exchange, Outcome
from rdmapy.mad.header import Mad
from rdmapy.mad.messages import (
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
from rdmapy.mad.reject import Rej
from rdmapy.mad.reject_info import RejectInfo
from rdmapy.mad.states import CMState
from rdmapy.mad.tracker import Tracker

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

publish(__name__)

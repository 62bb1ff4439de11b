"""The states of one end of a connection, and how messages move it, as Linux does."""

from __future__ import annotations

import enum

from rdmapy._base.reject_reason import RejectReason
from rdmapy.mad.messages import MessageKind


class CMState(enum.Enum):
    """Where one end of a connection stands. The names are the InfiniBand specification's."""

    IDLE = enum.auto()
    REQ_SENT = enum.auto()
    REQ_RCVD = enum.auto()
    MRA_REQ_SENT = enum.auto()
    MRA_REQ_RCVD = enum.auto()
    REP_SENT = enum.auto()
    REP_RCVD = enum.auto()
    MRA_REP_SENT = enum.auto()
    MRA_REP_RCVD = enum.auto()
    ESTABLISHED = enum.auto()
    DREQ_SENT = enum.auto()
    DREQ_RCVD = enum.auto()
    TIMEWAIT = enum.auto()
    SIDR_REQ_SENT = enum.auto()
    SIDR_REQ_RCVD = enum.auto()


AWAITING_REPLY = (CMState.REQ_SENT, CMState.MRA_REQ_RCVD)
OWING_REPLY = (CMState.REQ_RCVD, CMState.MRA_REQ_SENT)
AWAITING_RTU = (CMState.REP_SENT, CMState.MRA_REP_RCVD)
OWING_RTU = (CMState.REP_RCVD, CMState.MRA_REP_SENT)

# The states that may send a REJ: which message it rejects, and the state that follows.
SENDING_REJECT = {
    **dict.fromkeys(OWING_REPLY, (MessageKind.REQ, CMState.IDLE)),
    **dict.fromkeys(AWAITING_REPLY, (MessageKind.OTHER, CMState.IDLE)),
    **dict.fromkeys(AWAITING_RTU, (MessageKind.OTHER, CMState.TIMEWAIT)),
    **dict.fromkeys(OWING_RTU, (MessageKind.REP, CMState.IDLE)),
}

# The states that heed a REJ, and the state that follows unless the connection was stale.
_RECEIVING_REJECT = {
    **dict.fromkeys(OWING_REPLY + AWAITING_REPLY + AWAITING_RTU, CMState.IDLE),
    **dict.fromkeys((*OWING_RTU, CMState.DREQ_SENT, CMState.ESTABLISHED), CMState.TIMEWAIT),
}


def after_receiving_reject(state: CMState, reason: int) -> CMState | None:
    """The next state, or None if a REJ is ignored in `state`."""
    following = _RECEIVING_REJECT.get(state)
    if following and reason == RejectReason.STALE_CONNECTION:
        return CMState.TIMEWAIT  # packets of the old connection may still be on their way
    return following

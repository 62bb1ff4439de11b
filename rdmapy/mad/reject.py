"""The REJ message, and building the one that a peer will pair with its connection."""

from __future__ import annotations

from rdmapy._base.records import enumerated, octets, uint
from rdmapy._base.reject_reason import RejectReason
from rdmapy.mad.messages import Addressed, MessageKind, Rep, Req
from rdmapy.mad.reject_info import INFO_SIZE, RejectInfo, pack_info, unpack_info
from rdmapy.mad.states import AWAITING_REPLY, SENDING_REJECT, CMState


class Rej(Addressed):
    """REJ: either side refuses a connection, or gives up on it.

    Only `reason` and `private_data` ever reach a program through librdmacm. The first
    `info_length` bytes of `raw_info` are the additional reject information, decoded in `info`.
    """

    ATTRIBUTE_ID = 0x12

    message_rejected: MessageKind = enumerated(MessageKind, 8, 1, bits=(7, 6))
    info_length: int = uint(9, 1, bits=(7, 1))
    reason: RejectReason = enumerated(RejectReason, 10, 2, default=RejectReason.CONSUMER_DEFINED)
    raw_info: bytes = octets(12, INFO_SIZE)
    private_data: bytes = octets(84, 148)

    @property
    def info(self) -> RejectInfo:
        """The additional reject information, read as `reason` says."""
        return unpack_info(self.reason, self.raw_info.ljust(INFO_SIZE, b"\0")[: self.info_length])

    @classmethod
    def for_message(
        cls,
        message: Req | Rep,
        reason: int,
        *,
        info: RejectInfo | None = None,
        private_data: bytes = b"",
    ) -> Rej:
        """The REJ that refuses `message` outright, without keeping any state for it.

        Raises:
            ValueError: `info` does not suit `reason`, or something does not fit.
            TypeError: `message` is neither a `Req` nor a `Rep`.
        """
        # Linux swaps the message's first two words, and a REQ's second is its vendor ID.
        if isinstance(message, Req):
            kind, local_comm_id = MessageKind.REQ, message.vendor_id
        elif isinstance(message, Rep):
            kind, local_comm_id = MessageKind.REP, message.remote_comm_id
        else:
            raise TypeError(f"only a Req or a Rep can be rejected, not {type(message).__name__}")
        return cls._build(kind, local_comm_id, message.local_comm_id, reason, info, private_data)

    @classmethod
    def for_state(
        cls,
        state: CMState,
        reason: int,
        *,
        local_comm_id: int,
        remote_comm_id: int = 0,
        info: RejectInfo | None = None,
        private_data: bytes = b"",
    ) -> Rej:
        """The REJ that an end in `state` sends. An ID that the state has no use for is sent as 0.

        Raises:
            ValueError: `state` cannot send a REJ, `info` does not suit `reason`, or something
                does not fit.
        """
        if not isinstance(state, CMState):
            raise TypeError(f"state must be a CMState, not {type(state).__name__}")
        if state not in SENDING_REJECT:
            raise ValueError(
                f"no REJ can be sent in state {state.name}, only while a connection is being set up"
            )
        if state is CMState.REQ_RCVD:
            local_comm_id = 0  # the client has not been told it
        elif state in AWAITING_REPLY:
            remote_comm_id = 0  # only a REP gives the server's ID
        kind = SENDING_REJECT[state][0]
        return cls._build(kind, local_comm_id, remote_comm_id, reason, info, private_data)

    @classmethod
    def _build(
        cls,
        kind: MessageKind,
        local_comm_id: int,
        remote_comm_id: int,
        reason: int,
        info: RejectInfo | None,
        private_data: bytes,
    ) -> Rej:
        reason = RejectReason(reason)
        raw_info = pack_info(reason, info or RejectInfo())
        if reason == RejectReason.TIMEOUT and len(raw_info) < 8:
            raise ValueError(
                "the peer finds the connection that timed out by the sender's CA GUID: "
                "pass info=RejectInfo(guid=...)"
            )
        reject = cls(
            local_comm_id=local_comm_id,
            remote_comm_id=remote_comm_id,
            message_rejected=kind,
            info_length=len(raw_info),
            reason=reason,
            raw_info=raw_info,
            private_data=private_data,
        )
        return cls.unpack(reject.pack())  # checked and padded, as the peer will see it

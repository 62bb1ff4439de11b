"""Every error that rdmapy raises, apart from ValueError and TypeError for a bad argument."""


class RdmaError(Exception):
    """The base of all rdmapy errors."""


class RdmaUnavailable(RdmaError):
    """This host cannot do RDMA as it is set up. The message says what to change."""


class ProtocolError(RdmaError):
    """The peer sent something that its protocol does not allow."""


class FormatError(RdmaError, ValueError):
    """Bytes or a file are not in the format that they were unpacked as."""

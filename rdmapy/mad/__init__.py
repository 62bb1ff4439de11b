"""Management datagrams and connection manager messages. Nothing here needs a device."""

from rdmapy.mad._header import Mad

__all__ = ["Mad"]

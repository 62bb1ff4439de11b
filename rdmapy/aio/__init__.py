"""asyncio faces of rdmapy. They run the same code as the blocking calls, with the same errors."""

from __future__ import annotations

from rdmapy.aio._connections import Connection, ConnectRequest, Listener, connect, listen
from rdmapy.aio._verbs import get_event, wait

__all__ = ["ConnectRequest", "Connection", "Listener", "connect", "get_event", "listen", "wait"]

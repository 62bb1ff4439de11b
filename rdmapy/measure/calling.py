"""The connecting end, for the clients of `ping` and `bench`."""

from __future__ import annotations

from typing import Any

from rdmapy._base.waiting import deadline_after, run
from rdmapy.cm.connector import dial
from rdmapy.cm.session import QueueSizes, Session
from rdmapy.verbs.handle import Resource


class Caller(Resource):
    """Owns its session from before the handshake, so that no interrupt can leave that open.

    Attributes:
        path_mtu: the most payload that one packet of the connection carries.
    """

    def __init__(
        self, host: str, port: int, sizes: QueueSizes, timeout: float, **options: Any
    ) -> None:
        """`options` go to `dial`."""
        try:
            run(dial(host, port, sizes, self._prepare, deadline_after(timeout), **options))
            session = self._session
            self.peer, self.source = session.peer, session.address[0]
            self.device, self.path_mtu = session.pd.device.name, session.qp.query().path_mtu
            self._begin()
        except BaseException:
            if hasattr(self, "_handle"):
                self.close()
            raise

    def _prepare(self, session: Session) -> None:
        """Before each request goes out."""
        self._session, self._handle = session, session.handle

    def _begin(self) -> None:
        """Once it is connected."""
        raise NotImplementedError

"""The side that lends memory. Its adapter does all the work."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from rdmapy.bench import protocol
from rdmapy.cm.request import ConnectRequest
from rdmapy.errors import PoolExhausted, ProtocolError, RegistrationError
from rdmapy.measure.serving import OnLeave, Server, Visit
from rdmapy.verbs.buffer import Buffer
from rdmapy.verbs.domain import ProtectionDomain
from rdmapy.verbs.enums import Access


class BenchServer(Server):
    """Each client has a protection domain of its own, so none can reach another's memory."""

    MOST_BYTES_LENT = 512 << 20

    def __init__(
        self,
        host: str | None,
        port: int,
        on_leave: OnLeave | None = None,
        *,
        traffic_class: int | None = None,
    ) -> None:
        super().__init__(host, port, on_leave, traffic_class=traffic_class)
        self._lent = 0
        self._lending = threading.Lock()

    def _serve(self, request: ConnectRequest, visit: Visit) -> None:
        with request.device.create_pd() as pd, contextlib.ExitStack() as stack:
            try:
                size = protocol.unpack_request(request.private_data)
                memory = stack.enter_context(self._lend(pd, size))
            except (ProtocolError, PoolExhausted) as error:
                request.reject(str(error).encode())
                raise
            except RegistrationError:
                request.reject(b"the server cannot lock that much memory; see its `ulimit -l`")
                raise
            with self._accepting(request, memory.remote.pack(), pd) as channel:
                channel.receive_while_alive()
                raise ProtocolError("it sent a message, but a benchmark has none")

    @contextlib.contextmanager
    def _lend(self, pd: ProtectionDomain, size: int) -> Iterator[Buffer]:
        with self._lending:
            if self._lent + size > self.MOST_BYTES_LENT:
                raise PoolExhausted("other clients hold all the memory that the server lends")
            self._lent += size
        try:
            with pd.allocate(size, Access.REMOTE_READ | Access.REMOTE_WRITE) as memory:
                yield memory
        finally:
            with self._lending:
                self._lent -= size

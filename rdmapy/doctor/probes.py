"""Packets that a host's kernel answers by itself, sent without waiting for each answer."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import socket
import struct
import time

from rdmapy._base.checks import ignoring_system_errors
from rdmapy._base.waiting import deadline_after, run, until
from rdmapy.cm.events import CMEventType
from rdmapy.cm.mailbox import Mailbox, resolve
from rdmapy.cm.path_options import PathOptions
from rdmapy.cm.sockaddr import Address
from rdmapy.doctor.way import Way

_ECHO = struct.Struct("!BxHHH8s")  # type, checksum, identifier, sequence number, and our mark
_ECHO_TYPES = {4: (8, 0), 6: (128, 129)}
_PROTOCOLS = {4: socket.IPPROTO_ICMP, 6: socket.IPPROTO_ICMPV6}
_FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}
_CLASS_OPTION = {
    4: (socket.IPPROTO_IP, socket.IP_TOS),
    6: (socket.IPPROTO_IPV6, socket.IPV6_TCLASS),
}
# IP_MTU_DISCOVER, and two of its values. The second ignores what the kernel has learnt of the path.
_DISCOVERY = {4: (socket.IPPROTO_IP, 10), 6: (socket.IPPROTO_IPV6, 23)}
_FRAGMENT, _NEVER_FRAGMENT = 0, 3
_TRACEROUTE_PORT = 33434  # which hosts leave closed


class LookUps:
    """Asks the peer's connection manager for port 0, which it refuses without telling any program.

    These are RDMA packets, and need no privilege. The kernel repeats one only after four seconds.
    """

    what = "RDMA datagrams"

    def __init__(self, way: Way, timeout: float) -> None:
        self._peer, self._source, self._timeout = way.peer, way.local.host, timeout
        self._options = PathOptions(way.traffic_class)
        self._sent: list[Mailbox] = []

    def send(self) -> int:
        """Returns the number by which to ask for its answer."""
        deadline = deadline_after(self._timeout)
        asking = resolve(self._peer, self._source, deadline, datagram=True, options=self._options)
        self._sent.append(run(asking))
        self._sent[-1].id.connect()
        return len(self._sent) - 1

    def answered(self, number: int, deadline: float = 0) -> bool:
        mailbox = self._sent[number]
        if not run(until(lambda: mailbox.events, mailbox.signal, deadline)):
            return False
        event = mailbox.events[0]
        return event.type == CMEventType.ESTABLISHED or event.status > 0  # else our own errno

    def close(self) -> None:
        for mailbox in self._sent:
            mailbox.close()


class Echoes:
    """What ping(8) sends. They take the same links as RoCE, and can be of any size.

    Raises:
        PermissionError: this process may send none.
    """

    what = "ICMP echoes"

    def __init__(self, way: Way) -> None:
        self._peer, self._local, self._version = way.peer, way.local, way.peer.ip.version
        self._marking = (*_CLASS_OPTION[self._version], way.traffic_class or 0)
        family, protocol = _FAMILIES[self._version], _PROTOCOLS[self._version]
        try:
            self._socket = socket.socket(family, socket.SOCK_DGRAM, protocol)
        except PermissionError:  # that takes a group in ping_group_range, and this CAP_NET_RAW
            self._socket = socket.socket(family, socket.SOCK_RAW, protocol)
        self._mark, self._count = os.urandom(8), 0
        self._answered: set[int] = set()
        try:
            self._socket.setsockopt(*self._marking)
            self._socket.bind(_socket_address(way.local, 0))
            self._socket.setblocking(False)
        except BaseException:
            self.close()
            raise

    def send(self, size: int = 64, *, fragment: bool = False) -> int:
        """`size` bytes follow the IP header. Returns the number by which to ask for its answer."""
        number, self._count = self._count, self._count + 1
        kind, identifier = _ECHO_TYPES[self._version][0], int.from_bytes(self._mark[:2], "big")
        checksum = _checksum(_ECHO.pack(kind, 0, identifier, number, self._mark))
        packet = _ECHO.pack(kind, checksum, identifier, number, self._mark).ljust(size, b"\0")
        mode = _FRAGMENT if fragment else _NEVER_FRAGMENT
        self._socket.setsockopt(*_DISCOVERY[self._version], mode)
        with ignoring_system_errors():  # one that cannot leave gets no answer
            self._socket.sendto(packet, _socket_address(self._peer, 0))
        self._collect()
        return number

    def answered(self, number: int, deadline: float = 0) -> bool:
        self._collect()
        while number not in self._answered and _is_readable(self._socket, deadline):
            self._collect()
        return number in self._answered

    def _collect(self) -> None:
        with_header = self._version == 4 and self._socket.type == socket.SOCK_RAW
        with ignoring_system_errors():
            while True:
                packet = self._socket.recv(128)
                packet = packet[(packet[0] & 0xF) * 4 :] if with_header else packet
                kind, _, _, number, mark = _ECHO.unpack_from(packet.ljust(_ECHO.size, b"\0"))
                if (kind, mark) == (_ECHO_TYPES[self._version][1], self._mark):
                    self._answered.add(number)

    def fragments_pass(self, size: int, deadline: float) -> bool:
        """Whether the peer refuses a datagram of `size` bytes: a long question, a short answer."""
        with socket.socket(_FAMILIES[self._version], socket.SOCK_DGRAM) as asker:
            asker.setsockopt(*_DISCOVERY[self._version], _FRAGMENT)
            asker.setsockopt(*self._marking)
            asker.bind(_socket_address(self._local, 0))
            asker.connect(_socket_address(self._peer, _TRACEROUTE_PORT))
            with contextlib.suppress(ConnectionRefusedError):
                for _ in range(2):
                    asker.send(bytes(size))
                return _is_readable(asker, deadline)
            return True

    def close(self) -> None:
        self._socket.close()


def tcp_answers(way: Way, timeout: float) -> bool:
    """Whether the peer refuses a TCP connection to its port 0 in time."""
    version = way.peer.ip.version
    with socket.socket(_FAMILIES[version]) as caller:
        caller.setblocking(False)
        caller.setsockopt(*_CLASS_OPTION[version], way.traffic_class or 0)
        caller.bind(_socket_address(way.local, 0))
        code = caller.connect_ex(_socket_address(way.peer, 0))
        if code == errno.EINPROGRESS and _is_readable(caller, deadline_after(timeout)):
            code = caller.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        return code == errno.ECONNREFUSED


def _socket_address(address: Address, port: int) -> tuple[str, int] | tuple[str, int, int, int]:
    host = str(address.ip)
    return (host, port) if address.ip.version == 4 else (host, port, 0, address.zone)


def _is_readable(waiter: socket.socket, deadline: float) -> bool:
    """An error counts as something to read."""
    poller, seconds = select.poll(), deadline - time.monotonic()
    poller.register(waiter, select.POLLIN)
    return seconds > 0 and bool(poller.poll(min(seconds, 3600) * 1000))


def _checksum(data: bytes) -> int:
    """The Internet's, which the kernel fills in for all but a raw IPv4 socket."""
    return -int.from_bytes(data, "big") % 0xFFFF

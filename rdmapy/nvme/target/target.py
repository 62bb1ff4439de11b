"""The target as a test sees it."""

from __future__ import annotations

import collections
import enum
import itertools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from rdmapy._base.checks import BytesLike, instance, integer, unsigned
from rdmapy._base.core import core_of
from rdmapy._base.text import format_address
from rdmapy.errors import RdmaError
from rdmapy.nvme.target.authentication import Credentials
from rdmapy.nvme.target.catalog import MAX_NAMESPACES, Catalog, Limits, Subsystem, check_hosts
from rdmapy.nvme.target.controller import Controller
from rdmapy.nvme.target.controller_ids import ControllerIds
from rdmapy.nvme.target.discovery import discovery_entry
from rdmapy.nvme.target.match import CommandMatch
from rdmapy.nvme.target.namespace import TargetNamespace, check_size, lba_format
from rdmapy.nvme.target.ports import MAX_PORTS, TargetPort, check_group
from rdmapy.nvme.target.protection import METADATA_SIZE
from rdmapy.nvme.target.records import Entry, SeenCommand, SeenRequest, decode
from rdmapy.nvme.target.rules import Rule, RuleBook, RuleCore, check_counts, check_function
from rdmapy.nvme.target.server import Server
from rdmapy.nvme.target.storage import FileStorage, MemoryStorage
from rdmapy.nvme.transport import Handle, PathOptions, Resource, insist
from rdmapy.nvme.transport.port import check_rejection
from rdmapy.nvme.wire.admin import AsyncEvent
from rdmapy.nvme.wire.cm import DEFAULT_PORT, CMReject, CMStatus
from rdmapy.nvme.wire.dhchap import HashFunction, Secret, checked_secret
from rdmapy.nvme.wire.discovery import SubsystemType
from rdmapy.nvme.wire.ffdhe import DHGroup
from rdmapy.nvme.wire.hiding import hiding_secrets
from rdmapy.nvme.wire.nqn import DISCOVERY_NQN, check_nqn

if TYPE_CHECKING:
    from typing_extensions import Self

_E = TypeVar("_E", bound=enum.IntEnum)

DEFAULT_SUBSYSTEM = "nqn.2026-12.test:scripted"

_DEFAULT_SIZE = 64 << 20
_LARGEST_CACHE = 1 << 30


def _choices(name: str, kind: type[_E], chosen: _E | None) -> tuple[_E, ...]:
    if chosen is not None and chosen not in list(kind):
        raise ValueError(f"{name} must be a {kind.__name__} or None, not {chosen!r}")
    return tuple(kind) if chosen is None else (kind(chosen),)


class Target(Resource):
    """An NVMe-oF target that misbehaves on request: a test tool, not a storage server.

    It listens from `with` or `start` on, and works on a thread of its own. It begins with one
    port, discovery and one subsystem, which has one namespace with the id 1. Where a method takes
    `subsystem`, that first one is the default.

    Args:
        address: the local address to listen on.
        port: the port to listen on; 0 picks a free one.
        subsystem: the first subsystem's NQN.
        size: with `block_size` and `file`, the first namespace, as for `add_namespace`.
        allowed_hosts: the host NQNs that may use the first subsystem; None admits any.
        inline_size: the bytes of data that may come in the capsule of an I/O command.
        max_transfer: the most bytes in one command: a power of two from 8 KiB to 8 MiB.
        max_queue_depth: the most entries in an I/O queue. A host keeps one of them empty.
        max_io_queues: the most I/O queues of a controller.
        max_connections: the most queues of all hosts together.
        first_controller_id: where controller ids begin. Targets with one NQN need ids that differ,
            which within one process they have anyway.
        history: how many of the latest requests and commands it remembers.
        traffic_class: with `ack_timeout`, as for `rdmapy.listen`.
        ana: whether its controllers report asymmetric namespace access.
        ana_transition_time: ANATT, the seconds that it says a change of ANA state may take.

    Attributes:
        subsystem: as given.
    """

    def __init__(
        self,
        address: str,
        port: int = DEFAULT_PORT,
        *,
        subsystem: str = DEFAULT_SUBSYSTEM,
        size: int | None = None,
        block_size: int = 512,
        file: str | os.PathLike[str] | None = None,
        allowed_hosts: Iterable[str] | None = None,
        inline_size: int = 4096,
        max_transfer: int = 1 << 20,
        max_queue_depth: int = 128,
        max_io_queues: int = 64,
        max_connections: int = 256,
        first_controller_id: int = 1,
        history: int = 10_000,
        traffic_class: int | None = None,
        ack_timeout: int | None = None,
        ana: bool = True,
        ana_transition_time: int = 10,
    ) -> None:
        self.subsystem = subsystem
        limits = Limits(
            inline_size=inline_size,
            max_transfer=max_transfer,
            max_queue_depth=max_queue_depth,
            max_io_queues=max_io_queues,
            max_connections=max_connections,
            first_controller_id=first_controller_id,
            ana=ana,
            ana_transition_time=ana_transition_time,
        )
        history = unsigned("history", history, 31)
        self._requests: collections.deque[SeenRequest] = collections.deque(maxlen=history)
        self._commands: collections.deque[Entry] = collections.deque(maxlen=history)
        self._catalog = catalog = Catalog(limits)
        self._core = self._rules = rules = RuleBook(catalog.runner)
        self._ports: list[TargetPort] = []
        self._new_port(address, port)
        self._catalog.path_options = PathOptions(traffic_class, ack_timeout)
        self._servers = servers = catalog.runner.servers

        def shut_down() -> None:
            catalog.closed = True
            rules.close()
            for server in servers:
                server.loop.stop()
            for each in list(catalog.subsystems.values()):
                each.controller_ids = ControllerIds()  # so that a later target starts afresh

        self._handle = Handle("NVMe target", shut_down)
        try:
            self.add_subsystem(subsystem, allowed_hosts=allowed_hosts)
            self.add_namespace(size=size, block_size=block_size, file=file)
        except BaseException:
            self._handle.close()
            raise

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def start(self) -> None:
        """Listen, if it does not already, on every port that has not been stopped by itself.

        Raises:
            AddressError: the port is in use, or no RDMA device serves the address.
        """
        self._handle.check_open()
        if not self._servers or self._servers[0].loop.stopping:
            self.stop()
            self._servers[:] = [Server(self._catalog, self._rules, self._requests, self._commands)]
        for server in self._servers[:]:
            if self._handle.closed:  # meanwhile, by someone who may not have seen this server
                server.loop.stop()
            server.start()

    def stop(self) -> None:
        """Stop listening and drop every connection. Data, rules and records stay."""
        if self._handle.inherited:
            return
        for server in self._servers[:]:
            server.loop.stop()
            if server.loop.is_current:
                server.disconnect("the target was stopped")
            else:
                server.loop.join()
                self._servers[:] = [other for other in self._servers if other is not server]

    def disconnect(self) -> None:
        """Drop every connection, and go on listening."""
        self._handle.check_open()
        for server in self._servers:
            server.disconnect("the test said so")

    def close(self) -> None:
        """Stop and let go of the namespaces. Raises what a rule has raised, if nothing else has.

        The records can still be read afterwards. Closing again does nothing.
        """
        self._handle.close()
        if self._handle.inherited:
            return
        self.stop()
        for namespace in self.namespaces:
            core_of(namespace).medium.close()
        self._rules.raise_failure()

    # What it serves

    @property
    def namespaces(self) -> tuple[TargetNamespace, ...]:
        """The namespaces of all its subsystems, oldest first within each."""
        subsystems = list(self._catalog.subsystems.values())
        return tuple(itertools.chain(*(list(each.public.values()) for each in subsystems)))

    def add_subsystem(self, nqn: str, *, allowed_hosts: Iterable[str] | None = None) -> None:
        """Serve another subsystem, with no namespaces yet."""
        self._handle.check_open()
        subsystem = Subsystem(nqn, allowed_hosts)
        if self._catalog.find(nqn) is not None:
            raise ValueError(f"this target serves {nqn} already")
        self._change_discovery(lambda: self._catalog.subsystems.update({nqn: subsystem}))

    def set_allowed_hosts(
        self, hosts: Iterable[str] | None, *, subsystem: str | None = None
    ) -> None:
        """Admit exactly these host NQNs from now on, or any for None. Those connected stay."""
        parent, allowed = self._subsystem(subsystem), check_hosts(hosts)
        self._change_discovery(lambda: setattr(parent, "hosts", allowed))

    @hiding_secrets
    def set_secrets(
        self,
        host_nqn: str,
        *,
        dhchap_secret: str | Secret | None,
        dhchap_controller_secret: str | Secret | None = None,
        hash: HashFunction | None = None,
        dh_group: DHGroup | None = None,
        discovery: bool = True,
    ) -> None:
        """Make this host authenticate on each queue that it connects from now on.

        Those that are connected stay, and meet the new secrets if they authenticate again.

        Args:
            dhchap_secret: the host's secret. None lets it in without one again.
            dhchap_controller_secret: the target's, for a host that challenges it in turn.
            hash: the only one to accept. By default, the shortest that the host offers.
            dh_group: likewise; the smallest is the null group.
            discovery: whether the discovery service demands it too.
        """
        secret, own = checked_secret(dhchap_secret), checked_secret(dhchap_controller_secret)
        self._handle.check_open()
        host_nqn = check_nqn(host_nqn, what="the host NQN")
        if secret is None:
            if own is not None:
                raise ValueError("dhchap_controller_secret needs a dhchap_secret for the host")
            self._catalog.credentials.pop(host_nqn, None)
            return
        self._catalog.credentials[host_nqn] = Credentials(
            host_secret=secret,
            controller_secret=own,
            hashes=_choices("hash", HashFunction, hash),
            groups=_choices("dh_group", DHGroup, dh_group),
            for_discovery=discovery,
        )

    def add_referral(self, address: str, port: int = DEFAULT_PORT) -> None:
        """List another discovery service in the discovery log."""
        self._handle.check_open()
        where = instance("address", address, str), integer("port", port, 1, 0xFFFF)
        entry = discovery_entry(*where, DISCOVERY_NQN, SubsystemType.REFERRAL)
        self._change_discovery(lambda: self._catalog.referrals.append(entry))

    def add_namespace(
        self,
        *,
        size: int | None = None,
        block_size: int = 512,
        file: str | os.PathLike[str] | None = None,
        subsystem: str | None = None,
        ana_group: int = 1,
        protection: int = 0,
    ) -> TargetNamespace:
        """Add a namespace with the lowest free id. Connected hosts are told.

        Args:
            size: its bytes: by default all whole blocks of an existing file, or else 64 MiB.
            block_size: a power of two from 512 to 65536.
            file: where its blocks are, instead of in memory. The file is created if it is missing
                and extended if it is shorter than `size`, but never truncated.
            ana_group: its ANA group, from 1 to 32.
            protection: the type, from 1 to 3, of protection information in 8 more bytes at the
                end of each block. Only a namespace in memory can have that.
        """
        parent = self._subsystem(subsystem)
        largest = min(65536, self._catalog.limits.max_transfer)
        if integer("block_size", block_size, 512, largest) & block_size - 1:
            raise ValueError(f"block_size must be a power of two, but is {block_size}")
        size = None if size is None else check_size(size, block_size)
        ana_group = check_group(ana_group, "ana_group")
        metadata = METADATA_SIZE if integer("protection", protection, 0, 3) else 0
        if metadata and file is not None:
            raise ValueError("a namespace in a file cannot have protection information")
        if (nsid := parent.free_nsid()) is None:
            raise ValueError(f"{parent.nqn} has {MAX_NAMESPACES} namespaces, which is the limit")
        path = None if file is None else Path(file)
        storage = (
            MemoryStorage((size or _DEFAULT_SIZE) // block_size * (block_size + metadata))
            if path is None
            else FileStorage(str(path), size, block_size, _DEFAULT_SIZE)
        )
        form = lba_format(block_size, metadata)
        core = parent.new_namespace(nsid, storage, form, protection, ana_group, path)
        return self._catalog.add_namespace(parent, core, path)

    def remove_namespace(self, namespace: TargetNamespace) -> None:
        """Stop serving a namespace. Connected hosts are told. Its file stays."""
        self._catalog.remove_namespace(self._parent_of(namespace), core_of(namespace))

    def resize_namespace(self, namespace: TargetNamespace, size: int) -> None:
        """Serve `size` bytes of it from now on. Connected hosts are told.

        Memory beyond the new end is lost. A file is extended if need be, but never truncated.
        """
        parent = self._parent_of(namespace)
        blocks = check_size(size, namespace.block_size) // namespace.block_size
        self._catalog.resize_namespace(parent, core_of(namespace), blocks)

    def _parent_of(self, namespace: TargetNamespace) -> Subsystem:
        self._handle.check_open()
        if namespace not in self.namespaces:
            raise ValueError(f"this target has no such namespace: {namespace!r}")
        return self._subsystem(namespace.subsystem)

    def _subsystem(self, nqn: str | None) -> Subsystem:
        self._handle.check_open()
        subsystem = self._catalog.subsystems.get(self.subsystem if nqn is None else nqn)
        if subsystem is None:
            raise ValueError(f"this target has no subsystem {nqn!r}")
        return subsystem

    def _change_discovery(self, change: Callable[[], None]) -> None:
        try:
            change()
        finally:
            insist(self._catalog.announce_discovery)

    # Ports

    @property
    def address(self) -> str:
        """The first port's address: see `TargetPort.address`."""
        return self._ports[0].address

    @address.setter
    def address(self, address: str) -> None:
        core_of(self._ports[0]).address = address

    @property
    def port(self) -> int:
        """The first port's number: as given, or the one that was picked."""
        return self._ports[0].port

    @port.setter
    def port(self, port: int) -> None:
        core_of(self._ports[0]).number = port

    @property
    def ports(self) -> tuple[TargetPort, ...]:
        """Its ports, oldest first, stopped or not."""
        return tuple(self._ports)

    def add_port(self, address: str | None = None, port: int = 0) -> TargetPort:
        """Listen in another place too: by default on a free port of the first address.

        Raises:
            AddressError: the target runs, and that port is in use or has no RDMA device.
        """
        self._handle.check_open()
        added = self._new_port(self.address if address is None else address, port)
        try:
            added.start()
        except RdmaError:
            self._catalog.ports.remove(core_of(added))
            self._ports.remove(added)
            raise
        return added

    def _new_port(self, address: str, port: int) -> TargetPort:
        if len(self._ports) >= MAX_PORTS:
            raise ValueError(f"this target has {MAX_PORTS} ports, which is the limit")
        number = self._ports[-1].id + 1 if self._ports else 1
        added = TargetPort(self._catalog, number, address, port)
        core = core_of(added)
        self._ports += (added,)  # no call, so no signal handler comes between the two
        self._catalog.ports += (core,)
        return added

    def _port_id(self, port: TargetPort | None) -> int | None:
        if port is not None and instance("port", port, TargetPort) not in self._ports:
            raise ValueError(f"this target has no such port: {port!r}")
        return None if port is None else port.id

    # Events and power

    def send_event(
        self,
        event: AsyncEvent | int,
        *,
        subsystem: str | None = None,
        port: TargetPort | None = None,
    ) -> None:
        """Report any event to a subsystem's controllers, whether or not their hosts asked for it.

        Args:
            event: an `AsyncEvent`, or any 32 bits. It waits for a host's next request for one.
            subsystem: may be `DISCOVERY_NQN` too.
            port: only to the controllers there.
        """
        catalog, port_id = self._catalog, self._port_id(port)
        catalog.check_open()
        parent = catalog.discovery if subsystem == DISCOVERY_NQN else self._subsystem(subsystem)
        value = int(event) if isinstance(event, AsyncEvent) else unsigned("event", event, 32)

        def send(controller: Controller) -> None:
            if controller.subsystem is parent and port_id in (None, controller.port.id):
                controller.send_event(value)

        catalog.tell_controllers(send)

    def set_write_cache(self, size: int) -> None:
        """From now on, the last `size` bytes written to each namespace are volatile until flushed.

        That is what `cut_power` loses. `size` is at most 1 GiB, and costs as much memory once used.
        """
        self._handle.check_open()
        insist(self._catalog.set_write_cache, integer("size", size, 0, _LARGEST_CACHE))

    def cut_power(self) -> int:
        """Drop every connection, and lose the write cache and reservations that do not persist.

        The power is back at once. Returns the number of blocks that have lost a write.

        Raises:
            ValueError: `set_write_cache` was never called, so no write could have been lost.
        """
        self._handle.check_open()
        catalog, lost = self._catalog, []
        if catalog.write_cache is None:
            raise ValueError("call set_write_cache before the writes; a size of 0 loses none")

        def cut(server: Server) -> None:
            server.cut_power()
            lost.append(catalog.lose_power())

        return lost[0] if catalog.runner.ask(cut) else catalog.lose_power()

    # Rules

    def reject(
        self,
        status: int | BytesLike,
        *,
        queue_id: int | None = None,
        port: TargetPort | None = None,
        when: Callable[[SeenRequest], object] | None = None,
        skip: int = 0,
        times: int | None = None,
    ) -> Rule:
        """Reject connections with a `CMStatus`, any other 16-bit number, or up to 148 raw bytes.

        The options choose among the requests, as those of `on` do among commands.
        """
        self._handle.check_open()
        if isinstance(status, int):
            data = CMReject(status=CMStatus(unsigned("status", status, 16))).pack()
        else:
            data = check_rejection(status)
        queue_id = None if queue_id is None else unsigned("queue_id", queue_id, 16)
        chosen = None if when is None else check_function("when", when)
        port_id = self._port_id(port)
        rule = RuleCore(
            self._rules,
            self._rules.requests,
            f"reject with {data.hex(' ') or 'no data'}",
            lambda seen: (
                queue_id in (None, seen.request.queue_id) and port_id in (None, seen.port_id)
            ),
            chosen,
            lambda rule, seen, rejections: rejections.append(data),
            *check_counts(skip, times),
            decided=bool,
        )
        return self._rules.add(rule)

    def on(
        self,
        opcode: int | None = None,
        *,
        queue_id: int | None = None,
        port: TargetPort | None = None,
        nsid: int | None = None,
        lba: int | range | None = None,
        when: Callable[[SeenCommand], object] | None = None,
        skip: int = 0,
        times: int | None = None,
    ) -> CommandMatch:
        """Choose commands, for a fault such as `target.on(IOOpcode.READ, times=1).drop()`.

        Args:
            opcode: an `IOOpcode`, an `AdminOpcode` or a `FabricsType`. A bare number is an I/O
                opcode, unless `queue_id` is 0.
            queue_id: a queue; 0 is the admin queue.
            port: one of `ports`.
            nsid: a namespace id.
            lba: a block or a range of blocks, of which the command must cover at least one.
            when: a further test, which runs on the target's thread. Without one, a fault for Get
                Log Page spares the ANA log while the target has only one port.
            skip: let this many matching commands pass first.
            times: act on this many, and then no more.
        """
        self._handle.check_open()
        port_id = self._port_id(port)
        return CommandMatch(
            self._rules, self._catalog, opcode, queue_id, port_id, nsid, lba, when, skip, times
        )

    # Records

    @property
    def requests(self) -> list[SeenRequest]:
        """The latest requests for connections, oldest first."""
        for server in self._servers[:]:
            with server.answering:
                pass
        return list(self._requests)

    @property
    def commands(self) -> list[SeenCommand]:
        """The latest commands of all queues, oldest first, as they stand now."""
        return [decode(entry) for entry in list(self._commands)]

    @property
    def connections(self) -> int:
        """How many connections it has now. Each queue is one."""
        return sum(len(server.links()) for server in self._servers)

    def clear_records(self) -> None:
        """Forget the requests and commands so far."""
        self._requests.clear()
        self._commands.clear()

    def __repr__(self) -> str:
        where = format_address((self.address, self.port))
        return f"<{'closed ' if self.closed else ''}NVMe target on {where}>"

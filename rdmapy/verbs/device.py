"""Finding and opening devices."""

from __future__ import annotations

from collections.abc import Iterator

from rdmapy._base.checks import instance, integer
from rdmapy._base.core import core_of
from rdmapy._base.counters import read_counters
from rdmapy._base.host import explain_no_active_port, explain_no_device
from rdmapy._base.sysfs import SysfsPort
from rdmapy._base.waiting import Exchange, blocking, deadline_after, until
from rdmapy._native import lib
from rdmapy.errors import RdmaUnavailable, TimedOut
from rdmapy.verbs.completion_queue import CompletionQueue
from rdmapy.verbs.context import Context, DeviceLimits, join_context, native_devices
from rdmapy.verbs.domain import ProtectionDomain
from rdmapy.verbs.enums import PortState
from rdmapy.verbs.events import DeviceEvent, EventInbox
from rdmapy.verbs.fabric import Fabric, fabric_of
from rdmapy.verbs.handle import Handle, Resource
from rdmapy.verbs.port import Port, query_attributes, query_port
from rdmapy.verbs.tracker import Trackers


class DeviceCore:
    """One use of a device's context, with the events and completion queues of that use."""

    context: Context

    def __init__(self) -> None:
        self.inbox, self.trackers = EventInbox(), Trackers()
        self.handle = Handle("device", self._leave, None, signal=self.inbox)

    def join(self, context: Context) -> bool:
        self.context = context
        return context.join(self.inbox)

    def _leave(self) -> None:
        if hasattr(self, "context"):
            self.context.leave(self.inbox)

    def active_ports(self) -> Iterator[int]:
        for number in range(1, self.context.port_count + 1):
            with self.handle as context:
                state = query_attributes(context, number).state
            if state == PortState.ACTIVE:
                yield number

    def port(self, number: int | None) -> Port:
        """Without its P_Keys."""
        with self.handle as context:
            return query_port(context, self.choose_port(number), with_pkeys=False)

    def needs_gids(self, port: int) -> bool:
        """Even on InfiniBand, a virtual function can send only with a global header."""
        with self.handle as context:
            return bool(query_attributes(context, port).flags & lib.IBV_QPF_GRH_REQUIRED)

    def fabric(self, port: int | None = None) -> Fabric:
        with self.handle as context:
            return fabric_of(context, self.choose_port(port))

    def choose_port(self, number: int | None) -> int:
        count = self.context.port_count
        if number is None:
            return 1 if count == 1 else next(self.active_ports(), 1)
        return integer("port", number, 1, count, limit=f"the ports of {self.context.name}")


class Device(Resource):
    """An open adapter. Closing it closes what was made through it, and nothing else."""

    def __init__(self, name: str) -> None:
        self._core = core = DeviceCore()
        self._handle, self._inbox = core.handle, core.inbox
        try:
            self._context = context = join_context(name, core.join)
            self._handle.name, self._handle.pointer = f"device {name}", context.handle.pointer
            self._handle.attach((context.handle,))
        except BaseException:
            self._handle.close()
            raise

    @property
    def name(self) -> str:
        """The kernel's name for it, such as "mlx5_0"."""
        return self._context.name

    @property
    def guid(self) -> int:
        """The node GUID."""
        self._handle.check_open()
        return self._context.guid

    @property
    def firmware(self) -> str:
        """The firmware version."""
        self._handle.check_open()
        return self._context.firmware

    @property
    def limits(self) -> DeviceLimits:
        """What it can do."""
        self._handle.check_open()
        return self._context.limits

    @property
    def ports(self) -> tuple[Port, ...]:
        """Every port, as it is now."""
        return tuple(self.port(number) for number in range(1, self._context.port_count + 1))

    def port(self, number: int | None = None) -> Port:
        """A port as it is now. Ports count from 1; the default is the first active one."""
        with self._handle as context:
            return query_port(context, self._core.choose_port(number))

    def counters(self, port: int | None = None) -> dict[str, int]:
        """A port's standard and driver counters, by the kernel's names.

        The default port is the first active one. They count the traffic of every program, and
        those that cannot be read are left out. The kernel repeats a reading of the driver's for
        10 ms, or as long as its `lifespan` file says.
        """
        with self._handle:
            return read_counters(SysfsPort(self.name, self._core.choose_port(port)))

    def create_pd(self) -> ProtectionDomain:
        """A protection domain: its queue pairs can use its memory, and no other."""
        return ProtectionDomain(self)

    def create_cq(self, size: int) -> CompletionQueue:
        """A completion queue with room for `size` requests in flight, over all its queue pairs."""
        return CompletionQueue(self, size)

    @blocking
    def get_event(self, *, timeout: float | None = None) -> Exchange[DeviceEvent]:
        """The next event about the device, its ports, or something made through this object.

        The latest 1024 are kept.

        Raises:
            TimedOut: there was none.
        """
        events, deadline = self._inbox.events, deadline_after(timeout)
        while (yield from until(lambda: events or self.closed, self._inbox, deadline)):
            self._handle.check_open()
            if events:  # no call from here on, so neither a thread nor a signal comes between
                event = events[0]
                del events[0]
                return event
        raise TimedOut(f"{self.name} raised no event in time")


def list_devices() -> list[str]:
    """The names of this host's RDMA devices, sorted."""
    with native_devices() as devices:
        return sorted(devices)


def open_device(name: str | None = None) -> Device:
    """Open the device `name`, or else the first that has an active port.

    Raises:
        RdmaUnavailable: there is no such device, or it cannot be used. The message says why.
    """
    if name is not None:
        return Device(instance("name", name, str))
    names, problem = list_devices(), None
    for candidate in names:
        try:
            device = Device(candidate)
        except RdmaUnavailable as error:
            problem = problem or error  # a container may have been given only some devices
            continue
        if any(core_of(device).active_ports()):
            return device
        device.close()
    if not names:
        raise RdmaUnavailable(explain_no_device())
    raise problem or RdmaUnavailable(explain_no_active_port(names))

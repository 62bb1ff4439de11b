"""The steps of a controller's life, which the test layer offers one at a time."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable

from rdmapy._base.checks import unsigned
from rdmapy._base.waiting import Exchange, pause
from rdmapy.errors import ProtocolError, TimedOut
from rdmapy.nvme.host.errors import CommandError
from rdmapy.nvme.host.queue_core import QueueCore
from rdmapy.nvme.transport.capsule import Capsule
from rdmapy.nvme.wire import properties
from rdmapy.nvme.wire.connect import ConnectCommand, ConnectData, needs_authentication
from rdmapy.nvme.wire.properties import Capabilities, Configuration, ControllerStatus, Property

_NVM_COMMAND_SET, _IO_COMMAND_SETS, _ADMIN_ONLY = 1 << 0, 1 << 6, 1 << 7  # bits of CAP.CSS
_SHUTDOWN_SHIFT = 14
_FIRST_POLL, _LONGEST_POLL = 0.002, 0.1
_SHORTEST_READY_TIMEOUT = 0.5


def connect(
    core: QueueCore, command: ConnectCommand, data: ConnectData, deadline: float
) -> Exchange[int]:
    """Returns dwords 0 and 1 of the answer."""
    capsule = Capsule.of(command.to_command(), 0, data.SIZE, memoryview(data.pack()))
    try:
        result = yield from core.ask(capsule, deadline)
    except CommandError as error:
        if error.field == "host_nqn":  # which the caller may never have seen
            error.args = (f"{error}\nThe host NQN was {data.host_nqn!r}.",)
        raise
    core.names, core.authentication_demanded = data, needs_authentication(result)
    return result


def get_property(
    core: QueueCore, offset: int, deadline: float, size: int | None = None
) -> Exchange[int]:
    result = yield from core.ask(properties.get_property(offset, size=size), deadline)
    return result % (1 << 8 * (size or properties.property_size(offset)))


def set_property(
    core: QueueCore, offset: int, value: int, deadline: float, size: int | None = None
) -> Exchange[None]:
    yield from core.execute(properties.set_property(offset, value, size=size), deadline)


def enable(
    core: QueueCore, deadline: float, configuration: int | None = None
) -> Exchange[Capabilities]:
    value = yield from get_property(core, Property.CAPABILITIES, deadline)
    capabilities = Capabilities.from_int(value)
    if configuration is None:
        configuration = int(_configuration_for(capabilities))
    configuration = unsigned("configuration", configuration, 32)
    seconds = capabilities.ready_timeout
    if capabilities.crms:  # CAP.TO ends at 127.5 s. Some controllers get CRTO wrong, or lack it.
        with contextlib.suppress(CommandError):
            value = yield from get_property(core, Property.READY_TIMEOUTS, deadline)
            timeouts = properties.ReadyTimeouts.from_int(value)
            early = Configuration.from_int(configuration).ready_without_media
            seconds = max(seconds, (timeouts.without_media if early else timeouts.with_media) / 2)
    yield from set_property(core, Property.CONFIGURATION, configuration, deadline)
    limit = min(deadline, _ready_deadline(seconds))
    status = yield from _poll(core, lambda s: s.ready or s.fatal, "become ready", limit, deadline)
    if status.fatal:
        raise ProtocolError(
            f"the controller at {core.session.name} reports a fatal status "
            f"(CSTS {int(status):#x}) after CC was set to {configuration:#x}"
        )
    return capabilities


def disable(core: QueueCore, capabilities: Capabilities, deadline: float) -> Exchange[None]:
    current = yield from get_property(core, Property.CONFIGURATION, deadline)
    yield from set_property(core, Property.CONFIGURATION, current & ~1, deadline)
    limit = min(deadline, _ready_deadline(capabilities.ready_timeout))
    yield from _poll(core, lambda status: not status.ready, "stop", limit, deadline)


def shut_down(core: QueueCore, capabilities: Capabilities, deadline: float) -> Exchange[None]:
    value = int(_configuration_for(capabilities)) | properties.SHUTDOWN_NORMAL << _SHUTDOWN_SHIFT
    yield from set_property(core, Property.CONFIGURATION, value, deadline)

    def is_down(status: ControllerStatus) -> bool:
        return status.shutdown == properties.SHUTDOWN_COMPLETE or status.fatal

    yield from _poll(core, is_down, "shut down", deadline, deadline)


def _configuration_for(capabilities: Capabilities) -> Configuration:
    offered = capabilities.css
    if offered & _IO_COMMAND_SETS:
        command_set = 6
    else:
        command_set = 7 if offered & _ADMIN_ONLY and not offered & _NVM_COMMAND_SET else 0
    return Configuration(enable=True, command_set=command_set, page_shift=capabilities.mpsmin)


def _ready_deadline(seconds: float) -> float:
    return time.monotonic() + max(seconds, _SHORTEST_READY_TIMEOUT)


def _poll(
    core: QueueCore,
    reached: Callable[[ControllerStatus], bool],
    goal: str,
    limit: float,
    deadline: float,
) -> Exchange[ControllerStatus]:
    """Read CSTS until `limit`. Each read may itself take until `deadline`."""
    interval = _FIRST_POLL
    while True:
        value = yield from get_property(core, Property.STATUS, deadline)
        if reached(status := ControllerStatus.from_int(value)):
            return status
        if time.monotonic() + interval >= limit:
            raise TimedOut(
                f"the controller at {core.session.name} did not {goal} in time: CSTS is {value:#x}"
            )
        yield from pause(time.monotonic() + interval)
        interval = min(2 * interval, _LONGEST_POLL)

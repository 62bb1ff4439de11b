"""Awaiting work, completion queues and events."""

from __future__ import annotations

from typing import TypeVar, overload

from rdmapy._base.waiting import exchange_of
from rdmapy.aio.driver import drive
from rdmapy.cm.channel import CMChannel
from rdmapy.cm.events import CMEvent
from rdmapy.verbs.completion_queue import CompletionQueue
from rdmapy.verbs.device import Device
from rdmapy.verbs.events import DeviceEvent
from rdmapy.verbs.work import Work

_W = TypeVar("_W", bound=Work)


@overload
async def wait(target: _W, /, *, timeout: float | None = None) -> _W: ...
@overload
async def wait(target: CompletionQueue, /, *, timeout: float | None = None) -> list[Work]: ...
async def wait(
    target: Work | CompletionQueue, /, *, timeout: float | None = None
) -> Work | list[Work]:
    """`target.wait()` for work, a batch or a completion queue.

    After a cancellation the work is still in flight and holds its buffers; wait for it again.
    """
    if isinstance(target, Work):
        return await drive(exchange_of(Work.wait)(target, timeout=timeout))
    if isinstance(target, CompletionQueue):
        return await drive(exchange_of(CompletionQueue.wait)(target, timeout=timeout))
    raise TypeError(f"expected Work or a CompletionQueue, not {type(target).__name__}")


@overload
async def get_event(source: Device, /, *, timeout: float | None = None) -> DeviceEvent: ...
@overload
async def get_event(source: CMChannel, /, *, timeout: float | None = None) -> CMEvent: ...
async def get_event(
    source: Device | CMChannel, /, *, timeout: float | None = None
) -> DeviceEvent | CMEvent:
    """`source.get_event()` for a device or a CM channel."""
    if isinstance(source, Device):
        return await drive(exchange_of(Device.get_event)(source, timeout=timeout))
    if isinstance(source, CMChannel):
        return await drive(exchange_of(CMChannel.get_event)(source, timeout=timeout))
    raise TypeError(f"expected a Device or a CMChannel, not {type(source).__name__}")

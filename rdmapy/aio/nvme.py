"""`rdmapy.nvme` with `await`: the same calls, arguments and errors. Cancelling is like a timeout.

Records, constants and errors are those of `rdmapy.nvme`.
"""

from __future__ import annotations

from rdmapy._base.core import core_of
from rdmapy._base.waiting import exchange_of
from rdmapy.aio.driver import drive
from rdmapy.aio.face import (
    ClosableFace,
    Face,
    awaited,
    awaited_as,
    awaited_function,
    awaited_function_as,
    called,
    called_as,
    opening,
    shared,
)
from rdmapy.nvme.host import (
    connecting,
    controller,
    discovery,
    namespace,
    queue,
    request,
    reservations,
)
from rdmapy.nvme.host.request import DEFAULT_TIMEOUT
from rdmapy.nvme.multipath import multipath
from rdmapy.nvme.multipath.namespace import MultipathNamespace as _Namespace
from rdmapy.nvme.multipath.path import ControllerPath as _Path
from rdmapy.nvme.multipath.request import MultipathRequest as _Request
from rdmapy.nvme.wire.hiding import hiding_secrets

__all__ = [
    "Controller",
    "ControllerPath",
    "Multipath",
    "MultipathNamespace",
    "MultipathRequest",
    "Namespace",
    "Queue",
    "Request",
    "Reservations",
    "connect",
    "connect_paths",
    "discover",
    "open_queue",
]


class Request(Face[request.Request]):
    """`rdmapy.nvme.Request` with `await`."""

    command = shared(request.Request.command)
    queue_id = shared(request.Request.queue_id)
    done = shared(request.Request.done)
    completion = shared(request.Request.completion)
    status = shared(request.Request.status)
    result = shared(request.Request.result)
    data = shared(request.Request.data)

    async def wait(self, *, check: bool = True, timeout: float | None = DEFAULT_TIMEOUT) -> Request:
        """Wait for the answer. If this is cancelled, the command is still outstanding."""
        await drive(exchange_of(request.Request.wait)(self._core, check=check, timeout=timeout))
        return self


class Queue(ClosableFace[queue.Queue]):
    """`rdmapy.nvme.Queue` with `await`."""

    queue_id = shared(queue.Queue.queue_id)
    depth = shared(queue.Queue.depth)
    outstanding = shared(queue.Queue.outstanding)
    connected = shared(queue.Queue.connected)
    reply = shared(queue.Queue.reply)
    authentication_demanded = shared(queue.Queue.authentication_demanded)
    pd = shared(queue.Queue.pd)
    history = shared(queue.Queue.history)

    submit = called_as(Request, queue.Queue.submit)
    submit_capsule = called_as(Request, queue.Queue.submit_capsule)
    execute = awaited_as(Request, queue.Queue.execute)
    connect = awaited(queue.Queue.connect)
    authenticate = hiding_secrets(awaited(queue.Queue.authenticate))
    enable = awaited(queue.Queue.enable)
    get_property = awaited(queue.Queue.get_property)
    set_property = awaited(queue.Queue.set_property)


class Reservations(Face[reservations.Reservations]):
    """`rdmapy.nvme.Reservations` with `await`."""

    register = awaited(reservations.Reservations.register)
    replace = awaited(reservations.Reservations.replace)
    unregister = awaited(reservations.Reservations.unregister)
    acquire = awaited(reservations.Reservations.acquire)
    release = awaited(reservations.Reservations.release)
    preempt = awaited(reservations.Reservations.preempt)
    clear = awaited(reservations.Reservations.clear)
    report = awaited(reservations.Reservations.report)
    notifications = awaited(reservations.Reservations.notifications)


class Namespace(Face[namespace.Namespace]):
    """`rdmapy.nvme.Namespace` with `await`. Tasks beyond the queue's depth wait for their turn."""

    nsid = shared(namespace.Namespace.nsid)
    block_size = shared(namespace.Namespace.block_size)
    blocks = shared(namespace.Namespace.blocks)
    info = shared(namespace.Namespace.info)

    @property
    def reservations(self) -> Reservations:
        """The calls that register this host, and reserve the namespace."""
        return Reservations(self._core.reservations)

    descriptors = awaited(namespace.Namespace.descriptors)
    read = awaited(namespace.Namespace.read)
    read_into = awaited(namespace.Namespace.read_into)
    write = awaited(namespace.Namespace.write)
    compare = awaited(namespace.Namespace.compare)
    flush = awaited(namespace.Namespace.flush)
    write_zeroes = awaited(namespace.Namespace.write_zeroes)
    compare_and_write = awaited(namespace.Namespace.compare_and_write)
    verify_blocks = awaited(namespace.Namespace.verify_blocks)
    copy = awaited(namespace.Namespace.copy)
    deallocate = awaited(namespace.Namespace.deallocate)
    submit_read = called_as(Request, namespace.Namespace.submit_read)
    submit_read_into = called_as(Request, namespace.Namespace.submit_read_into)
    submit_write = called_as(Request, namespace.Namespace.submit_write)
    run_load = awaited(namespace.Namespace.run_load)
    verify = awaited(namespace.Namespace.verify)


class Controller(ClosableFace[controller.Controller]):
    """`rdmapy.nvme.Controller` with `await`. `async with` ends in `aclose`."""

    connected = shared(controller.Controller.connected)
    info = shared(controller.Controller.info)
    max_transfer = shared(controller.Controller.max_transfer)
    keep_alive = shared(controller.Controller.keep_alive)
    host_nqn = shared(controller.Controller.host_nqn)
    authentication = shared(controller.Controller.authentication)
    pd = shared(controller.Controller.pd)

    @property
    def admin(self) -> Queue:
        """The admin queue, for raw commands and properties. A reconnect replaces it."""
        return Queue(self._core.admin)

    @property
    def io_queues(self) -> tuple[Queue, ...]:
        """The I/O queues that the controller granted, from id 1. A reconnect replaces them."""
        return tuple(map(Queue, self._core.io_queues))

    namespace = awaited_as(Namespace, controller.Controller.namespace)
    namespace_ids = awaited(controller.Controller.namespace_ids)
    create_namespace = awaited(controller.Controller.create_namespace)
    attach_namespace = awaited(controller.Controller.attach_namespace)
    detach_namespace = awaited(controller.Controller.detach_namespace)
    delete_namespace = awaited(controller.Controller.delete_namespace)
    format_namespace = awaited(controller.Controller.format_namespace)
    log_page = awaited(controller.Controller.log_page)
    error_log = awaited(controller.Controller.error_log)
    smart_log = awaited(controller.Controller.smart_log)
    ana_log = awaited(controller.Controller.ana_log)
    effects_log = awaited(controller.Controller.effects_log)
    firmware_log = awaited(controller.Controller.firmware_log)
    changed_namespaces = awaited(controller.Controller.changed_namespaces)
    discovery_log = awaited(controller.Controller.discovery_log)
    get_feature = awaited(controller.Controller.get_feature)
    set_feature = awaited(controller.Controller.set_feature)
    get_event = awaited(controller.Controller.get_event)
    authenticate = hiding_secrets(awaited(controller.Controller.authenticate))
    pause_keep_alive = called(controller.Controller.pause_keep_alive)
    resume_keep_alive = called(controller.Controller.resume_keep_alive)
    disconnect = called(controller.Controller.disconnect)
    reconnect = awaited(controller.Controller.reconnect)
    reset = awaited(controller.Controller.reset)

    async def abort(self, request: Request, *, timeout: float | None = DEFAULT_TIMEOUT) -> bool:
        """Ask for a command to be aborted, and return whether it was. It is answered either way."""
        inner = core_of(request) if isinstance(request, Request) else request
        abort = exchange_of(controller.Controller.abort)
        return await drive(abort(self._core, inner, timeout=timeout))

    async def aclose(self) -> None:
        """Shut the controller down, and close it."""
        await drive(exchange_of(controller.Controller.close)(self._core))

    def close(self) -> None:
        """Close it at once, with no shutdown."""
        core_of(self._core).handle.close()

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


class MultipathRequest(Face[_Request]):
    """`rdmapy.nvme.MultipathRequest` with `await`."""

    command = shared(_Request.command)
    queue_id = shared(_Request.queue_id)
    done = shared(_Request.done)
    completion = shared(_Request.completion)
    status = shared(_Request.status)
    result = shared(_Request.result)
    data = shared(_Request.data)

    async def wait(
        self, *, check: bool = True, timeout: float | None = DEFAULT_TIMEOUT
    ) -> MultipathRequest:
        """Wait for the final answer. If this is cancelled, it may be called again."""
        await drive(exchange_of(_Request.wait)(self._core, check=check, timeout=timeout))
        return self


class ControllerPath(Face[_Path]):
    """`rdmapy.nvme.ControllerPath`, whose controller has `await`."""

    host = shared(_Path.host)
    port = shared(_Path.port)
    connected = shared(_Path.connected)
    ana_state = called(_Path.ana_state)

    @property
    def controller(self) -> Controller | None:
        """Its working controller, for admin commands, or None. Each reconnect brings another."""
        controller = self._core.controller
        return Controller(controller) if controller else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ControllerPath) and core_of(other) is self._core

    def __hash__(self) -> int:
        return hash(self._core)


class MultipathNamespace(Face[_Namespace]):
    """`rdmapy.nvme.MultipathNamespace` with `await`."""

    nsid = shared(_Namespace.nsid)
    block_size = shared(_Namespace.block_size)
    blocks = shared(_Namespace.blocks)
    info = shared(_Namespace.info)

    @property
    def path(self) -> ControllerPath | None:
        """The path that I/O takes now, or None if none is usable."""
        path = self._core.path
        return ControllerPath(path) if path else None

    @property
    def reservations(self) -> Reservations:
        """The calls that register this host, and reserve the namespace."""
        return Reservations(self._core.reservations)

    descriptors = awaited(_Namespace.descriptors)
    read = awaited(_Namespace.read)
    read_into = awaited(_Namespace.read_into)
    write = awaited(_Namespace.write)
    compare = awaited(_Namespace.compare)
    flush = awaited(_Namespace.flush)
    write_zeroes = awaited(_Namespace.write_zeroes)
    compare_and_write = awaited(_Namespace.compare_and_write)
    verify_blocks = awaited(_Namespace.verify_blocks)
    copy = awaited(_Namespace.copy)
    deallocate = awaited(_Namespace.deallocate)
    run_load = awaited(_Namespace.run_load)
    verify = awaited(_Namespace.verify)
    submit_read = called_as(MultipathRequest, _Namespace.submit_read)
    submit_read_into = called_as(MultipathRequest, _Namespace.submit_read_into)
    submit_write = called_as(MultipathRequest, _Namespace.submit_write)


class Multipath(ClosableFace[multipath.Multipath]):
    """`rdmapy.nvme.Multipath` with `await`. `async with` ends in `aclose`."""

    events = shared(multipath.Multipath.events)

    @property
    def paths(self) -> tuple[ControllerPath, ...]:
        """Every path, working or not, in the order in which they were given or discovered."""
        return tuple(map(ControllerPath, self._core.paths))

    @property
    def pinned(self) -> ControllerPath | None:
        """The path that `pin` has chosen."""
        path = self._core.pinned
        return ControllerPath(path) if path else None

    def pin(self, path: ControllerPath | None) -> None:
        """Send I/O by this path alone, and wait for it while it is unusable. None undoes that."""
        self._core.pin(core_of(path) if isinstance(path, ControllerPath) else path)

    namespace = awaited_as(MultipathNamespace, multipath.Multipath.namespace)
    wait_until = awaited(multipath.Multipath.wait_until)

    async def aclose(self) -> None:
        """Stop reconnecting, shut the controllers down, and close them."""
        await drive(exchange_of(multipath.Multipath.close)(self._core))

    def close(self) -> None:
        """Close it at once, with no shutdown."""
        core_of(self._core).handle.close()

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


connect_paths = hiding_secrets(opening(awaited_function_as(Multipath, multipath.connect_paths)))
connect = hiding_secrets(opening(awaited_function_as(Controller, connecting.connect)))
open_queue = opening(awaited_function_as(Queue, queue.open_queue))
discover = hiding_secrets(awaited_function(discovery.discover))

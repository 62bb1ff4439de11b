"""Going through a controller's namespaces, where one may have gone or be of no use to us."""

from __future__ import annotations

from collections.abc import Iterator

from rdmapy._base.core import core_of
from rdmapy.errors import ProtocolError, RdmaError
from rdmapy.nvme.host.controller import Controller
from rdmapy.nvme.host.errors import CommandError
from rdmapy.nvme.host.namespace import Namespace
from rdmapy.nvme.host.request import DEFAULT_TIMEOUT


class NoUsableNamespace(RdmaError):
    """The subsystem shows none, or only such as cannot be used."""


def try_namespaces(
    controller: Controller, timeout: float | None
) -> Iterator[tuple[int, Namespace | Exception]]:
    """Each listed id, with its namespace or the reason why that cannot be had."""
    for nsid in controller.namespace_ids(timeout=timeout):
        try:
            yield nsid, controller.namespace(nsid, timeout=timeout)
        except (ValueError, ProtocolError, CommandError) as error:
            if not core_of(controller.admin).connected:
                raise
            yield nsid, error


def first_usable(controller: Controller, timeout: float | None = DEFAULT_TIMEOUT) -> Namespace:
    first_error = None
    for _, found in try_namespaces(controller, timeout):
        if isinstance(found, Namespace):
            return found
        first_error = first_error or found
    what = "namespace" if first_error is None else f"usable namespace: {first_error}"
    raise NoUsableNamespace(f"the subsystem shows this host no {what}")

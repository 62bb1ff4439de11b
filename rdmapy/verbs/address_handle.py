"""Where datagrams go."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from rdmapy._base.checks import instance, unsigned
from rdmapy._native import address_of, error_number, lib
from rdmapy.errors import AddressError
from rdmapy.verbs.handle import Handle, Resource
from rdmapy.verbs.path import Path, explain_path, path_to_native

if TYPE_CHECKING:
    from rdmapy.verbs.domain import ProtectionDomain


class AddressHandle(Resource):
    """A path that the device has resolved. Sends in flight keep it alive."""

    def __init__(self, pd: ProtectionDomain, path: Path) -> None:
        self._pd = pd
        self._path = instance("path", path, Path)
        with pd._handle as domain, pd._device._handle as context:
            native = path_to_native(path, context, pd._device._choose_port(path.port))
            ah = lib.ibv_create_ah(domain, native)
            if not ah:
                code, action = error_number(-1), f"create an address handle for {path}"
                raise AddressError._from_errno(code, action, explain_path(native, context))
            self._handle = Handle(
                "address handle", ah, lambda: lib.ibv_destroy_ah(ah), (pd._handle,)
            )
        self._address = address_of(ah)

    @property
    def path(self) -> Path:
        """What it was made from."""
        return self._path


@dataclasses.dataclass(frozen=True)
class Destination:
    """A UD queue pair at the end of an address handle. Multicast has the number 0xFFFFFF."""

    address_handle: AddressHandle
    qp_number: int
    qkey: int

    def __post_init__(self) -> None:
        instance("address_handle", self.address_handle, AddressHandle)
        unsigned("qp_number", self.qp_number, 24)
        unsigned("qkey", self.qkey, 32)

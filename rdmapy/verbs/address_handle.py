"""Where datagrams go."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

from rdmapy._base.checks import instance, unsigned
from rdmapy._base.core import core_of
from rdmapy._base.host import errno_error
from rdmapy._native import address_of, error_number, lib
from rdmapy.errors import AddressError
from rdmapy.verbs.handle import Handle, Resource
from rdmapy.verbs.path import Path, explain_path, path_to_native

if TYPE_CHECKING:
    from rdmapy.verbs.domain import ProtectionDomain


class NativeAddress(NamedTuple):
    address: int  # of the struct ibv_ah


class AddressHandle(Resource):
    """A path that the device has resolved. Sends in flight keep it alive."""

    def __init__(self, pd: ProtectionDomain, path: Path) -> None:
        self._pd = pd
        self._path = instance("path", path, Path)
        domain = core_of(pd)
        with domain.handle, domain.device.handle as context:
            native = path_to_native(path, context, domain.device.choose_port(path.port))
            self._handle = handle = Handle("address handle", None, (domain.handle,))
            arguments = (domain.handle.pointer, native)
            if not (ah := handle.try_create(lib.ibv_create_ah, arguments, lib.ibv_destroy_ah)):
                code, action = error_number(-1), f"create an address handle for {path}"
                handle.close()
                raise errno_error(AddressError, code, action, explain_path(native, context))
        self._core = NativeAddress(address_of(ah))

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

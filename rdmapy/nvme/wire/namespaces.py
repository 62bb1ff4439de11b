"""The lists that Identify returns: a controller's namespaces, and a namespace's identifiers."""

from __future__ import annotations

import dataclasses
import itertools
import struct
from collections.abc import Iterable, Iterator
from uuid import UUID

from rdmapy.errors import FormatError, ProtocolError
from rdmapy.nvme.wire.command import checked
from rdmapy.nvme.wire.opcodes import ALL_NAMESPACES

NAMESPACES_PER_LIST = 1024

_LIST = struct.Struct(f"<{NAMESPACES_PER_LIST}I")
_DESCRIPTOR = struct.Struct("<BB2x")
_EUI64, _NGUID, _UUID, _COMMAND_SET = 1, 2, 3, 4
_LENGTHS = {_EUI64: 8, _NGUID: 16, _UUID: 16, _COMMAND_SET: 1}


def pack_namespace_list(nsids: Iterable[int], *, after: int = 0) -> bytes:
    """The first 1024 of `nsids` above `after`."""
    listed = sorted({checked("nsid", nsid, 1, ALL_NAMESPACES) for nsid in nsids})
    listed = [nsid for nsid in listed if nsid > after][:NAMESPACES_PER_LIST]
    return _LIST.pack(*listed, *[0] * (NAMESPACES_PER_LIST - len(listed)))


def unpack_namespace_list(data: bytes | bytearray | memoryview, *, after: int = 0) -> list[int]:
    """The active namespaces above `after`. If there are 1024, more may follow the last.

    Raises:
        ProtocolError: the ids do not rise, so that asking for the rest might never end.
    """
    _check_size("a namespace list", data)
    nsids: list[int] = list(itertools.takewhile(bool, _LIST.unpack_from(data)))
    for previous, nsid in itertools.pairwise([after, *nsids]):
        if not previous < nsid < ALL_NAMESPACES:
            raise ProtocolError(f"the list of active namespaces has id {nsid} after {previous}")
    return nsids


def pack_changed_namespaces(nsids: Iterable[int]) -> bytes:
    """The log of changed namespaces, which only says so if there are more than it holds."""
    changed = set(nsids)
    return pack_namespace_list(changed if len(changed) <= NAMESPACES_PER_LIST else [ALL_NAMESPACES])


def unpack_changed_namespaces(data: bytes | bytearray | memoryview) -> list[int] | None:
    """The namespaces in that log, or None for more than 1024. Linux does not sort them."""
    _check_size("the log of changed namespaces", data)
    nsids = set(itertools.takewhile(bool, _LIST.unpack_from(data)))
    return None if ALL_NAMESPACES in nsids else sorted(nsids)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NamespaceDescriptors:
    """The identifiers of a namespace, each None unless the controller reports it.

    Attributes:
        command_set: 0 for NVM, 1 for key-value, 2 for zoned.
        raw: the bytes as they arrived, with any descriptors of other types.
    """

    eui64: bytes | None = None
    nguid: bytes | None = None
    uuid: UUID | None = None
    command_set: int | None = None
    raw: bytes = dataclasses.field(default=b"", repr=False, compare=False)

    def pack(self) -> bytes:
        """The 4096 bytes of the wire form."""
        values = {
            _EUI64: self.eui64,
            _NGUID: self.nguid,
            _UUID: None if self.uuid is None else self.uuid.bytes,
            _COMMAND_SET: None if self.command_set is None else bytes([self.command_set]),
        }
        packed = b""
        for kind, value in values.items():
            if value is None:
                continue
            if len(value) != _LENGTHS[kind]:
                raise ValueError(_wrong_length(kind, len(value)))
            packed += _DESCRIPTOR.pack(kind, len(value)) + value
        return packed.ljust(_LIST.size, b"\0")

    @classmethod
    def unpack(cls, data: bytes | bytearray | memoryview) -> NamespaceDescriptors:
        """Read the 4096 bytes of the wire form.

        Raises:
            ProtocolError: a descriptor has the wrong length for its type, or runs off the end.
        """
        _check_size("a list of namespace descriptors", data)
        raw = bytes(data[: _LIST.size])
        found = dict(_descriptors(raw))
        return cls(
            eui64=found.get(_EUI64),
            nguid=found.get(_NGUID),
            uuid=UUID(bytes=found[_UUID]) if _UUID in found else None,
            command_set=found[_COMMAND_SET][0] if _COMMAND_SET in found else None,
            raw=raw,
        )


def _descriptors(raw: bytes) -> Iterator[tuple[int, bytes]]:
    end = 0
    while (start := end + _DESCRIPTOR.size) <= len(raw):
        kind, length = _DESCRIPTOR.unpack_from(raw, end)
        if not length:
            return
        if length != _LENGTHS.get(kind, length):
            raise ProtocolError(_wrong_length(kind, length))
        if (end := start + length) > len(raw):
            raise ProtocolError(f"a namespace descriptor of type {kind} runs past the list's end")
        yield kind, raw[start:end]


def _wrong_length(kind: int, length: int) -> str:
    return f"a namespace descriptor of type {kind} has {length} bytes, not {_LENGTHS[kind]}"


def _check_size(what: str, data: bytes | bytearray | memoryview) -> None:
    if len(data) < _LIST.size:
        raise FormatError(f"{what} needs {_LIST.size} bytes, but got {len(data)}")

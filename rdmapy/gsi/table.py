"""The rules of a P_Key table: which entries count, and which one a value stands for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from rdmapy._base.checks import unsigned
from rdmapy.errors import RdmaError

FULL_MEMBER = 0x8000
PARTITION_BITS = 0x7FFF
DEFAULT_PARTITION = 0x7FFF
_LONGEST_TABLE = 1 << 16


class UnknownPKey(RdmaError, LookupError):
    """The port has no queue pair for a P_Key or an index.

    Attributes:
        pkey: the value that was asked for, if any.
        pkey_index: the index that was asked for, if any.
        table: the valid entries of the port's table, by index.
    """

    def __init__(
        self, message: str, *, pkey: int | None, pkey_index: int | None, table: Mapping[int, int]
    ) -> None:
        super().__init__(message)
        self.pkey = pkey
        self.pkey_index = pkey_index
        self.table = dict(table)


def valid_entries(table: Iterable[int]) -> dict[int, int]:
    """The P_Keys that name a partition, by index."""
    if not isinstance(table, Iterable) or isinstance(table, Mapping | set | frozenset):
        raise TypeError(f"a P_Key table is a sequence of integers, not {type(table).__name__}")
    entries = {}
    for index, value in enumerate(table):
        if index == _LONGEST_TABLE:
            raise ValueError(f"a P_Key table has at most {_LONGEST_TABLE} entries")
        if (pkey := unsigned(f"entry {index} of the P_Key table", value, 16)) & PARTITION_BITS:
            entries[index] = pkey
    return entries


def preferred_indexes(entries: Mapping[int, int]) -> dict[int, int]:
    """For each partition, the index to send by: its first full entry, or else its first."""
    best: dict[int, int] = {}
    for index in sorted(entries, key=lambda index: (not entries[index] & FULL_MEMBER, index)):
        best.setdefault(entries[index] & PARTITION_BITS, index)
    return best


def unknown_pkey(
    port: str,
    pkey: int | None,
    pkey_index: int | None,
    entries: Mapping[int, int],
    failures: Mapping[int, RdmaError],
) -> UnknownPKey:
    if pkey is not None:
        wanted = f"P_Key {pkey:#06x}"
        meant = [index for index, value in entries.items() if not (value ^ pkey) & PARTITION_BITS]
    elif pkey_index is not None:
        wanted, meant = f"P_Key index {pkey_index}", [pkey_index]
    else:
        wanted, meant = "any P_Key", list(entries)
    listed = ", ".join(f"{value:#06x} (index {index})" for index, value in entries.items())
    advice = next(
        (f"Its queue pair failed: {failures[index]}" for index in meant if index in failures),
        "On InfiniBand the subnet manager fills that table; RoCE has only 0xffff.",
    )
    return UnknownPKey(
        f"{port} has no queue pair for {wanted}. Its table holds: {listed or 'nothing'}.\n{advice}",
        pkey=pkey,
        pkey_index=pkey_index,
        table=entries,
    )

"""Reads /etc/nvme/hostnqn and hostid, which hold one value each, as editors save them."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from rdmapy.errors import FormatError

_T = TypeVar("_T")

MAX_FILE_SIZE = 64 << 10

_QUOTES = "\"'`\u2018\u2019\u201c\u201d"
_DOUBTS = {
    "#": "has a comment after the value; move that to a line of its own",
    r"^[^.:=]*=": "has a key before the value; keep only the value",
    f"[{_QUOTES}]": "has quotes; remove them",
    r"[\s,;]": "has a space, comma or semicolon; keep only the value, and start comments with #",
}


def read_value(path: Path, parse: Callable[[str], _T]) -> _T | None:
    """What `parse` makes of the file's value. None if the file is missing or holds none.

    Raises:
        FormatError: it is not clear what the value is, or `parse` raised ValueError.
        OSError: the file is there, but could not be read.
    """
    value, first = None, 0
    for number, line in _lines(path):
        try:
            for pattern, doubt in _DOUBTS.items():
                if re.search(pattern, line):
                    raise ValueError(f"{line[:80]!r} {doubt}")
            parsed = parse(line)
            if first and parsed != value:
                raise ValueError(f"line {first} has another value; keep only one")
        except ValueError as error:
            raise FormatError(f"{path}: line {number}: {error}") from None
        value, first = parsed, first or number
    return value


def mentions(path: Path, value: str) -> bool:
    """Whether the file has `value` outside its comments, whatever stands around it."""
    around = rf"[\s,;#={_QUOTES}]"
    pattern = f"(^|{around}){re.escape(value)}($|{around})"
    return any(re.search(pattern, line) for _, line in _lines(path))


def _lines(path: Path) -> list[tuple[int, str]]:
    """Those that are neither blank nor comments, with their numbers."""
    try:
        # A named pipe would otherwise keep us waiting for a writer.
        with open(path, "rb", opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK)) as file:
            data = file.read(MAX_FILE_SIZE + 1) or b""
    except (FileNotFoundError, NotADirectoryError):
        return []
    return lines_in(path, data)


def lines_in(path: Path, data: bytes) -> list[tuple[int, str]]:
    """As `_lines`, for what has been read from `path`. Its errors quote nothing."""
    if len(data) > MAX_FILE_SIZE:
        raise FormatError(f"{path}: it has more than {MAX_FILE_SIZE} bytes; keep only one value")
    try:
        text = data.decode().removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise FormatError(f"{path}: line {number}: it is not UTF-8; save it as that") from None
    if "\0" in text:
        number = text.count("\n", 0, text.index("\0")) + 1
        raise FormatError(f"{path}: line {number}: it has a zero byte; save it as UTF-8 text")
    lines = enumerate(map(str.strip, text.splitlines()), 1)
    return [(number, line) for number, line in lines if line and not line.startswith("#")]

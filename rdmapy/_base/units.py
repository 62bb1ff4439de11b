"""Sizes, times and shares as a person types them, for the command line and for pytest's options."""

from __future__ import annotations

import math
import re

_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}


def integer(text: str) -> int:
    """From such as `10`, `010` or `0xA`, which are all the same."""
    try:
        return int(text, 0 if re.search("0[xob]", text.lower()) else 10)
    except ValueError:
        raise ValueError("not a whole number, such as 10 or 0xA") from None


def size(text: str) -> int:
    """Bytes, from such as `4096`, `0x1000`, `4K`, `4kB` or `4KiB`, which are all the same."""
    return _size(text, "B", "bytes")


def mebibytes(text: str) -> int:
    """A size in MiB, which is also what a bare number means."""
    whole, rest = divmod(_size(text, "M", "MiB"), 1 << 20)
    if rest:
        raise ValueError("not a whole number of MiB")
    return whole


def seconds(text: str) -> float:
    """From such as `5`, `5s`, `0.5ms` or `1m`."""
    return _number(text, _SECONDS, "a number of seconds")


def share(text: str) -> float:
    """From such as `0.01` or `1%`."""
    return _number(text, {"%": 0.01}, "a number")


def _size(text: str, bare: str, what: str) -> int:
    if re.fullmatch(r"0X[0-9A-F]+", text.upper()):
        text = str(int(text, 16))
    found = re.fullmatch(r"\s*\+?(\d+(?:_\d+)*)\s*([KMGT](?:I?B)?|B)?", text.upper())
    if not found:
        raise ValueError(f"not a number of {what}, bare or with K, M, G or T")
    return int(found[1]) << 10 * "BKMGT".index((found[2] or bare)[0])


def _number(text: str, units: dict[str, float], what: str) -> float:
    unit = next((unit for unit in units if text.endswith(unit)), "")
    try:
        number = float(text.removesuffix(unit))
    except ValueError:
        number = math.nan
    if math.isnan(number):
        raise ValueError(f"not {what}, bare or with {', '.join(units)}")
    return number * units.get(unit, 1)

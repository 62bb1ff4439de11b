"""Fetches a distribution kernel with apt, needing no root and installing nothing."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from pathlib import Path

from rdmapy.errors import RdmaUnavailable
from rdmapy.lab.host import find_program, output_of

_ADVICE = (
    "Name a kernel that has Soft-RoCE instead, as a .deb or a vmlinuz file: "
    "RDMAPY_LAB_KERNEL=/boot/vmlinuz-$(uname -r)"
)


def download_kernel(series: str, folder: Path, progress: Callable[[str], None]) -> Path:
    """Put the newest package of Linux `series` in `folder`."""
    if not find_program("apt-get"):
        raise RdmaUnavailable(
            f"The lab fetches Linux {series} with apt, which is not here.\n{_ADVICE}"
        )
    with contextlib.suppress(RdmaUnavailable):
        return _download(series, folder, [], progress)

    # The system's package lists are stale or, in a container, absent. Only root may renew them.
    progress("reading the package lists")
    (folder / "lists" / "partial").mkdir(parents=True)
    options = ["-o", f"Dir::State::Lists={folder / 'lists'}", "-o", f"Dir::Cache={folder}"]
    with contextlib.suppress(RdmaUnavailable):  # an unrelated source may be the one that failed
        output_of("apt-get", *options, "-qq", "update")
    return _download(series, folder, options, progress)


def newest_package(series: str, names: list[str]) -> str | None:
    """The plain flavour only: the cloud one lacks Soft-RoCE."""
    plain = re.compile(rf"linux-image-{re.escape(series)}\.\d+(\+[\w.+]+)?(-\d+)?-amd64")
    return max(
        filter(plain.fullmatch, names),
        key=lambda name: [int(number) for number in re.findall(r"\d+", name)],
        default=None,
    )


def _download(
    series: str, folder: Path, options: list[str], progress: Callable[[str], None]
) -> Path:
    names = output_of("apt-cache", *options, "pkgnames", f"linux-image-{series}.").split()
    package = newest_package(series, names)
    if package is None:
        raise RdmaUnavailable(f"apt offers no Debian package of Linux {series} here.\n{_ADVICE}")
    progress(f"downloading {package}")
    output_of("apt-get", *options, "-qq", "download", package, cwd=folder)
    return next(folder.glob("*.deb"))

"""Builds Soft-iWARP, which Debian's kernels leave out, from Debian's source and headers."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rdmapy.errors import RdmaUnavailable
from rdmapy.lab import apt
from rdmapy.lab.host import find_program, output_of

_DRIVER = "drivers/infiniband/sw/siw"
_TOOLS = {"make": "make", "xz": "xz-utils", "gcc": "gcc"}  # program: Debian's package


def build_module(release: str, target: Path, progress: apt.Progress, *, backports: bool) -> None:
    """Write siw.ko for the Debian kernel `release` to `target`."""
    _require(_TOOLS, release)
    # Not in the cache, whose path may hold a space: the kernel's makefiles cannot bear one.
    with tempfile.TemporaryDirectory(prefix="rdmapy-siw-") as name:
        scratch = Path(name)
        archive = apt.Archive(scratch, progress, backports=backports)
        headers, source = _download(release, archive)
        progress("building Soft-iWARP")
        with ThreadPoolExecutor(1) as thread:
            unpacking = thread.submit(_unpack_driver, source, scratch)
            for package in headers:
                output_of("dpkg-deb", "--extract", package, scratch)
            driver = unpacking.result()
        output_of(
            "make",
            f"--jobs={len(os.sched_getaffinity(0))}",
            f"--directory={next(scratch.glob('usr/src/linux-headers-*-common'))}",
            f"O={scratch}/usr/src/linux-headers-{release}",
            f"M={driver}",
            "CONFIG_RDMA_SIW=m",
            # Debugging information takes time, and its BTF form a further tool.
            *("CONFIG_DEBUG_INFO=", "CONFIG_DEBUG_INFO_BTF_MODULES="),
            "modules",
        )
        shutil.copyfile(driver / "siw.ko", target)


def _download(release: str, archive: apt.Archive) -> tuple[list[Path], Path]:
    """The packages of the headers and their build tools, and that of the source."""

    def fetch(package: str) -> Path:
        try:
            return archive.attempt(lambda: archive.download(package))
        except RdmaUnavailable as error:
            raise RdmaUnavailable(
                f"Linux {release} has no Soft-iWARP, and what builds it could not be fetched.\n"
                f"{error}\nIf Debian has replaced that kernel, delete the lab's cache."
            ) from None

    headers = fetch(f"linux-headers-{release}")
    compilers = re.findall(r"\bgcc-\d+", apt.field_of(headers, "Depends"))
    _require({name: name for name in compilers}, release)
    parts = apt.with_dependencies(headers, ("headers", "kbuild", "base"), fetch)

    # The very version, or else the newest: inner interfaces seldom change within a series.
    source = "linux-source-" + ".".join(re.findall(r"\d+", release)[:2])
    version = apt.field_of(headers, "Version")
    if version in archive.attempt(lambda: archive.versions(source)):
        source += f"={version}"
    return list(parts.values()), fetch(source)


def _require(tools: dict[str, str], release: str) -> None:
    if missing := [package for program, package in tools.items() if not find_program(program)]:
        raise RdmaUnavailable(
            f"Building Soft-iWARP for Linux {release} needs packages that are not installed: "
            f"{' '.join(missing)}.\n"
            "Install them with apt or, if it does not offer them, choose an older kernel."
        )


def _unpack_driver(package: Path, scratch: Path) -> Path:
    name = apt.field_of(package, "Package")
    output_of("dpkg-deb", "--extract", package, scratch / "source")
    # The tree is over a gigabyte, so tar stops once it is past the driver, and that ends xz.
    xz = ["xz", "--decompress", "--stdout", "--threads=0", f"source/usr/src/{name}.tar.xz"]
    with subprocess.Popen(xz, cwd=scratch, stdout=subprocess.PIPE) as tree:
        wanted = f"{name}/{_DRIVER}"
        output_of("tar", "--extract", "--occurrence", wanted, cwd=scratch, stdin=tree.stdout)
    return scratch / wanted

"""Fetches a distribution's kernel packages with apt, needing no root and installing nothing."""

from __future__ import annotations

import contextlib
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from rdmapy.errors import RdmaUnavailable
from rdmapy.lab.host import find_program, output_of

_T = TypeVar("_T")
Progress = Callable[[str], None]

LATEST = "latest"

_DEBIAN_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
_ADVICE = (
    "Name a kernel that has Soft-RoCE instead, as a .deb or a vmlinuz file: "
    "RDMAPY_LAB_KERNEL=/boot/vmlinuz-$(uname -r)"
)


class Archive:
    """The packages of the system's sources or of Debian's backports, fetched into `folder`."""

    def __init__(self, folder: Path, progress: Progress, *, backports: bool = False) -> None:
        self._folder = folder
        self._progress = progress
        self._backports = backports
        self._has_own_lists = False
        # Containers switch this index off, and each call would take seconds to make it again.
        self._options: list[str | Path] = ["-o", f"Dir::Cache::pkgcache={folder}/packages.bin"]

    def attempt(self, job: Callable[[], _T]) -> _T:
        """Do `job`, which uses this archive, with package lists that are good enough for it."""
        if not find_program("apt-get"):
            raise RdmaUnavailable(
                f"The lab fetches kernels with apt, which is not here.\n{_ADVICE}"
            )
        if self._backports and not self._has_own_lists:
            self._read_backports()
        if not self._has_own_lists:
            with contextlib.suppress(RdmaUnavailable):
                return job()
            self._renew_lists()
        return job()

    def names(self, prefix: str) -> list[str]:
        return output_of("apt-cache", *self._options, "pkgnames", prefix).split()

    def versions(self, package: str) -> list[str]:
        records = output_of("apt-cache", *self._options, "show", package)
        return re.findall(r"^Version: (\S+)", records, re.MULTILINE)

    def download(self, package: str) -> Path:
        """Fetch `NAME` or `NAME=VERSION`. apt checks it against the archive's signed index."""
        name = package.partition("=")[0]
        if name not in self.names(name):
            raise RdmaUnavailable(f"apt offers no package {name} here.")
        self._progress(f"downloading {name}")
        output_of("apt-get", *self._options, "-qq", "download", package, cwd=self._folder)
        return next(self._folder.glob(f"{name}_*.deb"))

    def _renew_lists(self) -> None:
        """The system's are stale or, in a container, absent, and only root may renew those."""
        with contextlib.suppress(RdmaUnavailable):  # an unrelated source may be the one that failed
            self._read_lists({})

    def _read_backports(self) -> None:
        if not (mirrors := self._debian_mirrors()):
            self._renew_lists()
            mirrors = self._debian_mirrors()
        if not mirrors:
            raise RdmaUnavailable(
                f"The kernel {LATEST} comes from Debian, and apt has no Debian mirror here.\n"
                f"{_ADVICE}"
            )
        sources = self._folder / "backports.list"
        sources.write_text(
            f"deb [signed-by={_DEBIAN_KEYRING}] {mirrors[0]} stable-backports main\n"
        )
        self._read_lists(
            {
                "Dir::Etc::SourceList": sources,
                "Dir::Etc::SourceParts": "/dev/null",
                "Dir::State::status": "/dev/null",
                "APT::Update::Error-Mode": "any",
                # Whatever the system allows for its own sources.
                "Acquire::AllowInsecureRepositories": "false",
                "APT::Get::AllowUnauthenticated": "false",
            }
        )

    def _debian_mirrors(self) -> list[str]:
        # The label leaves out the security archive, which has no backports.
        query = ("indextargets", "--format", "$(REPO_URI)", "Label: Debian")
        return output_of("apt-get", *self._options, *query).split()

    def _read_lists(self, settings: dict[str, str | Path]) -> None:
        self._progress("reading the package lists")
        state = self._folder / "apt"
        shutil.rmtree(state, ignore_errors=True)
        (state / "lists" / "partial").mkdir(parents=True)
        settings = {**settings, "Dir::State::Lists": state / "lists", "Dir::Cache": state}
        settings["Dir::Cache::pkgcache"] = state / "packages.bin"
        lines = [f'{name} "{value}";' for name, value in settings.items()]
        # These hooks would tell the system that its own lists had changed.
        lines += [f"#clear APT::Update::{hook};" for hook in ("Post-Invoke", "Post-Invoke-Success")]
        (state / "apt.conf").write_text("\n".join([*lines, ""]))
        self._options = ["--config-file", state / "apt.conf"]
        self._has_own_lists = True
        output_of("apt-get", *self._options, "-qq", "update")


def download_kernel(series: str, archive: Archive) -> list[Path]:
    """The packages of the newest kernel of `series`, which may be `LATEST`."""

    def download() -> list[Path]:
        package = newest_package(series, archive.names("linux-image-"))
        if package is None:
            what = "in Debian's stable backports" if series == LATEST else f"of Linux {series} here"
            raise RdmaUnavailable(f"apt offers no kernel package {what}.\n{_ADVICE}")
        return kernel_parts(archive.download(package), archive)

    return archive.attempt(download)


def newest_package(series: str, names: list[str]) -> str | None:
    """Debian's or Ubuntu's plain flavour only: the cloud ones lack Soft-RoCE."""
    start = r"\d+\.\d+" if series == LATEST else re.escape(series)
    plain = re.compile(rf"linux-image-{start}(\.\d+)?(\+[\w.+]+)?(-\d+)?-(amd64|generic)")
    return max(
        filter(plain.fullmatch, names),
        key=lambda name: [int(number) for number in re.findall(r"\d+", name.partition("+")[0])],
        default=None,
    )


def kernel_parts(package: Path, archive: Archive) -> list[Path]:
    """`package`, and those that hold the rest of its kernel: from beside it, or else from apt."""

    def beside(name: str) -> Path | None:
        return max(package.parent.glob(f"{name}_*.deb"), default=None)

    def fetch(name: str) -> Path:
        return beside(name) or archive.attempt(lambda: archive.download(name))

    kinds = ("image", "image-unsigned", "base", "binary", "modules")
    parts = with_dependencies(package, kinds, fetch)
    # Ubuntu keeps Soft-RoCE in a package that only its metapackages depend on.
    for name in list(parts):
        if name.startswith("linux-modules-") and not name.endswith("-amd64"):
            extra = name.replace("linux-modules-", "linux-modules-extra-")
            with contextlib.suppress(RdmaUnavailable):  # not every flavour has one
                parts[extra] = parts.get(extra) or fetch(extra)
    return list(parts.values())


def with_dependencies(
    package: Path, kinds: tuple[str, ...], fetch: Callable[[str], Path]
) -> dict[str, Path]:
    """`package` and, by name, each `linux-KIND-VERSION` that it needs, however indirectly."""
    wanted = re.compile(rf"linux-({'|'.join(kinds)})-\d.*")
    found = {field_of(package, "Package"): package}
    unread = [package]
    while unread:
        for choices in dependencies_of(unread.pop()):
            if wanted.fullmatch(name := choices[0]) and found.keys().isdisjoint(choices):
                found[name] = fetch(name)
                unread.append(found[name])
    return found


def dependencies_of(package: Path) -> list[list[str]]:
    """For each thing that `package` needs, the names of the packages that would do."""
    clauses = filter(None, field_of(package, "Depends").split(","))
    return [re.findall(r"(?:^|\|)\s*([\w.+-]+)", clause) for clause in clauses]


def field_of(package: Path, name: str) -> str:
    return output_of("dpkg-deb", "--field", package, name).strip()

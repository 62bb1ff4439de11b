"""The guest's kernel: prepared once, in the form that boots fastest, and kept in a cache."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import lzma
import os
import re
import shutil
import struct
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rdmapy.errors import RdmaUnavailable
from rdmapy.lab import apt, siw
from rdmapy.lab.host import cache_folder, find_program, output_of
from rdmapy.lab.provider import SOFT_IWARP, SOFT_ROCE, checked_provider

DEFAULT_SERIES = "6.12"

_CACHE_FORMAT = 2
_BOOT_MODULES = (
    *("virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay", "dummy"),
    *("rdma_ucm", "ib_umad"),
)
# Until Linux 6.15, the providers had their checksums from these.
_CHECKSUM_MODULES = {SOFT_ROCE: ("crc32_generic",), SOFT_IWARP: ("crc32c_generic", "libcrc32c")}
_LATER_MODULES = ("veth", "bridge", "sch_netem", "loop", "nvmet_rdma", "nvme_rdma")
_ABSENT_HARDWARE = (
    *("sound", "drivers/gpu", "drivers/media", "drivers/staging", "drivers/iio", "drivers/usb"),
    *("drivers/net/wireless", "drivers/net/ethernet", "drivers/infiniband/hw"),
)
_BUILT_SIW = "siw.ko"


@dataclass(frozen=True)
class Kernel:
    """A prepared kernel in the cache, and the provider that it is to run."""

    folder: Path
    provider: str

    @property
    def image(self) -> Path:
        return self.folder / "kernel"

    @property
    def modules(self) -> Path:
        """The folder that the guest sees as /lib/modules/RELEASE."""
        return next((self.folder / "lib" / "modules").iterdir())

    @property
    def boot_modules(self) -> list[Path]:
        """What the guest loads before it can see the host's files, in order."""
        names = (self.folder / f"boot-{self.provider}").read_text().splitlines()
        return [self.folder / name for name in names]


def get_kernel(
    choice: str | os.PathLike[str] | None, progress: apt.Progress, provider: str | None = None
) -> Kernel:
    """The kernel for a series ("6.12"), "latest", a .deb or a vmlinuz, prepared if need be."""
    provider = checked_provider(provider)
    choice = os.fspath(choice or os.environ.get("RDMAPY_LAB_KERNEL") or DEFAULT_SERIES)
    source: str | Path
    if choice == apt.LATEST or re.fullmatch(r"\d{1,3}\.\d{1,3}", choice):
        source = name = choice
    elif os.path.isfile(choice):
        source = Path(choice).resolve()
        identity = f"{source} {source.stat().st_size} {source.stat().st_mtime_ns}"
        name = hashlib.sha256(os.fsencode(identity)).hexdigest()[:16]
    else:
        raise ValueError(
            "kernel must be a series such as 6.12 or 6.1, latest, a .deb or a vmlinuz file, "
            f"not {choice!r}"
        )

    kernel = Kernel(cache_folder() / f"linux-{name}-v{_CACHE_FORMAT}", provider)
    with _making(kernel.folder) as scratch:
        if scratch:
            progress(f"preparing the kernel {choice}, once, in {kernel.folder}")
            _prepare(source, scratch, progress)
    if (built := kernel.folder / _BUILT_SIW) in kernel.boot_modules:
        with _making(built) as scratch:
            if scratch:
                release, backports = kernel.modules.name, source == apt.LATEST
                progress(f"preparing Soft-iWARP for Linux {release}, once")
                siw.build_module(release, scratch / "result", progress, backports=backports)
    return kernel


@contextlib.contextmanager
def _making(path: Path) -> Iterator[Path | None]:
    """Give a scratch folder whose "result" then becomes `path`, or None if that exists.

    One process makes it while the others wait, and none ever sees it half made.
    """
    with contextlib.ExitStack() as stack:
        if not path.exists():
            fcntl.flock(stack.enter_context(open(f"{path}.lock", "w")), fcntl.LOCK_EX)
        if path.exists():
            yield None
            return
        scratch = Path(f"{path}.partial")
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        yield scratch
        (scratch / "result").rename(path)


def _prepare(source: str | Path, scratch: Path, progress: apt.Progress) -> None:
    archive = apt.Archive(scratch, progress, backports=source == apt.LATEST)
    if isinstance(source, str):
        source = _unpack(apt.download_kernel(source, archive), scratch / "packages", progress)
    elif source.suffix == ".deb":
        source = _unpack(apt.kernel_parts(source, archive), scratch / "packages", progress)

    image = source.read_bytes()
    release = _release_of(image, source)
    result = scratch / "result"
    _copy_modules(_find_modules(source, release), result / "lib" / "modules" / release)
    (result / "kernel").write_bytes(_unpacked_image(image) or image)
    progress(f"indexing the modules of Linux {release}")
    _prepare_modules(result, release)


def _unpack(packages: list[Path], root: Path, progress: apt.Progress) -> Path:
    """Return the kernel image."""
    for package in packages:
        progress(f"unpacking {package.name}")
        output_of("dpkg-deb", "--extract", package, root)
    for pattern in ("boot/vmlinuz*", "usr/lib/modules/*/vmlinuz*"):
        for image in sorted(root.glob(pattern)):
            if image.is_file():
                return image
    raise ValueError(f"{packages[0].name} holds no kernel image, nor does a package that it needs")


def _release_of(image: bytes, source: Path) -> str:
    """Read the release from the x86 boot header."""
    if image[0x202:0x206] == b"HdrS":
        start = 0x200 + int.from_bytes(image[0x20E:0x210], "little")
        if found := re.match(rb"\d[\w.+~-]*", image[start : start + 128]):
            return found.group().decode()
    raise ValueError(f"{source} is not an x86 Linux kernel image (vmlinuz or bzImage)")


def _find_modules(image: Path, release: str) -> Path:
    if image.parent.name == release and (image.parent / "kernel").is_dir():
        return image.parent
    for root in (image.parent.parent, image.parent, Path("/")):
        for prefix in ("lib", "usr/lib"):
            if (modules := root / prefix / "modules" / release).is_dir():
                return modules
    raise ValueError(f"{image} needs its modules in ../lib/modules/{release} or /lib/modules")


def _copy_modules(source: Path, target: Path) -> None:
    unwanted = {source / "kernel" / name for name in _ABSENT_HARDWARE}
    unwanted |= {source / "build", source / "source", *source.glob("vmlinuz*")}
    shutil.copytree(
        source,
        target,
        ignore=lambda folder, names: [name for name in names if Path(folder, name) in unwanted],
        ignore_dangling_symlinks=True,
    )


def _unpacked_image(image: bytes) -> bytes | None:
    """The ELF kernel inside a bzImage, if QEMU can start it. Emulated, unpacking takes seconds."""
    offset, length = struct.unpack_from("<II", image, 0x248)
    start = (image[0x1F1] + 1) * 512 + offset
    elf = _decompressed(image[start : start + length - 4])  # the last word is the size
    pvh_entry_note = b"\x12\0\0\0Xen\0"
    return elf if elf and elf.startswith(b"\x7fELF") and pvh_entry_note in elf else None


def _decompressed(data: bytes) -> bytes | None:
    if data.startswith(b"\xfd7zXZ"):
        return lzma.decompress(data)
    if data.startswith(b"\x28\xb5\x2f\xfd") and (zstd := find_program("zstd")):
        done = subprocess.run([zstd, "-dc"], input=data, capture_output=True)
        return None if done.returncode else done.stdout
    return data if data.startswith(b"\x7fELF") else None


def _prepare_modules(root: Path, release: str) -> None:
    def files_of(*names: str) -> list[Path]:
        # Without a configuration, so that the host's blacklist and options have no say.
        options = ["--config", os.devnull, "--dirname", str(root), "--set-version", release]
        lines = output_of("modprobe", *options, "--show-depends", "--all", *names).splitlines()
        paths = [line[7:].strip() for line in lines if line.startswith("insmod ")]
        return [Path(path) for path in dict.fromkeys(paths)]

    def files_if_present(names: tuple[str, ...]) -> list[Path]:
        files = []
        for name in names:
            try:
                files += files_of(name)
            except RdmaUnavailable:
                continue
        return files

    output_of("depmod", "--basedir", root, release)
    try:
        common = files_of(*_BOOT_MODULES)
        drivers = {SOFT_ROCE: files_of("rdma_rxe")}
    except RdmaUnavailable as error:
        raise RdmaUnavailable(
            f"Linux {release} lacks a module that the lab needs.\n{error}"
        ) from None
    with contextlib.suppress(RdmaUnavailable):
        drivers[SOFT_IWARP] = files_of("siw")

    make_plain = functools.cache(_make_plain)
    later = files_if_present(_LATER_MODULES)
    for provider, checksums in _CHECKSUM_MODULES.items():
        boot = dict.fromkeys(files_if_present(checksums) + common + drivers.get(provider, []))
        names = [str(make_plain(path).relative_to(root)) for path in boot]
        if provider not in drivers:
            names.append(_BUILT_SIW)
        (root / f"boot-{provider}").write_text("\n".join(names))
    for path in later:
        make_plain(path)
    output_of("depmod", "--basedir", root, release)


def _make_plain(module: Path) -> Path:
    """Uncompress a module, since emulation makes that slow."""
    data = _decompressed(module.read_bytes())
    if data is None:
        raise RdmaUnavailable(f"The lab cannot unpack {module.name}. Install zstd.")
    plain = module.with_name(module.name.partition(".ko")[0] + ".ko")
    module.unlink()
    plain.write_bytes(data)
    return plain

"""The guest's kernel: prepared once, in the form that boots fastest, and kept in a cache."""

from __future__ import annotations

import fcntl
import hashlib
import lzma
import os
import re
import shutil
import struct
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rdmapy.errors import RdmaUnavailable
from rdmapy.lab import apt
from rdmapy.lab.host import cache_folder, find_program, output_of

DEFAULT_SERIES = "6.12"

_CACHE_FORMAT = 1
_BOOT_MODULES = ("virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay", "dummy")
_RDMA_MODULES = ("rdma_rxe", "rdma_ucm", "ib_umad")
_OPTIONAL_BOOT_MODULES = ("crc32_generic",)  # Soft-RoCE needed it until Linux 6.15
_LATER_MODULES = ("veth", "sch_netem", "loop", "nvmet_rdma", "nvme_rdma")
_ABSENT_HARDWARE = (
    *("sound", "drivers/gpu", "drivers/media", "drivers/staging", "drivers/iio", "drivers/usb"),
    *("drivers/scsi", "drivers/net/wireless", "drivers/net/ethernet", "drivers/infiniband/hw"),
)


@dataclass(frozen=True)
class Kernel:
    """A prepared kernel in the cache."""

    folder: Path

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
        names = (self.folder / "boot-modules").read_text().splitlines()
        return [self.folder / name for name in names]


def get_kernel(choice: str | os.PathLike[str] | None, progress: Callable[[str], None]) -> Kernel:
    """The kernel for a series such as "6.12", a .deb or a vmlinuz, prepared if need be."""
    choice = os.fspath(choice or os.environ.get("RDMAPY_LAB_KERNEL") or DEFAULT_SERIES)
    source: str | Path
    if re.fullmatch(r"\d+\.\d+", choice):
        source = name = choice
    elif os.path.isfile(choice):
        source = Path(choice).resolve()
        identity = f"{source} {source.stat().st_size} {source.stat().st_mtime_ns}"
        name = hashlib.sha256(os.fsencode(identity)).hexdigest()[:16]
    else:
        raise ValueError(
            f"kernel must be a series such as 6.12 or 6.1, a .deb or a vmlinuz file, not {choice!r}"
        )

    folder = cache_folder() / f"linux-{name}-v{_CACHE_FORMAT}"
    if not folder.exists():
        progress(f"preparing the kernel {choice}, once, in {folder}")
        with open(f"{folder}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                _prepare(source, folder, progress)
    return Kernel(folder)


def _prepare(source: str | Path, folder: Path, progress: Callable[[str], None]) -> None:
    scratch = Path(f"{folder}.partial")
    shutil.rmtree(scratch, ignore_errors=True)
    result = scratch / "result"
    (result / "lib" / "modules").mkdir(parents=True)
    try:
        if isinstance(source, str):
            source = apt.download_kernel(source, scratch, progress)
        progress(f"unpacking {source.name}")
        if source.suffix == ".deb":
            output_of("dpkg-deb", "--extract", source, scratch / "package")
            images = sorted(scratch.glob("package/boot/vmlinuz*"))
            if not images:
                raise ValueError(f"{source} holds no kernel image")
            source = images[0]

        image = source.read_bytes()
        release = _release_of(image, source)
        modules = result / "lib" / "modules" / release
        _copy_modules(_find_modules(source, release), modules)
        (result / "kernel").write_bytes(_unpacked_image(image) or image)
        progress("indexing its modules")
        _prepare_modules(result, release)
        result.rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _release_of(image: bytes, source: Path) -> str:
    """Read the release from the x86 boot header."""
    if image[0x202:0x206] == b"HdrS":
        start = 0x200 + int.from_bytes(image[0x20E:0x210], "little")
        if found := re.match(rb"\d[\w.+~-]*", image[start : start + 128]):
            return found.group().decode()
    raise ValueError(f"{source} is not an x86 Linux kernel image (vmlinuz or bzImage)")


def _find_modules(image: Path, release: str) -> Path:
    for root in (image.parent.parent, image.parent, Path("/")):
        for prefix in ("lib", "usr/lib"):
            if (modules := root / prefix / "modules" / release).is_dir():
                return modules
    raise ValueError(f"{image} needs its modules in ../lib/modules/{release} or /lib/modules")


def _copy_modules(source: Path, target: Path) -> None:
    unwanted = {source / "kernel" / name for name in _ABSENT_HARDWARE}
    unwanted |= {source / "build", source / "source"}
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
        boot = files_if_present(_OPTIONAL_BOOT_MODULES) + files_of(*_BOOT_MODULES, *_RDMA_MODULES)
    except RdmaUnavailable as error:
        raise RdmaUnavailable(
            f"Linux {release} lacks a module that the lab needs.\n{error}"
        ) from None

    plain = {path: _make_plain(path) for path in {*boot, *files_if_present(_LATER_MODULES)}}
    output_of("depmod", "--basedir", root, release)
    names = [str(plain[path].relative_to(root)) for path in dict.fromkeys(boot)]
    (root / "boot-modules").write_text("\n".join(names))


def _make_plain(module: Path) -> Path:
    """Uncompress a module, since emulation makes that slow."""
    data = _decompressed(module.read_bytes())
    if data is None:
        raise RdmaUnavailable(f"The lab cannot unpack {module.name}. Install zstd.")
    plain = module.with_name(module.name.partition(".ko")[0] + ".ko")
    module.unlink()
    plain.write_bytes(data)
    return plain

"""Describes the cffi extension. `setup.py` compiles it."""

from pathlib import Path

from cffi import FFI

NATIVE = Path("rdmapy/_native")
HERE = Path(__file__).resolve().parent

ffi = FFI()
for declarations in ("libibverbs.h", "librdmacm.h", "exports.h"):
    ffi.cdef((HERE / NATIVE / declarations).read_text())

ffi.set_source(
    "rdmapy._native._cffi",
    '#include "module.c"',
    include_dirs=[str(NATIVE)],
    depends=sorted(str(NATIVE / path.name) for path in (HERE / NATIVE).glob("*.[ch]")),
    libraries=["ibverbs", "rdmacm"],
    define_macros=[("Py_LIMITED_API", "0x030A0000")],
    extra_compile_args=["-O2", "-Wall", "-fno-plt"],
    py_limited_api=True,
)

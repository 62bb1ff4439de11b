"""Builds the extension. Everything else about the package is in pyproject.toml."""

import tempfile
from pathlib import Path

from setuptools import setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError

HEADERS = ("Python.h", "infiniband/verbs.h", "rdma/rdma_cma.h")
ADVICE = """
Building rdmapy needs a C compiler and the headers of Python and rdma-core.
  Debian: apt install gcc libc6-dev python3-dev libibverbs-dev librdmacm-dev
  Fedora: dnf install gcc python3-devel rdma-core-devel
"""


class BuildWithAdvice(build_ext):
    """Names the missing packages, where the compiler would name only a header."""

    def build_extensions(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "headers.c")
            probe.write_text("".join(f"#include <{header}>\n" for header in HEADERS))
            try:
                self.compiler.compile([str(probe)], output_dir=folder)
            except (CCompilerError, ExecError, OSError):
                raise SystemExit(ADVICE) from None
        super().build_extensions()

    def get_ext_filename(self, fullname: str) -> str:
        # Python 3.15 would add the platform, and older versions would then not find the file.
        return str(Path(*fullname.split("."))) + ".abi3.so"


setup(
    cffi_modules=["build_ffi.py:ffi"],
    cmdclass={"build_ext": BuildWithAdvice},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)

"""Builds the extension. Everything else about the package is in pyproject.toml."""

from setuptools import setup

setup(
    cffi_modules=["build_ffi.py:ffi"],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)

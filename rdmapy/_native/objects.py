"""The classes and functions that are written in C. objects.pyi describes them."""

from rdmapy._native import lib
from rdmapy.errors import RdmaUnavailable

try:
    lib.rp_export(id(globals()))
except RdmaUnavailable:
    # The layers above can still be imported, and making an object explains what is missing.

    def introduce(**classes):
        pass

    def __getattr__(name):
        if name.startswith("__"):
            raise AttributeError(name)
        members = {"__slots__": (), "__new__": lib.refuse}
        return 0 if name.isupper() else type(name, (), members)

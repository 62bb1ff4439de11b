"""C programs for tests. Call `compile_c` while the test module is imported.

tools/test collects natively first, so the guest finds the result and never runs the compiler.
"""

import hashlib
import os
import subprocess
from pathlib import Path

from tests.support.processes import ROOT

FOLDER = ROOT / "build" / "test-peers"


def compile_c(source, *flags):
    """Return the path of the program (or, with "-shared", the library) built from `source`."""
    source = Path(source)
    digest = hashlib.sha256(source.read_bytes() + repr(flags).encode()).hexdigest()[:12]
    program = FOLDER / f"{source.stem}-{digest}"
    if not program.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        draft = f"{program}.{os.getpid()}"
        libraries = ["-lrdmacm", "-libverbs"]
        subprocess.run(["gcc", "-O1", "-Wall", "-o", draft, source, *flags, *libraries], check=True)
        os.rename(draft, program)
    return str(program)

"""Runs in the guest: holds a link open, and captures it, around the program."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
from typing import NoReturn

from rdmapy.lab.errors import LabError
from rdmapy.lab.link import Link


def main(settings: str, pcap: str) -> NoReturn:
    link = Link()
    for end, values in zip((link.a, link.b), json.loads(settings), strict=True):
        end.set(**values)
    try:
        link.__enter__()  # never closed: the guest ends with the program
        with link.capture(pcap) if pcap else contextlib.nullcontext():
            signal.signal(signal.SIGINT, lambda *_: None)  # the program gets its own
            status = subprocess.call(sys.argv[1:])
    except (LabError, OSError) as error:
        print(f"rdmapy: {error}", file=sys.stderr)
        status = 125
    os._exit(status if status >= 0 else 128 - status)

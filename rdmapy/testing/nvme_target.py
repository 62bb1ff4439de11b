"""The target that a user's tests are pointed at."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

import pytest

from rdmapy import nvme
from rdmapy._base.text import escape
from rdmapy.nvme.wire.cm import DEFAULT_PORT


@dataclasses.dataclass(frozen=True)
class TargetUnderTest:
    """What the `nvme_target` fixture gives."""

    address: str
    port: int
    subsystem: str
    host_nqn: str | None

    def connect(self, **options: Any) -> nvme.Controller:
        """`rdmapy.nvme.connect` to it. `options` come on top of its own."""
        own: dict[str, Any] = {
            "port": self.port,
            "subsystem": self.subsystem,
            "host_nqn": self.host_nqn,
        }
        return nvme.connect(self.address, **(own | options))


def parse_address(text: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[(.+)\]|([^:\[\]]+))(?::([0-9]{1,5}))?", text)
    if found is None and text.count(":") > 1 and "[" not in text:
        return text, DEFAULT_PORT
    if found is None or not 0 < int(found[3] or DEFAULT_PORT) <= 0xFFFF:
        raise pytest.UsageError(f"--nvme-target takes HOST, HOST:PORT or [IPV6]:PORT, not {text!r}")
    return found[1] or found[2], int(found[3] or DEFAULT_PORT)


def find_target(where: str, subsystem: str | None, host_nqn: str | None) -> TargetUnderTest:
    address, port = parse_address(where)
    if subsystem is None:
        entries = nvme.discover(address, port=port, host_nqn=host_nqn)
        names = {e.subsystem_nqn for e in entries if e.subsystem_type == nvme.SubsystemType.NVM}
        if len(names) != 1:
            offered = escape(", ".join(sorted(names))) or "no subsystem"
            advice = "Name one with --nvme-subsystem, or another host with --nvme-host-nqn."
            pytest.fail(f"{where} offers this host {offered}. {advice}", pytrace=False)
        (subsystem,) = names
    return TargetUnderTest(address, port, subsystem, host_nqn)

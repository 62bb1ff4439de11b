"""What a caller may choose about the way that a connection's packets take."""

from __future__ import annotations

import dataclasses

from rdmapy._base.checks import unsigned


@dataclasses.dataclass(frozen=True)
class PathOptions:
    """None leaves one to the host's default or, on the accepting side, to the client."""

    traffic_class: int | None = None
    ack_timeout: int | None = None

    def __post_init__(self) -> None:
        for name, bits in (("traffic_class", 8), ("ack_timeout", 5)):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, unsigned(name, value, bits))


NO_OPTIONS = PathOptions()

"""How commands report what a port counted during their run."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rdmapy._base.counters import Kind, Movement


def describe_counters(movement: Movement) -> dict[str, Any]:
    """The `counters` of a JSON document."""
    return {
        "device": movement.port.device,
        "port": movement.port.number,
        "scope": "host_tcp" if movement.of_tcp else "port",
        **{kind.name.lower(): movement.total(kind) for kind in Kind},
        "moved": {name: count for name, count in movement.counts.items() if count},
        "uncertain": list(movement.uncertain),
    }


def format_counters(movement: Movement) -> str:
    verdict = "no errors counted"
    if not movement.counts:
        verdict = "it has none for errors"
    elif movement.shows_loss:
        verdict = "packets were lost or late"
    elif any(movement.counts.values()):
        verdict = "some moved"
    scope = "the whole host's TCP" if movement.of_tcp else "the whole port's"
    heading = f"counters of {movement.port} ({scope}): {verdict}"
    return "\n  ".join([heading, *_details(movement)])


def _details(movement: Movement) -> Iterator[str]:
    for kind in Kind:
        if moved := movement.moved(kind):
            yield f"{kind.value}: " + ", ".join(f"{name} +{n}" for name, n in moved.items())
    if movement.counts and movement.total(Kind.RETRANSMISSIONS) is None:
        yield "it does not count retransmissions"
    if movement.uncertain:
        yield "may have counted more (full, reset or cached): " + ", ".join(movement.uncertain)

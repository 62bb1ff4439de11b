"""Whether the way to a host that answers loses packets: some of any size, or all that are large."""

from __future__ import annotations

import contextlib
import time

from rdmapy.doctor.findings import Finding, Level
from rdmapy.doctor.probes import Echoes, LookUps
from rdmapy.doctor.way import Way
from rdmapy.errors import RdmaError

# A path that loses 3% in one direction passes this many once in 400 runs.
_PROBES = 200
_MOST_UNANSWERED = 32  # far fewer than the peer's kernel has room for
_PATIENCE, _TURN = 0.5, 0.05
_ROUNDS = 16

_MTUS = (256, 512, 1024, 2048, 4096)
_ROCE_HEADERS = 8 + 12 + 16 + 4  # UDP, and those of a write with its checksum

_FIND_LOSS = (
    "Look for errors and discards on both ports and on the switches between them. If the network "
    "is busy, check that this traffic class is the lossless one."
)
_FIND_ECHO_LOSS = (
    "Look for errors and discards on both ports and on the switches between them, unless that "
    "host limits the rate of echoes."
)
_SAME_MTU = "Give both network interfaces, and the switches between them, the same MTU."
_ALLOW_ECHOES = "Run this as root, or add your group to the sysctl net.ipv4.ping_group_range."


def check_loss(way: Way, timeout: float) -> Finding:
    probes: Echoes | LookUps
    peer = way.peer.host
    try:
        probes = LookUps(way, timeout) if way.fabric.has_datagrams else Echoes(way)
        with contextlib.closing(probes):
            sent, lost = _count_losses(probes, timeout)
    except (RdmaError, OSError) as error:
        return _not_measured("loss", error)
    if lost is None:
        return Finding("loss", Level.SKIPPED, f"{peer} does not answer {probes.what}, or stopped")
    if not lost:
        return Finding("loss", Level.OK, f"{peer} answered all of {sent} {probes.what}")
    return Finding(
        "loss",
        Level.WARNING,
        f"the path to {peer} loses packets: {lost} of {sent} {probes.what} got no answer "
        f"({100 * lost / sent:.2g}%)",
        _FIND_LOSS if way.fabric.has_datagrams else _FIND_ECHO_LOSS,
    )


def _count_losses(probes: Echoes | LookUps, timeout: float) -> tuple[int, int | None]:
    """How many were sent and lost. A late answer is no loss, so a later one has to overtake it."""
    sent: list[int] = []
    while len(sent) < _PROBES:
        sent += [probes.send() for _ in range(min(_MOST_UNANSWERED, _PROBES - len(sent)))]
        if not _catch_up(probes, sent[-1], timeout):
            return len(sent), None
    deadline = time.monotonic() + min(timeout, _PATIENCE)
    missing = [number for number in sent if not probes.answered(number, deadline)]
    if missing and not _catch_up(probes, probes.send(), timeout):  # this host may have stalled
        return len(sent), None
    return len(sent), sum(not probes.answered(number) for number in missing)


def _catch_up(probes: Echoes | LookUps, latest: int, timeout: float) -> bool:
    """Wait for an answer to `latest`, or to one of a few more that are sent meanwhile."""
    deadline, awaited = time.monotonic() + timeout, [latest]
    while True:
        turn = min(time.monotonic() + _TURN * len(awaited), deadline)
        if probes.answered(awaited[-1], turn) or any(map(probes.answered, awaited)):
            return True
        if time.monotonic() >= deadline:
            return False
        awaited.append(probes.send())


def check_mtu(way: Way, timeout: float) -> Finding:
    """With echoes, since the peer's kernel takes no RDMA packet of more than 256 bytes."""
    if way.mtu is None:
        return Finding("mtu", Level.SKIPPED, "on iWARP, TCP chooses the size of packets")
    if way.fabric.uses_lids:
        return Finding("mtu", Level.OK, f"the subnet manager gives this path an MTU of {way.mtu}")
    try:
        with contextlib.closing(Echoes(way)) as echoes:
            return _compare_mtus(echoes, way.peer.host, way.mtu, min(timeout, _PATIENCE))
    except (RdmaError, OSError) as error:
        return _not_measured("mtu", error)


def _compare_mtus(echoes: Echoes, peer: str, ours: int, patience: float) -> Finding:
    here = f"this host sends RDMA packets of up to {ours} bytes"
    carried = _largest_echoed(echoes, [mtu for mtu in _MTUS if mtu <= ours], ours, patience)
    if carried is None:
        fix = "`rdmapy ping --sweep` finds the largest packet without them."
        return Finding("mtu", Level.SKIPPED, f"{peer} answers too few ICMP echoes", fix)
    if carried < ours:
        found = f"only {carried}" if carried else f"not even {_MTUS[0]}"
        message = f"MTU mismatch: {here}, but echoes show that the path to {peer} carries {found}"
        return Finding("mtu", Level.WARNING, message, _SAME_MTU)
    # A larger echo leaves in fragments, and a peer with a larger MTU sends it back whole.
    larger = 2 * ours
    if (
        larger in _MTUS
        and _largest_echoed(echoes, [larger], ours, patience) == 0
        and echoes.fragments_pass(larger, time.monotonic() + patience)
    ):
        message = (
            f"probably an MTU mismatch: {here}, and {peer} seems to send larger ones: "
            f"it gets an echo of {larger} bytes in fragments, but its answer does not arrive"
        )
        return Finding("mtu", Level.WARNING, message, _SAME_MTU)
    return Finding("mtu", Level.OK, f"the path to {peer} carries this host's RDMA MTU of {ours}")


def _largest_echoed(echoes: Echoes, mtus: list[int], ours: int, patience: float) -> int | None:
    """0 if only small echoes come back. None if too few do to tell size from chance."""
    sent: dict[int, list[int]] = {mtu: [] for mtu in (*reversed(mtus), 0)}
    largest, small = sent[mtus[-1]], sent[0]
    for _ in range(_ROUNDS):
        for mtu, numbers in sent.items():  # the small one last, so that its answer ends the round
            numbers.append(echoes.send(mtu + _ROCE_HEADERS, fragment=mtu > ours))
        echoes.answered(small[-1], time.monotonic() + _TURN)
        if any(map(echoes.answered, largest)):
            return mtus[-1]
    echoes.answered(largest[-1], time.monotonic() + patience)
    found = next((mtu for mtu, numbers in sent.items() if any(map(echoes.answered, numbers))), 0)
    reliable = sum(map(echoes.answered, small)) > _ROUNDS // 2
    return found if reliable or found == mtus[-1] else None


def _not_measured(check: str, error: Exception) -> Finding:
    if isinstance(error, PermissionError):
        return Finding(check, Level.SKIPPED, "this process may not send ICMP echoes", _ALLOW_ECHOES)
    cause = str(error).partition("\n")[0].rstrip(".")
    return Finding(check, Level.SKIPPED, f"not measured: {cause}")

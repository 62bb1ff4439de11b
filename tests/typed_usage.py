"""Lines of the manual that a user's type checker must take. mypy checks this; nothing runs it."""

from rdmapy import nvme


def slowest_reads(host: str) -> list[float]:
    slowest = []
    for entry in nvme.discover(host):
        with nvme.connect(entry.address, port=entry.port, subsystem=entry.subsystem_nqn) as ctrl:
            slowest.append(ctrl.namespace(1).run_load(count=100).latency.p99)
    return slowest

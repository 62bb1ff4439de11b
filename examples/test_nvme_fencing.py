"""One host takes a disk from another. Run it with `pytest --rdma-lab THIS_FILE`."""

import pytest

from rdmapy import nvme

EXCLUSIVE = nvme.ReservationType.WRITE_EXCLUSIVE


def test_a_preempted_host_cannot_write(scripted_target):
    address, port, nqn = scripted_target.address, scripted_target.port, scripted_target.subsystem
    with (
        nvme.connect(address, port=port, subsystem=nqn, host_nqn="nqn.2026-12.test:a") as a,
        nvme.connect(address, port=port, subsystem=nqn, host_nqn="nqn.2026-12.test:b") as b,
    ):
        old, new = a.namespace(1), b.namespace(1)
        old.reservations.register(0xA)
        old.reservations.acquire(0xA, EXCLUSIVE)
        new.reservations.register(0xB)
        new.reservations.preempt(0xB, 0xA, EXCLUSIVE, abort=True)
        new.write(0, b"b" * 512)
        with pytest.raises(nvme.CommandError, match="reservation conflict"):
            old.write(0, b"a" * 512)
        assert old.read(0) == b"b" * 512

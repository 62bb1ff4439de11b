"""From a capsule to its answer."""

import pytest

from rdmapy.nvme import Command, IOOpcode, Status
from rdmapy.nvme.wire import admin, nvm
from tests.support.on_bytes import on_its_thread

BLOCK = b"x" * 512


def test_a_controller_identifies_itself(target, host):
    assert host.info().subsystem_nqn == target.subsystem


@pytest.mark.parametrize(("blocks", "in_capsule"), [(8, True), (8, False), (64, False)])
def test_what_is_written_is_read_back(target, host, blocks, in_capsule):
    data = bytes(range(256)) * 2 * blocks
    assert host.io.status(nvm.write(1, 5, blocks), data, in_capsule=in_capsule) == Status.SUCCESS
    assert host.read(5, blocks) == data
    target.on(IOOpcode.READ, lba=6).corrupt()
    assert host.read(5, blocks) == data[:512] + b"\xff" + data[513:]
    assert target.namespaces[0].read(5, blocks=blocks) == data


def test_a_queue_that_is_full_or_stalled_takes_no_more(target, host):
    link = host.io.link
    target.on().hold()
    link.answers.clear()
    link.stalled = True
    for _ in range(10):
        host.io.submit(Command(nsid=1))
    assert len(link.arrived) == 10
    link.stalled = False
    on_its_thread(target, lambda server: (link.serve(), link.serve()))
    assert (len(link.arrived), link.answers) == (2, {})


CHANGES = {
    "write": (nvm.write(1, 0, 1), bytes(512)),
    "write zeroes": (nvm.write_zeroes(1, 0, 1), b""),
    "deallocate": nvm.deallocate(1, [(0, 1)]),
}


@pytest.mark.parametrize("connected", [True, False])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_write_held_before_lands_at_the_release_even_from_a_dead_path(
    target, host, other, change, connected
):
    rule = target.on(port=host.port).hold(before=True)
    held = host.io.submit(*change)
    host.io.link.memory[held][:] = b"?" * len(change[1])
    if not connected:
        host.port.disconnect()
    assert other.write(0, BLOCK) == Status.SUCCESS
    assert other.read(0) == BLOCK
    assert not host.io.answered(held)
    rule.release()
    assert target.namespaces[0].read(0) == bytes(512)
    assert host.io.answered(held) == connected


def test_a_rule_that_holds_before_counts_a_write_once_its_data_has_come(target, host):
    rule = target.on(IOOpcode.WRITE).hold(before=True)
    host.io.link.paused = True
    host.io.submit(nvm.write(1, 0, 1), BLOCK)
    with pytest.raises(TimeoutError, match="0 of 1"):
        rule.wait(timeout=0)
    on_its_thread(target, lambda server: host.io.link.resume())
    rule.wait(timeout=0)


def test_a_read_held_before_sees_what_came_later(target, host):
    with target.on(IOOpcode.READ).hold(before=True):
        held = host.io.submit(nvm.read(1, 0, 1), read=512)
        host.write(0, BLOCK)
    assert host.io.wait(held).status == Status.SUCCESS
    assert host.io.link.memory[held] == BLOCK


def test_a_write_held_before_and_aborted_never_lands(target, host):
    with target.on(IOOpcode.WRITE).hold(before=True):
        held = host.io.submit(nvm.write(1, 0, 1), BLOCK)
        assert host.admin.execute(admin.abort(1, held)).result == 0
    assert host.io.wait(held).status == Status.ABORT_REQUESTED
    assert host.read(0) == bytes(512)


def test_a_write_can_be_held_both_before_and_after(target, host):
    before, after = (target.on(IOOpcode.WRITE).hold(before=flag) for flag in (True, False))
    held = host.io.submit(nvm.write(1, 0, 1), BLOCK)
    before.release()
    assert (host.read(0), host.io.answered(held)) == (BLOCK, False)
    after.release()
    assert host.io.wait(held).status == Status.SUCCESS

"""Compare and Write as one."""

import pytest

from rdmapy.nvme import ANAState, IOOpcode, Status
from rdmapy.nvme.target import fused
from rdmapy.nvme.wire import admin, nvm
from tests.support.on_bytes import on_its_thread

OLD, NEW, THEIRS = bytes(512), b"n" * 512, b"t" * 512
COMPARE, WRITE = nvm.fused(nvm.compare(1, 0, 1), nvm.write(1, 0, 1))
OK, FAILED, MISSING = Status.SUCCESS, Status.FAILED_FUSED_COMMAND, Status.MISSING_FUSED_COMMAND


def submit(host, compare=COMPARE, write=WRITE):
    return host.io.submit(compare, OLD), host.io.submit(write, NEW)


def statuses(host, numbers):
    return [host.io.wait(number).status for number in numbers]


def test_the_write_happens_only_if_the_blocks_match(host):
    assert statuses(host, submit(host)) == [OK, OK]
    assert host.read(0) == NEW
    host.write(0, THEIRS)
    assert statuses(host, submit(host)) == [Status.COMPARE_FAILURE, FAILED]
    assert host.read(0) == THEIRS


def test_nothing_comes_between_the_halves(target, host, other):
    first = host.io.submit(COMPARE, OLD, in_capsule=True)
    host.io.link.paused = True  # so only the second waits for its data
    second = host.io.submit(WRITE, NEW)
    other.write(0, THEIRS)
    on_its_thread(target, lambda server: host.io.link.resume())
    assert statuses(host, (first, second)) == [Status.COMPARE_FAILURE, FAILED]
    assert host.read(0) == THEIRS


def test_a_half_alone_is_refused(host, monkeypatch):
    assert host.io.status(WRITE, NEW) == MISSING
    first = host.io.submit(COMPARE, OLD)
    assert host.read(0) == OLD
    assert statuses(host, [first, host.io.submit(WRITE, NEW)]) == [MISSING, MISSING]
    assert statuses(host, [host.io.submit(COMPARE, OLD), *submit(host)]) == [MISSING, OK, OK]
    monkeypatch.setattr(fused, "_SECONDS_FOR_THE_SECOND", 0.01)
    assert host.io.status(COMPARE, OLD) == MISSING


@pytest.mark.parametrize(
    "second", [nvm.write(1, 1, 1), nvm.write(2, 0, 1), nvm.write(1, 0, 2), nvm.compare(1, 0, 1)]
)
def test_halves_that_do_not_fit_are_both_refused(host, second):
    pair = nvm.fused(nvm.compare(1, 0, 1), second)
    assert statuses(host, submit(host, *pair)) == [Status.INVALID_FIELD] * 2
    assert host.admin.status(nvm.fused(admin.keep_alive(), second)[0]) == Status.INVALID_FIELD


@pytest.mark.parametrize(
    ("opcode", "expected"), [(IOOpcode.COMPARE, [6, FAILED]), (IOOpcode.WRITE, [FAILED, 6])]
)
def test_a_half_that_fails_takes_the_other_with_it(target, host, opcode, expected):
    target.on(opcode).fail(Status.INTERNAL_ERROR)
    assert statuses(host, submit(host)) == expected
    assert host.read(0) == OLD


def test_both_halves_meet_the_state_of_their_path(host):
    host.port.set_ana_state(ANAState.INACCESSIBLE)
    assert statuses(host, submit(host)) == [Status.ANA_INACCESSIBLE] * 2


@pytest.mark.parametrize("aborts", [False, True])
def test_a_pair_waits_for_a_half_that_is_held(target, host, aborts):
    with target.on(IOOpcode.WRITE).hold(before=True):
        pair = submit(host)
        assert not host.io.answered(pair[0])
        if aborts:
            host.admin.execute(admin.abort(1, pair[1]))
    assert statuses(host, pair) == ([FAILED, Status.ABORT_REQUESTED] if aborts else [OK, OK])
    assert host.read(0) == (OLD if aborts else NEW)

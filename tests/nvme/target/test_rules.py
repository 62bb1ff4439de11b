"""Which commands a rule chooses. The faults themselves are tested against hosts."""

import pytest

import rdmapy
from rdmapy import nvme
from rdmapy.nvme import AdminOpcode, Command, FabricsType, IOOpcode
from rdmapy.nvme.target.records import Origin

COMMANDS = {
    "log": (0, Command(opcode=0x02, cdw10=8)),
    "connect 0": (0, Command(opcode=0x7F, nsid=1)),
    "property": (0, Command(opcode=0x7F, nsid=4)),
    "connect 1": (1, Command(opcode=0x7F, nsid=1)),
    "read 8-15": (1, Command(opcode=0x02, nsid=1, cdw10=8, cdw12=7)),
    "write 16": (2, Command(opcode=0x01, nsid=2, cdw10=16)),
    "flush": (2, Command(opcode=0x00, nsid=1, cdw10=8)),
}
REQUEST = nvme.SeenRequest(request=nvme.CMRequest(), private_data=b"", peer=("", 0), time=0)


@pytest.fixture
def target():
    target = nvme.Target("192.0.2.1")
    yield target
    target.close()


def plan(target, name):
    queue, command = COMMANDS[name]
    return target._rules.plan_for([command.pack(), Origin(queue), 0.0, None], lambda plan: None)


def chosen(target):
    return [name for name in COMMANDS if plan(target, name)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, list(COMMANDS)),
        ({"opcode": IOOpcode.READ}, ["read 8-15"]),
        ({"opcode": AdminOpcode.GET_LOG_PAGE}, ["log"]),
        ({"opcode": 2}, ["read 8-15"]),
        ({"opcode": 2, "queue_id": 0}, ["log"]),
        ({"opcode": IOOpcode.FLUSH}, ["flush"]),
        ({"opcode": FabricsType.CONNECT}, ["connect 0", "connect 1"]),
        ({"opcode": FabricsType.CONNECT, "queue_id": 1}, ["connect 1"]),
        ({"opcode": AdminOpcode.FABRICS}, ["connect 0", "property", "connect 1"]),
        ({"queue_id": 2}, ["write 16", "flush"]),
        ({"nsid": 1}, ["read 8-15", "flush"]),
        ({"lba": 7}, []),
        ({"lba": 8}, ["read 8-15"]),
        ({"lba": range(15, 17)}, ["read 8-15", "write 16"]),
        ({"lba": range(17, 1 << 64)}, []),
        ({"when": lambda seen: seen.command.blocks == 8}, ["read 8-15"]),
        ({"skip": 2, "times": 2}, ["property", "connect 1"]),
    ],
)
def test_a_rule_chooses_its_commands(target, options, expected):
    rule = target.on(**options).drop()
    assert chosen(target) == expected
    assert rule.hits == len(expected)


def test_rules_combine_and_the_oldest_failure_wins(target):
    reads = target.on(IOOpcode.READ)
    reads.delay(1), reads.fail(6, do_not_retry=False), reads.fail(2), reads.delay(2)
    made = plan(target, "read 8-15")
    assert (made.delay, made.failure) == (3, (6, 0))


def test_rules_that_exclude_each_other_make_a_sequence(target):
    for status in (1, 2):
        target.on(times=1).fail(status, do_not_retry=False)
        target.reject(bytes([status]), times=1)
    assert [plan(target, "flush").failure for _ in range(2)] == [(1, 0), (2, 0)]
    assert [target._rules.rejection_for(REQUEST) for _ in range(3)] == [b"\1", b"\2", None]


def test_a_rule_that_is_used_up_or_removed_costs_nothing_more(target):
    target.on(times=1).drop()
    with target.on().drop():
        assert chosen(target) == list(COMMANDS)
    assert target._rules.commands == []


def test_a_wait_ends_with_its_timeout_its_rule_or_its_target(target):
    first, second = target.on().drop(), target.reject(1)
    with pytest.raises(TimeoutError, match=r"\(drop\) has acted 0 of 2 times"):
        first.wait(2, timeout=0)
    first.remove()
    with pytest.raises(rdmapy.ClosedError):
        first.wait()
    target.close()
    with pytest.raises(rdmapy.ClosedError):
        second.wait()


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda target: target.on(256), ValueError),
        (lambda target: target.on("read"), TypeError),
        (lambda target: target.on(IOOpcode.READ, queue_id=0), ValueError),
        (lambda target: target.on(AdminOpcode.IDENTIFY, queue_id=1), ValueError),
        (lambda target: target.on(IOOpcode.FLUSH, lba=0), ValueError),
        (lambda target: target.on(lba=range(0, 8, 2)), ValueError),
        (lambda target: target.on(lba=(0, 8)), TypeError),
        (lambda target: target.on(times=0), ValueError),
        (lambda target: target.on(when=True), TypeError),
        (lambda target: target.on().fail(0x800), ValueError),
        (lambda target: target.on().delay(float("nan")), ValueError),
        (lambda target: target.on().corrupt(0.5), TypeError),
        (lambda target: target.on().wrong_id(1 << 16), ValueError),
        (lambda target: target.on().replace_data("text"), TypeError),
        (lambda target: target.on().replace_completion(bytes(4097)), ValueError),
        (lambda target: target.reject(1 << 16), ValueError),
        (lambda target: target.reject(bytes(149)), ValueError),
    ],
)
def test_a_rule_that_cannot_work_is_refused_at_once(target, mistake, error):
    with pytest.raises(error):
        mistake(target)
    assert target._rules.commands == target._rules.requests == []

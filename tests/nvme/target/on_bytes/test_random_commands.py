"""No sequence of commands makes the target raise, or leave one without its answer."""

import random

import pytest

from rdmapy.nvme import ANAState, Command, Status
from rdmapy.nvme.target import blocks
from rdmapy.nvme.wire import admin, management, nvm
from tests.support.on_bytes import Host, on_its_thread

ADMIN = [0x02, 0x06, 0x08, 0x09, 0x0A, 0x0D, 0x15, 0x80]
LENGTHS = [0, 8, 16, 32, 64, 512, 520, 1024, 1040, 4096, 4104]


def dword(draw):
    small = draw.choice([0, 0, 0, 1, 2, 3, 0x10, 0x12, 0x80, 0x82, 0x83, 0xFFFF_FFFF])
    return small | draw.choice([0, 0, 1 << draw.randrange(32), draw.randrange(8) << 8])


def submit_one(draw, host):
    on_admin = draw.random() < 0.3
    command = Command(
        opcode=draw.choice(ADMIN if on_admin else sorted(blocks.OPCODES)),
        flags=0x40 | draw.choice([0] * 8 + [1, 2]),
        nsid=draw.choice([1, 2, 2, 3, 0, 0xFFFF_FFFF]),
        cdw10=dword(draw),
        cdw11=draw.choice([0, 0, 0, dword(draw)]),
        **{name: draw.choice([0, dword(draw)]) for name in ("cdw12", "cdw14", "cdw15")},
    )
    if (command.opcode, command.cdw10 & 0xFF) == (0x09, 0x0F) and on_admin:
        command = admin.keep_alive()  # a keep-alive timer would end the controller
    length = draw.choice(LENGTHS)
    data = b"".join(draw.choice([0, 0, 1, 2]).to_bytes(8, "little") for _ in range(length // 8))
    queue = host.admin if on_admin else host.io
    return [(queue, queue.submit(command, data, in_capsule=draw.random() < 0.2))]


@pytest.mark.parametrize("seed", range(3))
def test_every_command_is_answered(target, host, other, seed):
    draw = random.Random(seed)
    target.add_namespace(size=1 << 20, protection=1 + seed % 3)
    target.set_write_cache(8192)
    for _ in range(150):
        sent = []
        with target.on(when=lambda seen: draw.random() < 0.2).hold(before=draw.random() < 0.7):
            for who in host, other:
                who.io.link.paused = draw.random() < 0.3
                pair = nvm.fused(nvm.compare(1, 0, 1), nvm.write(1, 0, 1))
                sent += [(who.io, who.io.submit(half, bytes(512))) for half in pair]
                for _ in range(4):
                    sent += submit_one(draw, who)
                sent.append((who.io, who.io.submit(nvm.flush(1))))  # ends a fused half's wait
            host.port.set_ana_state(draw.choice([ANAState.OPTIMIZED] * 9 + [ANAState.CHANGE]))
            on_its_thread(target, lambda server: (host.io.link.resume(), other.io.link.resume()))
        for queue, number in sent:
            queue.wait(number)
        while len(target.namespaces) < 2:
            target.add_namespace(size=1 << 20, protection=draw.randrange(4))
    assert host.admin.status(*management.create(8, 0, 0, False, True)) == Status.SUCCESS
    assert Host(target).info().subsystem_nqn == target.subsystem

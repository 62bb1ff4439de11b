import dataclasses
from pathlib import Path

import pytest

from tests.support.processes import background
from tests.support.verbs import SOON

pytestmark = pytest.mark.needs("manual_connection")

PEER = ["/usr/bin/python3", "-I", Path(__file__).with_name("pyverbs_peer.py")]


def test_a_pyverbs_peer_connects_from_the_packed_formats_and_exchanges_data(rig):
    qp, target = rig.qp(), rig.buffer(5)
    own, port = qp.endpoint, rig.device.port()
    index = next(g.index for g in port.gids if (g.address, g.type) == (own.gid, own.gid_type))
    arguments = [rig.device.name, port.number, index, own.pack().hex(), target.remote.pack().hex()]

    with background([*PEER, *map(str, arguments)]) as peer:
        number = peer.stdout.readline()
        assert number, peer.stderr.read()
        qp.connect(dataclasses.replace(own, qp_number=int(number), psn=0), ack_timeout=18)
        reply = qp.post_recv(rig.buffer(8))
        qp.post_send(rig.buffer(b"hello")).wait(timeout=SOON)

        assert reply.wait(timeout=SOON).data == b"done"
        assert target.view == b"olleh"
        assert peer.wait(SOON) == 0, peer.stderr.read()

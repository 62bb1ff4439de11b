"""What a key really opens, as the peer finds out. `rig.b` owns the memory and `rig.a` the key."""

import pytest

from rdmapy import CompletionError, Read, Write
from rdmapy import CompletionStatus as Status
from tests.support.capabilities import is_iwarp
from tests.support.verbs import SOON


def read(rig, remote):
    with rig.pd.allocate(len(remote)) as local:
        return rig.a.post_read(local, remote).wait(timeout=SOON).data


def write(rig, remote, data):
    with rig.pd.register(data) as local:
        requests = [Write(local, remote)]
        if is_iwarp(rig.device):  # there a write is done once it is sent, but a read is answered
            requests.append(Read(rig.buffer(1), rig.buffer(1).remote))
        rig.a.prepare(requests).post().wait(timeout=SOON)


def assert_refused(attempt, rig, *arguments):
    """This is the last use of the pair, which a refusal stops."""
    with pytest.raises(CompletionError) as caught:
        attempt(rig, *arguments)
    # An iWARP peer just ends the connection.
    on_iwarp = is_iwarp(rig.device)
    assert caught.value.status == (Status.FLUSHED if on_iwarp else Status.REMOTE_ACCESS_ERROR)


def invalidate_from_peer(rig, rkey):
    """Returns the receive, which has completed on the device but has not been waited for."""
    message = rig.buffer(2)
    receive = rig.b.post_recv(message[:1])
    rig.a.post_send(message[1:], invalidate=rkey).wait(timeout=SOON)
    return receive


def is_resizable(data):
    try:
        data.append(0)
    except BufferError:
        return False
    data.pop()
    return True

"""Servers for ping tests, and a client that follows the protocol only as far as it is told."""

import contextlib
import itertools
import json
import queue
import struct

import rdmapy
from rdmapy.ping.server import PingServer
from tests.support.processes import background, invoke_cli
from tests.support.resources import wait_for_listener

_ports = itertools.count(17100)
OFFER = struct.Struct(">QII")


def free_port():
    return next(_ports)


@contextlib.contextmanager
def our_server(host):
    """`server.visits` is a queue of the clients that have left."""
    visits = queue.Queue()
    with PingServer(host, 0, visits.put).start() as server:
        server.visits, server.port = visits, server.address[1]
        yield server


@contextlib.contextmanager
def rping_server(host, *options):
    """`process.port` is where it listens."""
    port = free_port()
    with background(["rping", "-s", "-a", host, "-p", str(port), *map(str, options)]) as process:
        wait_for_listener(port)
        process.port = port
        yield process


def ping_json(*arguments):
    """The exit status and the document."""
    done = invoke_cli("ping", "--json", *arguments)
    return done.returncode, json.loads(done.stdout)


def offer(connection, data, *, size=None):
    """Offer a copy of `data`, claiming `size` bytes. The region closes with the connection."""
    access = rdmapy.Access.REMOTE_READ | rdmapy.Access.REMOTE_WRITE
    region = connection.pd.register(bytearray(data), access)
    connection.send(OFFER.pack(region.address, region.rkey, len(data) if size is None else size))
    return region

import errno

import pytest

import rdmapy
from tests.support.connections import WAIT, connected, in_thread
from tests.support.processes import run

pytestmark = pytest.mark.device


def test_every_local_address_carries_a_connection():
    addresses = rdmapy.local_addresses()
    assert addresses
    for address in (address for address in addresses if "%" not in address):
        with connected(address, client={"source": address}) as (client, server):
            client.send(b"hello")
            assert server.recv(timeout=WAIT) == b"hello"
            assert client.peer[0] == server.peer[0] == address


@pytest.mark.lab_only
def test_a_wildcard_listener_takes_both_ip_versions_and_names(tmp_path):
    hosts = tmp_path / "hosts"
    hosts.write_text("127.0.1.1 storage\n2001:db8::1 storage\n")
    run(["mount", "--bind", hosts, "/etc/hosts"], check=True)
    try:
        with rdmapy.listen(None, 0) as listener:
            for host, address in (("192.0.2.1", "192.0.2.1"), ("storage", "2001:db8::1")):
                with (
                    in_thread(listener.accept, timeout=WAIT) as accepting,
                    rdmapy.connect(host, listener.address[1]),
                    accepting.result() as server,
                ):
                    assert server.address == (address, listener.address[1])
    finally:
        run(["umount", "/etc/hosts"], check=True)


@pytest.mark.lab_only  # a host with InfiniBand serves them
@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "localhost"])
def test_loopback_gets_the_addresses_that_work(rdma_address, host):
    for use in (rdmapy.connect, rdmapy.listen):
        with pytest.raises(rdmapy.AddressError, match=rdma_address):
            use(host, 7471)


@pytest.mark.lab_only
@pytest.mark.parametrize(
    ("host", "options", "words"),
    [
        ("no-such-host.invalid", {}, "cannot resolve the name"),
        ("203.0.113.9", {}, "no route"),
        ("192.0.2.1", {"source": "203.0.113.9"}, "not an address of this host"),
        ("192.0.2.1", {"source": "2001:db8::1"}, "IP versions differ"),
    ],
)
def test_an_address_that_leads_nowhere_says_why(host, options, words):
    with pytest.raises(rdmapy.AddressError, match=words):
        rdmapy.connect(host, 7471, **options)


@pytest.mark.lab_only
def test_a_silent_host_is_found_by_the_timeout(rdma_link):
    rdma_link.set(loss=1)
    with pytest.raises(TimeoutError, match="did not answer"):
        rdmapy.connect(rdma_link.b.address, 7471, timeout=0.5)


def test_a_port_in_use_is_named(rdma_address):
    with rdmapy.listen(rdma_address, 0) as listener, pytest.raises(rdmapy.AddressError) as caught:
        rdmapy.listen(*listener.address)
    assert caught.value.errno == errno.EADDRINUSE


def test_bad_arguments_are_named(rdma_address):
    for kind, words, arguments, options in (
        (ValueError, "port", (rdma_address, 65536), {}),
        (TypeError, "port", (rdma_address, "7471"), {}),
        (TypeError, "host", (None, 7471), {}),
        (ValueError, "host", ("", 7471), {}),
        (ValueError, "recv_depth", (rdma_address, 7471), {"recv_depth": 0}),
        (TypeError, "pd", (rdma_address, 7471), {"pd": 1}),
        (ValueError, "at most (56|255)", (rdma_address, 7471), {"private_data": bytes(256)}),
    ):
        with pytest.raises(kind, match=words):
            rdmapy.connect(*arguments, **options)


@pytest.mark.concurrency
def test_closing_a_listener_wakes_accept(rdma_address):
    with rdmapy.listen(rdma_address, 0) as listener, in_thread(listener.accept) as accepting:
        with pytest.raises(TimeoutError):
            listener.get_request(timeout=0.1)
        listener.close()
        assert isinstance(accepting.exception(WAIT), rdmapy.ClosedError)

import json
import signal

import pytest

from rdmapy.bench.server import BenchServer
from tests.support.ping import free_port, our_server
from tests.support.processes import RDMAPY, background, invoke_cli
from tests.support.resources import wait_for_listener


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("-s 0", "not a size"),
        ("-s 65M", "not a size"),
        ("-s 64,,1K", "not a size"),
        ("-s 4G", "not a size"),
        ("-t nan", "--duration"),
        ("--operation send", "--operation"),
        ("--listen -s 64", "-s does not go with --listen"),
    ],
)
def test_bad_usage_is_named_and_exits_with_2(arguments, complaint):
    done = invoke_cli("bench", *arguments.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert complaint in done.stderr


@pytest.mark.device
def test_alone_it_measures_this_host_over_a_range_of_sizes():
    done = invoke_cli("bench", "-t", 0.001)
    assert (done.returncode, done.stderr) == (0, "")
    rows = [line.replace(",", "").split() for line in done.stdout.splitlines()[2:10]]
    assert "(the whole " in done.stdout.splitlines()[10]
    assert [int(row[0]) for row in rows] == [64 << shift for shift in range(0, 15, 2)]
    assert all(float(row[1]) > 0 for row in rows)


def test_json_has_a_result_for_each_size_in_order(rdma_address):
    with BenchServer(rdma_address, 0).start() as server:
        options = ("--operation", "read", "-s", "4k,1", "-s", 100, "-t", 0.01)
        done = invoke_cli("bench", "--json", *options, "-p", server.address[1], rdma_address)
    document = json.loads(done.stdout)
    assert (done.returncode, document["operation"], document["address"]) == (
        0,
        "read",
        rdma_address,
    )
    assert [result["size"] for result in document["results"]] == [1, 100, 4096]
    assert document["counters"]["device"] == document["device"]
    for result in document["results"]:
        assert 0 < result["latency_us"]["min"] <= result["latency_us"]["max"]
        rate = result["operations_per_second"] * result["size"]
        assert result["bytes_per_second"] == pytest.approx(rate, rel=0.01)


def test_no_server_and_the_wrong_kind_are_explained(rdma_address):
    done = invoke_cli("bench", "--json", "-p", free_port(), rdma_address)
    error = json.loads(done.stdout)["error"]
    assert (done.returncode, error.get("reason") or 8) == (1, 8)  # iWARP has no reasons
    assert "nothing listens" in error["message"].lower()
    with our_server(rdma_address) as server:
        done = invoke_cli("bench", "-p", server.port, rdma_address)
    assert done.returncode == 1
    assert "Run `rdmapy bench --listen` there" in done.stderr


def test_listen_serves_until_ctrl_c_and_then_prints_its_totals(rdma_address):
    with background([*RDMAPY, "bench", "--listen", "--json", rdma_address]) as server:
        wait_for_listener(7175)
        assert invoke_cli("bench", "-s", 64, "-t", 0.001, rdma_address).returncode == 0
        server.send_signal(signal.SIGINT)
        output, errors = server.communicate(timeout=20)
    assert (server.returncode, errors) == (0, "")
    totals = json.loads(output)
    assert len(totals.pop("port_counters")) == 1
    assert totals == {"address": rdma_address, "port": 7175, "clients": 1, "failed": 0}

import ipaddress
import json
from pathlib import Path

import pytest

from tests.support.processes import invoke_cli


@pytest.mark.device
def test_json_agrees_with_sysfs(rdma_device):
    done = invoke_cli("devices", "--json")
    assert done.returncode == 0
    device = next(d for d in json.loads(done.stdout)["devices"] if d["name"] == rdma_device.name)

    def sysfs(*parts):
        return Path("/sys/class/infiniband", device["name"], *map(str, parts)).read_text().strip()

    assert device["guid"] == sysfs("node_guid")
    assert any(port["gids"] for port in device["ports"])
    for port in device["ports"]:
        folder = f"ports/{port['number']}"
        assert sysfs(folder, "state").lower().endswith(port["state"])
        assert sysfs(folder, "link_layer").lower() == port["link_layer"]
        assert float(sysfs(folder, "rate").split()[0]) == port["rate_gbps"]
        for gid in port["gids"]:
            address = ipaddress.ip_address(sysfs(folder, "gids", gid["index"]))
            assert ipaddress.ip_address(gid["gid"]) == address
            is_v2 = port["pkeys"] and sysfs(folder, "gid_attrs/types", gid["index"]) == "RoCE v2"
            assert (gid["type"] == "roce_v2") == bool(is_v2)  # iWARP has no types or P_Keys
        for entry in port["pkeys"]:
            assert int(sysfs(folder, "pkeys", entry["index"]), 16) == entry["pkey"]


@pytest.mark.lab_only
@pytest.mark.needs("roce")
def test_text_shows_a_port_with_its_tables():
    done = invoke_cli("devices")
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert (done.returncode, done.stderr) == (0, "")
    assert lines[0].startswith("rxe0: GUID ")
    assert lines[1] == "port 1: active, Ethernet, MTU 4096, 2.5 Gb/s, interface lab0"
    assert "GID 1 ::ffff:192.0.2.1 RoCE v2 lab0" in lines
    assert "P_Key 0 0xffff full member" in lines


@pytest.mark.lab_only
@pytest.mark.needs("iwarp")
def test_text_calls_the_gid_of_iwarp_by_its_name():
    printed = invoke_cli("devices").stdout
    assert "  iWARP  lab0" in printed
    assert "InfiniBand" not in printed

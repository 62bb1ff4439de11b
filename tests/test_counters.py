"""Reading counters: from folders laid out as drivers lay them out, and from a real port."""

import threading

import pytest

import rdmapy
from rdmapy._base import counters, sysfs
from rdmapy._base.counters import Kind, Watch, read_counters
from rdmapy.cli.port_counters import describe_counters, format_counters

PORT = sysfs.SysfsPort("hca0", 1)
STANDARD, DRIVER = "ports/1/counters", "ports/1/hw_counters"


@pytest.fixture
def show(tmp_path, monkeypatch):
    monkeypatch.setattr(sysfs, "DEVICES", str(tmp_path))

    def show(folder, **values):
        path = tmp_path / PORT.device / folder
        path.mkdir(parents=True, exist_ok=True)
        for name, value in values.items():
            (path / name).write_text(f"{value}\n")
        return path

    return show


def test_a_name_has_one_meaning_in_all_drivers():
    for kinds in counters._NAMES.values():
        assert all(counters.KIND_OF[n] is kind for kind, names in kinds.items() for n in names)


def test_what_is_no_counter_or_cannot_be_read_is_left_out(show):
    (show(STANDARD, port_rcv_data=2**64 - 1, symbol_error="N/A (no PMA)") / "link_downed").mkdir()
    show(DRIVER, lifespan=10, out_of_buffer=3)
    show("hw_counters", submitted_cmds=5)
    assert read_counters(PORT) == {"port_rcv_data": 2**64 - 1, "out_of_buffer": 3}


def test_the_counters_of_the_device_stand_in_for_a_port_with_none(show):
    show("hw_counters", ip4RetransSegs=4)
    assert read_counters(PORT) == {"ip4RetransSegs": 4}


def test_a_port_with_no_counters_is_not_called_clean(show):
    movement = Watch(PORT).movement()
    assert read_counters(PORT) == {}
    assert describe_counters(movement)["retransmissions"] is None
    assert format_counters(movement).endswith("it has none for errors")


def test_only_what_moved_is_reported_and_by_its_kind(show):
    show(DRIVER, local_ack_timeout_err=7, duplicate_request=1, np_cnp_sent=9, rx_read_requests=0)
    watch = Watch(PORT)
    assert format_counters(watch.movement()).endswith("(the whole port's): no errors counted")
    show(DRIVER, local_ack_timeout_err=9, duplicate_request=2, rx_read_requests=50)
    assert describe_counters(watch.movement()) == {
        "device": "hca0", "port": 1, "scope": "port", "retransmissions": 3,
        "sequence_errors": None, "receiver_not_ready": None, "congestion": 0, "link_errors": None,
        "moved": {"duplicate_request": 1, "local_ack_timeout_err": 2}, "uncertain": [],
    }  # fmt: skip
    assert format_counters(watch.movement()).splitlines() == [
        "counters of hca0 port 1 (the whole port's): packets were lost or late",
        "  retransmissions: duplicate_request +1, local_ack_timeout_err +2",
    ]


def test_a_counter_that_is_full_wraps_or_goes_is_uncertain_and_never_negative(show):
    show(STANDARD, symbol_error=65535, link_downed=250, port_rcv_errors=255)
    folder = show(DRIVER, packet_seq_err=2**32 - 2, out_of_buffer=80, np_cnp_sent=1)
    watch = Watch(PORT)
    show(STANDARD, link_downed=255)
    show(DRIVER, packet_seq_err=3, out_of_buffer=0)
    (folder / "np_cnp_sent").unlink()
    movement = watch.movement()
    assert {name: n for name, n in movement.counts.items() if n} == {
        "link_downed": 5,
        "packet_seq_err": 3,
    }
    assert set(movement.counts) - set(movement.uncertain) == {"port_rcv_errors"}


def test_a_short_cache_is_outwaited_and_a_long_one_admitted(show):
    show(DRIVER, lifespan=500, out_of_buffer=0)
    watch = Watch(PORT)
    threading.Timer(0.01, show, [DRIVER], {"out_of_buffer": 1}).start()
    assert watch.movement().total(Kind.RECEIVER_NOT_READY) == 1
    show(DRIVER, lifespan=10_000)
    assert watch.movement().uncertain == ("out_of_buffer",)


def test_the_hosts_tcp_stands_in_for_soft_iwarp(show, monkeypatch):
    snmp = show(".", node_desc="Software iWARP stack") / "snmp"
    monkeypatch.setattr(counters, "_TCP_STATISTICS", str(snmp))
    lines = "Ip: InHdrErrors\nIp: 4\nTcp: MaxConn RetransSegs InErrs\nTcp: -1 {} 0\n"
    snmp.write_text(lines.format(10))
    watch = Watch(PORT)
    snmp.write_text(lines.format(13))
    described = describe_counters(watch.movement())
    assert (described["scope"], described["moved"]) == ("host_tcp", {"RetransSegs": 3})


def test_a_device_gives_the_counters_of_a_port(rdma_device):
    with rdmapy.open_device(rdma_device.name) as device:
        port = sysfs.SysfsPort(device.name, device.port().number)
        assert device.counters().keys() == device.counters(port.number).keys()
        assert device.counters().keys() == read_counters(port).keys()
        with pytest.raises(ValueError, match="port"):
            device.counters(len(device.ports) + 1)
    with pytest.raises(rdmapy.ClosedError):
        device.counters()

import json
import os
import signal
import threading

import pytest

from rdmapy import nvme
from tests.support.processes import RDMAPY, background, invoke_cli
from tests.support.resources import wait_for_listener

NQN = "nqn.2026-12.test:served"
HOST = "nqn.2026-12.test:host"


def test_it_serves_a_file_whole_until_it_is_told_to_stop(rdma_address, tmp_path):
    image = tmp_path / "image"
    image.write_bytes(b"a" * 1024 + b"tail")
    options = ["-a", rdma_address, "-s", "0", "-n", NQN, "--file", image]
    options += ["--first-controller-id", "0x100"]
    with background([*RDMAPY, "nvme", "serve", *options]) as server:
        line = server.stdout.readline()
        port = int(line.split(":")[-2])
        assert line == f"serving {NQN} on {rdma_address}:{port}: 2 blocks of 512 bytes\n"
        with nvme.connect(rdma_address, port=port, subsystem=NQN, queue_depth=2) as controller:
            assert controller.info.controller_id == 0x100
            controller.namespace(1).write(1, b"b" * 512)
            server.send_signal(signal.SIGTERM)
            assert server.communicate(timeout=20) == ("", "")
    assert server.returncode == 0
    assert image.read_bytes() == b"a" * 512 + b"b" * 512 + b"tail"


def test_it_demands_the_secrets_in_its_files(rdma_address, tmp_path):
    key, own = nvme.Secret.generate(), nvme.Secret.generate()
    (tmp_path / "key").write_text(f"\ufeff{key.reveal()}\r\n\r\n")
    (tmp_path / "own").write_text(own.reveal())
    options = [
        *(
            "-a",
            rdma_address,
            "-s",
            "0",
            "-n",
            NQN,
            "--allow-host",
            HOST,
            "--dhchap-hash",
            "sha384",
        ),
        *("--dhchap-secret-file", tmp_path / "key", "--dhchap-ctrl-secret-file", tmp_path / "own"),
    ]
    with background([*RDMAPY, "nvme", "serve", *options]) as server:
        port = int(server.stdout.readline().split(":")[-2])
        names = {"port": port, "subsystem": NQN, "host_nqn": HOST, "queue_depth": 2}
        with pytest.raises(nvme.AuthenticationError):
            nvme.connect(rdma_address, **names, dhchap_secret=own)
        secrets = {"dhchap_secret": key, "dhchap_controller_secret": own}
        with nvme.connect(rdma_address, **names, **secrets) as controller:
            assert controller.namespace(1).read(0) == bytes(512)


def test_it_rejects_with_the_status_given_until_ctrl_c(rdma_address):
    statuses = []

    def knock():
        wait_for_listener(4477)
        try:
            nvme.open_queue(rdma_address, port=4477, depth=1)
        except nvme.ConnectRejected as error:
            statuses.append(error.nvme_status)
        finally:
            os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=knock).start()
    options = ["-a", rdma_address, "-s", 4477, "-n", NQN, "--size", "2M", "--json"]
    done = invoke_cli("nvme", "serve", *options, "--reject", "invalid-ord")
    assert (done.returncode, statuses) == (0, [nvme.CMStatus.INVALID_ORD])
    assert json.loads(done.stdout) == {
        "address": rdma_address,
        "port": 4477,
        "subsystem": NQN,
        "size": 2 << 20,
        "block_size": 512,
    }


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--size", "lots"], "not a number of bytes"),
        (["--size", "1000"], "multiple of 512"),
        (["--size", "0"], "size must be from 512"),
        (["--size", "1M", "--file", "image"], "either --size or --file"),
        (["--file", "missing/image"], "No such file"),
        (["--reject", "65536"], "no-resources"),
        (["--reject", "busy"], "no-resources"),
        (["--block-size", "520"], "power of two"),
        (["-n", nvme.DISCOVERY_NQN], "already"),
        (["--first-controller-id", "0"], "first_controller_id must be from 1"),
        (["--dhchap-secret", "DHHC-1:00:" + "A" * 42 + "CtVQoZ:"], "--allow-host"),
        (["--dhchap-dhgroup", "null"], "need --dhchap-secret"),
        (["-a", ""], "address is empty"),
    ],
)
def test_bad_usage_is_explained(options, complaint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = invoke_cli("nvme", "serve", "-a", "192.0.2.1", "-n", NQN, *options)
    assert (done.returncode, done.stdout) == (2, "")
    assert complaint in done.stderr
    assert list(tmp_path.iterdir()) == []

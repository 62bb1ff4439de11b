"""What tests do with Linux's host, beyond `lab.KernelHost`."""

import json
import mmap
import os

from tests.support.processes import run


def nvme_cli(verb, host, target, *options):
    where = ["-t", "rdma", "-a", target.address, "-s", str(target.port)]
    return run(["nvme", verb, *where, "-q", host.host_nqn, "-I", str(host.host_id), *options])


def discovered(host, target):
    done = nvme_cli("discover", host, target, "-o", "json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["records"]


def read_directly(disk, offset, length=4096):
    with open(os.open(disk, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as device:
        pages = mmap.mmap(-1, length)
        os.preadv(device.fileno(), [pages], offset)
    return pages[:]

"""Our own host, pointed at a scripted target."""

from rdmapy import nvme


def connect(target, **options):
    """Without keep-alives unless asked for, so that a test sees only its own commands."""
    options = {"subsystem": target.subsystem, "queue_depth": 4, "keep_alive": None, **options}
    return nvme.connect(target.address, port=target.port, **options)


def open_queue(target, *, depth=None, **fields):
    request = nvme.CMRequest(**{"host_rq_size": 4, "host_sq_size": 3, **fields})
    return nvme.open_queue(target.address, port=target.port, request=request, depth=depth)


def discover(target, **options):
    return nvme.discover(target.address, port=target.port, **options)

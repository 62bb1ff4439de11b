"""What needs no device: the shape of the API, and its arguments."""

import inspect

import pytest

from rdmapy import aio, nvme


def calls(kind):
    members = {name: getattr(kind, name) for name in dir(kind) if not name.startswith("_")}
    return {
        name: (inspect.iscoroutinefunction(member), inspect.signature(member).parameters)
        if callable(member)
        else "property"
        for name, member in members.items()
    }


@pytest.mark.parametrize("package", [nvme, aio.nvme], ids=["blocking", "asyncio"])
def test_a_namespace_and_a_request_have_the_calls_of_the_plain_ones(package):
    assert calls(package.MultipathNamespace) == calls(package.Namespace) | {"path": "property"}
    assert calls(package.MultipathRequest) == calls(package.Request)


@pytest.mark.parametrize(
    ("addresses", "options", "complaint"),
    [
        ([], {}, "from 1 to 64"),
        ([("192.0.2.1", 4420)] * 65, {}, "from 1 to 64"),
        (("192.0.2.1", 4420), {}, "list of .host, port."),
        ([("192.0.2.1", 0)], {}, "port"),
        ([("192.0.2.1", 4420)], {"port": 4421}, "its own port"),
        ([("192.0.2.1", 4420)], {"reconnect_delay": 0}, "reconnect_delay"),
        ([("192.0.2.1", 4420)], {"quiesce_time": float("nan")}, "quiesce_time"),
        ([("192.0.2.1", 4420)], {"queue_depth": 0}, "queue_depth"),
        ([("192.0.2.1", 4420)], {"keep_alvie": 1}, "keep_alvie"),
        ([("192.0.2.1", 4420)], {"dhchap_secret": "hush"}, "dhchap_secret: a secret has the form"),
    ],
)
def test_bad_arguments_are_refused(addresses, options, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        nvme.connect_paths(addresses, subsystem="nqn.2026-12.test:open", **options)

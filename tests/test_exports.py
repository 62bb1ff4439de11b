import dataclasses
import importlib
import inspect
import pickle
import typing

import pytest

import rdmapy
from rdmapy import mad, nvme
from tests.support.processes import run_python

PACKAGES = [
    f"rdmapy{suffix}"
    for suffix in ("", ".aio", ".aio.gsi", ".aio.nvme", ".gsi", ".lab", ".mad", ".nvme", ".testing")
]


def classes_of(path):
    package = importlib.import_module(path)
    things = (getattr(package, name) for name in package.__all__)
    return [thing for thing in things if isinstance(thing, type)]


@pytest.mark.parametrize("path", PACKAGES)
def test_every_class_shows_and_pickles_under_its_public_path(path):
    for kind in classes_of(path):
        assert kind.__module__ == path, kind
        assert pickle.dumps(kind, 0).startswith(f"c{path}\n{kind.__name__}\n".encode())
        assert pickle.loads(pickle.dumps(kind)) is kind


@pytest.mark.parametrize(
    ("module", "name", "shown"),
    [
        ("rdmapy.errors", "TimedOut", "rdmapy.TimedOut"),
        ("rdmapy.lab.errors", "LabError", "rdmapy.lab.LabError"),
        ("rdmapy.gsi.table", "UnknownPKey", "rdmapy.gsi.UnknownPKey"),
        ("rdmapy.nvme.host.errors", "CommandError", "rdmapy.nvme.CommandError"),
    ],
)
def test_a_traceback_has_the_public_path_of_an_error_that_was_never_asked_for(module, name, shown):
    done = run_python(f"from {module} import {name} as kind; raise kind.__new__(kind)")
    assert done.stderr.splitlines()[-1].partition(":")[0] == shown


@pytest.mark.parametrize("path", PACKAGES)
def test_the_hints_of_every_dataclass_resolve(path):
    for kind in filter(dataclasses.is_dataclass, classes_of(path)):
        assert {field.name for field in dataclasses.fields(kind)} <= {*typing.get_type_hints(kind)}


def test_hints_mean_what_they_did_where_the_class_was_defined():
    assert typing.get_type_hints(nvme.LoadResult)["error"] == rdmapy.RdmaError | None
    assert typing.get_type_hints(mad.Rej)["reason"] is rdmapy.RejectReason


def test_the_source_of_a_method_is_found():
    assert "def recv(" in inspect.getsource(rdmapy.Connection.recv)


def test_a_package_loads_no_more_than_the_name_that_is_used():
    script = """
        import sys, rdmapy
        rdmapy.TimedOut, rdmapy.lab.inside, rdmapy.nvme.Status
        print({"rdmapy.verbs", "rdmapy.lab.launch", "rdmapy.nvme.host"} & {*sys.modules})
    """
    assert run_python(script, check=True).stdout == "set()\n"


def test_a_package_pickles_by_name():
    assert pickle.loads(pickle.dumps(nvme)) is nvme


def test_dir_lists_the_public_names_and_the_subpackages():
    assert {*dir(rdmapy)} == {*rdmapy.__all__, "aio", "gsi", "lab", "mad", "nvme"}

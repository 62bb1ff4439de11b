"""The comparison lets additions through, and nothing else."""

import sys
import types

import click
import pytest

from tests.support import compatibility

CALL = "sample:f(a, b=1, *, c=None)"
ENUM = "import enum\nclass E(enum.IntEnum): "
DATACLASS = "import dataclasses\n@dataclasses.dataclass(frozen=True)\nclass C: "


@pytest.fixture
def breaks(monkeypatch):
    def breaks(promise, source):
        module = types.ModuleType("sample")
        monkeypatch.setitem(sys.modules, "sample", module)
        exec(source, vars(module))
        return "\n".join(compatibility.python_breaks([promise]))

    return breaks


@pytest.mark.parametrize(
    ("promise", "source"),
    [
        (CALL, "def f(a, b=1, *, c=None): ...\ndef new(): ..."),
        (CALL, "def f(a, b=1, *, new=0, c=None): ..."),
        (CALL, "def f(a=0, b=1.0, new=0, c=None, **more): ..."),
        (CALL, "import functools\n@functools.cache\ndef f(a, b=1, *, c=None): ..."),
        (CALL, "def f(a, b=1, *, c=None): ...\nf.__module__ = 'elsewhere'"),
        ("sample:f(a, /)", "def f(renamed): ..."),
        ("sample:f(a=C(x=2))", DATACLASS + "x: int = 0; new: int = 0\ndef f(a=C(2)): ..."),
        ("sample:C.clear(self)", "class C(list): ..."),
        ("sample:E.A = 1", ENUM + "NEW = 0; A = 1"),
        ("sample:C is a builtins:OSError", "class C(TimeoutError): ..."),
        ("sample:C has the fields x", DATACLASS + "x: int; new: int = 0"),
        ("sample:C.x is an attribute", "class C: x: int"),
        ("sample:C.x is an attribute", "class C: x = property()"),
        ("sample:C.x is an attribute", "class C: __slots__ = ('x',)"),
    ],
)
def test_a_compatible_change_passes(breaks, promise, source):
    assert breaks(promise, source) == ""


@pytest.mark.parametrize(
    ("promise", "source", "complaint"),
    [
        (CALL, "", "gone"),
        ("sample.lost:f()", "", "gone"),
        (CALL, "__all__ = []\ndef f(a, b=1, *, c=None): ...", "not in __all__"),
        (CALL, "import os as f", "cannot be called"),
        (CALL, "def f(a, b=2, *, c=None): ...", "default of b is now 2"),
        (CALL, "def f(a, b=1, *, c=0): ...", "default of c is now 0"),
        (CALL, "def f(a, b, *, c=None): ...", "b is now required"),
        (CALL, "def f(a, b=1): ...", "c is gone"),
        (CALL, "def f(a): ...", "b can no longer be given by position"),
        (CALL, "def f(a, *, b=1, c=None): ...", "b can no longer be given by position"),
        (CALL, "def f(a, /, b=1, *, c=None): ...", "a can no longer be given by name"),
        (CALL, "def f(z, b=1, *, c=None): ...", "z has taken the place of a"),
        (CALL, "def f(b=1, a=0, *, c=None): ...", "b has taken the place of a"),
        (CALL, "def f(a, b=1, *, c=None, new): ...", "new is new and required"),
        (CALL, "def f(*arguments, **options): ...", "by position"),
        (CALL, "async def f(a, b=1, *, c=None): ...", "now async"),
        ("async sample:f()", "def f(): ...", "no longer async"),
        ("sample:f(**options)", "def f(): ...", "**options is gone"),
        ("sample:C.m(self)", "class C: m = property()", "cannot be called"),
        ("sample:C.m()", "class C:\n def m(self): ...", "self is new and required"),
        ("sample:C.__enter__ exists", "class C: ...", "gone"),
        ("sample:E.A = 1", ENUM + "A = 2", "now 2"),
        ("sample:NAME = 'a'", "NAME = 'b'", "now 'b'"),
        ("sample:C is a builtins:OSError", "class C(Exception): ...", "lost that base"),
        ("sample:A is sample:B", "class A: ...\nclass B: ...", "two objects"),
        ("sample:C has the fields x, y", DATACLASS + "x: int", "lost y"),
        ("sample:C.x is an attribute", "class C: ...", "gone"),
        ("sample:C.x is an attribute", "class C:\n def x(self): ...", "now a method"),
    ],
)
def test_an_incompatible_change_fails(breaks, promise, source, complaint):
    assert complaint in breaks(promise, source)


def tool(**changes):
    parameters = {
        "host": click.Argument(["host"], required=False),
        "count": click.Option(["-c", "--count"], default=1),
        "name": click.Option(["-n"], required=True, multiple=True),
        "mode": click.Option(["--mode"], type=click.Choice(["a", "b"])),
    } | changes
    command = click.Command("go", params=list(filter(None, parameters.values())))
    return compatibility.describe_commands(click.Group(commands=[command]), "tool")


def test_a_new_option_spelling_or_choice_passes():
    now = tool(
        new=click.Option(["--new"]),
        name=click.Option(["-n", "--name"], required=True, multiple=True),
        mode=click.Option(["--mode"], type=click.Choice(["a", "b", "c"])),
    )
    assert list(compatibility.command_breaks(tool(), now)) == []


@pytest.mark.parametrize(
    ("now", "complaint"),
    [
        ({"tool": {}}, "tool go: it is gone"),
        (tool(host=None), "argument 1: it is gone"),
        (tool(host=click.Argument(["host"])), "now required"),
        (tool(count=click.Option(["--count"], default=1)), "-c: it is gone"),
        (tool(count=click.Option(["-c", "--count"], default=2)), "default is now 2"),
        (tool(count=click.Option(["-c", "--count"], is_flag=True)), "takes 0 values"),
        (tool(name=click.Option(["-n"], required=True)), "no longer be repeated"),
        (tool(mode=click.Option(["--mode"], type=click.Choice(["a"]))), "takes only"),
        (tool(new=click.Option(["--new"], required=True)), "new and required"),
    ],
)
def test_an_incompatible_command_fails(now, complaint):
    assert complaint in "\n".join(compatibility.command_breaks(tool(), now))


def test_keys_are_found_at_every_depth_and_in_any_item():
    document = {"a": [{"b": 1}, {"c": {"d": None}}], "e": []}
    assert compatibility.key_paths(document) == {".a", ".a[].b", ".a[].c", ".a[].c.d", ".e"}

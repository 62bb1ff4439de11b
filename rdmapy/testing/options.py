"""The options whose names a suite may have thought of too.

They are added once the first conftests have added theirs, and give way to those. So they are read
with `option`, never from `config.option`.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import pytest

from rdmapy._base import units

_OPTIONS: dict[str, dict[str, Any]] = {
    "--rdma-device": {"metavar": "NAME", "help": "The device for the rdma_device fixture."},
    "--rdma-address": {"metavar": "IP", "help": "The address for rdma_address and rdma_pair."},
    "--nvme-target": {
        "metavar": "HOST[:PORT]",
        "help": "A real target for the nvme_* fixtures, in place of the lab's.",
    },
    "--nvme-subsystem": {"metavar": "NQN", "help": "Its subsystem, if it has several."},
    "--nvme-namespace": {
        "type": units.integer,
        "metavar": "NSID",
        "help": "Its namespace (the first usable one).",
    },
    "--nvme-host-nqn": {"metavar": "NQN", "help": "The host NQN that it admits."},
    "--nvme-allow-writes": {
        "action": "store_true",
        "help": "Let tests destroy the target's data. Otherwise those that try are skipped.",
    },
}


class _Added(NamedTuple):
    flag: str
    dest: str


# For each run, what each option is called in it, and the values that later ones have displaced.
_added: weakref.WeakKeyDictionary[pytest.Config, dict[str, _Added]] = weakref.WeakKeyDictionary()
_displaced: weakref.WeakKeyDictionary[pytest.Config, dict[str, Any]] = weakref.WeakKeyDictionary()


def option(config: pytest.Config, flag: str) -> Any:
    """The value of our option that is usually called `flag`."""
    return _displaced.get(config, {}).get(flag, config.getoption(spelling(config, flag), None))


def spelling(config: pytest.Config, flag: str) -> str:
    return _added[config][flag].flag if config in _added else flag


def add_options(config: pytest.Config, parser: pytest.Parser, arguments: Sequence[str]) -> None:
    """Add them, once. A flag or a dest that is taken gets "rdmapy" in front."""
    if config in _added:
        return
    added = _added[config] = {}
    dests = set(vars(config.option))
    # Before pytest 9, that has only options with a default. An error comes again in its own time.
    with contextlib.suppress(pytest.UsageError):
        dests.update(vars(parser.parse_known_args(list(arguments))))
    for flag, settings in _OPTIONS.items():
        spelt = _prefixed(flag) if _is_declared(config, flag) else flag
        dest = _dest(_prefixed(flag) if _dest(spelt) in dests else spelt)
        parser.getgroup("rdmapy").addoption(spelt, dest=dest, **settings)
        added[flag] = _Added(spelt, dest)


def give_way_to_late_options(config: pytest.Config, parser: pytest.Parser) -> None:
    """A conftest that is found after the parsing may still add options, which keep their defaults.

    pytest would refuse one that is named like ours, and cannot take ours away again.
    """

    def add_late(add: Callable[..., None], *flags: str, **settings: Any) -> None:
        dest = settings.get("dest") or _dest(next((f for f in flags if f[:2] == "--"), ""))
        clashes = {
            flag: ours
            for flag, ours in _added[config].items()
            if ours.flag in flags or ours.dest == dest
        }
        if not clashes:
            add(*flags, **settings)
            return
        implied = {"store_true": False, "store_false": True}.get(settings.get("action", ""))
        value = settings.get("default", implied)
        for flag, ours in clashes.items():
            given = _displaced.setdefault(config, {}).setdefault(flag, option(config, flag))
            if given and ours.flag in flags:  # whoever typed the flag may have meant theirs
                value = given
            setattr(config.option, ours.dest, value)
        setattr(config.option, dest, value)
        if free := [flag for flag in flags if not _is_declared(config, flag)]:
            add(*free, **{**settings, "dest": dest})

    def get_group(*arguments: Any, **keywords: Any) -> Any:
        return wrapped(type(parser).getgroup(parser, *arguments, **keywords))

    def wrapped(owner: Any) -> Any:
        owner.addoption = functools.partial(add_late, type(owner).addoption.__get__(owner))
        return owner

    wrapped(parser).getgroup = get_group


def preview(config: pytest.Config, arguments: Sequence[str]) -> dict[str, Any]:
    """What `arguments` give our flags, before pytest has parsed them."""
    reader = _Reader(add_help=False, allow_abbrev=False, fromfile_prefix_chars="@")
    for flag, settings in _OPTIONS.items():
        how: dict[str, Any] = {"action": "store_true"} if "action" in settings else {"nargs": "?"}
        reader.add_argument(*{spelling(config, flag), _prefixed(flag)}, dest=flag, **how)
    found = argparse.Namespace()
    with contextlib.suppress(pytest.UsageError):
        reader.parse_known_args(arguments, found)
    return vars(found)


def keep_values_from_paths(config: pytest.Config, arguments: Sequence[str]) -> None:
    """pytest takes the word after a flag that it does not know yet for a path to look in."""
    paths = config.known_args_namespace.file_or_dir
    for value in preview(config, arguments).values():
        if value in paths and not os.path.exists(value.partition("::")[0] or value):
            paths.remove(value)


class _Reader(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise pytest.UsageError(message)


def _is_declared(config: pytest.Config, flag: str) -> bool:
    """`getoption` turns a declared flag into its dest, and takes any other name for a dest."""
    setattr(config.option, flag, undeclared := object())
    try:
        return config.getoption(flag, None) is not undeclared
    finally:
        delattr(config.option, flag)


def _prefixed(flag: str) -> str:
    return f"--rdmapy{flag[1:]}"


def _dest(flag: str) -> str:
    return flag[2:].replace("-", "_")

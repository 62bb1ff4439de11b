"""Describes the public API, as lines to pin and as a reference. `tools/reference` writes both."""

import dataclasses
import enum
import importlib
import inspect
import re
from pathlib import Path

import click

from rdmapy.cli import main

ROOT = Path(__file__).parents[2]
PINNED, REFERENCE = ROOT / "tests" / "api.txt", ROOT / "docs" / "api.md"
MODULES = [
    f"rdmapy{suffix}"
    for suffix in ("", ".aio", ".aio.gsi", ".aio.nvme", ".gsi", ".lab", ".mad", ".nvme")
]
# Other classes, dataclasses apart, come from a method or a function and have no public constructor.
CONSTRUCTED = {
    "BufferCache", "BufferPool", "CMChannel", "FastRegPool", "GsiPort", "KernelTarget", "Link",
    "RegistrationCache", "Target", "Tracker",
}  # fmt: skip
SPECIAL = ("__aenter__", "__enter__", "__getitem__", "__iter__", "__len__", "__await__")


class _Text(str):
    __repr__ = str.__str__


def _default(value):
    """Alike on every version of Python."""
    if value is inspect.Parameter.empty:
        return value
    if isinstance(value, enum.Enum):
        return _Text(f"{type(value).__name__}.{value.name}" if value.name else int(value))
    if isinstance(value, type):
        return _Text(value.__name__)
    plain = isinstance(value, int | float | str | bytes | tuple | None)
    return value if plain else _Text("...")


def signature(function, *, typed):
    def annotation(text):
        if not typed or not isinstance(text, str):
            return inspect.Parameter.empty
        return _Text(text)

    whole = inspect.signature(function)
    parameters = [
        each.replace(annotation=annotation(each.annotation), default=_default(each.default))
        for each in whole.parameters.values()
        if each.name not in ("self", "cls") and not each.name.startswith("_")
    ]
    returns = annotation(None if isinstance(function, type) else whole.return_annotation)
    return str(whole.replace(parameters=parameters, return_annotation=returns))


def members(kind):
    """The public methods and properties that rdmapy's own classes give `kind`."""
    found = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("rdmapy") and "_native" not in base.__module__:
            found.update(
                (name, member)
                for name, member in vars(base).items()
                if (not name.startswith("_") or name in SPECIAL)
                and (
                    inspect.isfunction(member)
                    or isinstance(member, property | classmethod | staticmethod)
                )
            )
    return sorted(found.items())


def attributes(kind):
    """Those that are declared, or listed under "Attributes:" in a docstring."""
    names = set()
    for base in kind.__mro__:
        if base.__module__.startswith("rdmapy"):
            names.update(inspect.get_annotations(base))
            listed = (inspect.cleandoc(base.__doc__ or "")).partition("Attributes:\n")[2]
            names.update(re.findall(r"^    (\w+):", listed.partition("\n\n")[0], re.MULTILINE))
    return sorted(name for name in names if not name.startswith("_"))


def heading(name, thing, *, typed):
    if isinstance(thing, property):
        returns = thing.fget.__annotations__.get("return")
        return f"{name}: {returns}" if typed and returns else name
    thing = getattr(thing, "__func__", thing)
    if inspect.isfunction(inspect.unwrap(thing)):
        prefix = "async " if inspect.iscoroutinefunction(thing) else ""
        return f"{prefix}{name}{signature(thing, typed=typed)}"
    if isinstance(thing, type) and (
        dataclasses.is_dataclass(thing) or thing.__name__ in CONSTRUCTED
    ):
        return f"{name}{signature(thing, typed=typed)}"
    return name if callable(thing) else f"{name} = {thing!r}"


def exported():
    for path in MODULES:
        module = importlib.import_module(path)
        yield module, [(name, getattr(module, name)) for name in sorted(module.__all__)]


def public_bases(kind):
    public = {id(thing) for _, things in exported() for _, thing in things}
    return [
        base.__name__
        for base in kind.__mro__[1:]
        if id(base) in public or (base.__module__ == "builtins" and base is not object)
    ]


def command_lines(command, path):
    for parameter in command.params:
        words = parameter.opts if isinstance(parameter, click.Option) else [parameter.name.upper()]
        yield from (f"{path} {word}" for word in (*words, *parameter.secondary_opts))
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from command_lines(command.get_command(context, name), f"{path} {name}")


def pinned_lines():
    for module, things in exported():
        for short, thing in things:
            name = f"{module.__name__}.{short}"
            yield heading(name, thing, typed=False)
            if not isinstance(thing, type):
                continue
            yield from (f"{name} is a {base}" for base in public_bases(thing))
            if issubclass(thing, enum.Enum):
                yield from (f"{name}.{k} = {v.value!r}" for k, v in thing.__members__.items())
            elif not dataclasses.is_dataclass(thing):
                yield from (f"{name}.{attribute}" for attribute in attributes(thing))
            yield from (heading(f"{name}.{k}", v, typed=False) for k, v in members(thing))
    yield from command_lines(main, "$ rdmapy")


def pinned():
    return "".join(f"{line}\n" for line in dict.fromkeys(pinned_lines()))


def prose(thing):
    """A docstring as Markdown."""
    text = inspect.cleandoc(getattr(thing, "__func__", thing).__doc__ or "")
    text = re.sub(r"^(Args|Attributes|Raises|Returns):$", r"\1:\n", text, flags=re.MULTILINE)
    return re.sub(r"^    ([\w.]+(?:, \w+)*): ", r"- `\1`: ", text, flags=re.MULTILINE)


def reference_parts():
    yield "# API reference\n\nBuilt from the docstrings by `tools/reference`."
    for module, things in exported():
        yield f"## {module.__name__}\n\n{prose(module)}"
        for name, thing in things:
            title = heading(name, thing, typed=True)
            yield f"### {name}" + (f"\n\n`{title}`" if title != name else "")
            if not callable(thing):
                continue
            yield prose(thing)
            if not isinstance(thing, type):
                continue
            if issubclass(thing, enum.Enum):
                yield ", ".join(f"`{k}` {v.value!r}" for k, v in thing.__members__.items())
                continue
            bases = [base for base in public_bases(thing) if not base.endswith("Exception")]
            if bases:
                yield "Also: " + ", ".join(f"`{base}`" for base in bases) + "."
            for key, member in members(thing):
                if key not in SPECIAL:
                    yield f"**`{heading(key, member, typed=True)}`**\n{prose(member)}".strip()


def reference():
    return "\n\n".join(filter(None, reference_parts())) + "\n"


if __name__ == "__main__":
    PINNED.write_text(pinned())
    REFERENCE.write_text(reference())

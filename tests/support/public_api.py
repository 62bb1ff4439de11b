"""Describes the public API as docs/api.md, which `tools/reference` writes."""

import collections
import dataclasses
import enum
import importlib
import inspect
import re
from pathlib import Path

REFERENCE = Path(__file__).parents[2] / "docs" / "api.md"
MODULES = [
    f"rdmapy{suffix}"
    for suffix in ("", ".aio", ".aio.gsi", ".aio.nvme", ".gsi", ".lab", ".mad", ".nvme", ".testing")
]
# Other classes, dataclasses apart, come from a method or a function and have no public constructor.
CONSTRUCTED = {
    "BufferCache", "BufferPool", "CMChannel", "FastRegPool", "GsiPort", "KernelHost",
    "KernelTarget", "Link", "RegistrationCache", "Switch", "Target", "Tracker",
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


def signature(function):
    # A field has its annotation as it was written. From Python 3.14, `__init__` has its value.
    fields = dataclasses.fields(function) if dataclasses.is_dataclass(function) else ()
    written = {field.name: field.type for field in fields}

    def annotation(text):
        if not isinstance(text, str):
            return inspect.Parameter.empty
        return _Text(text)

    whole = inspect.signature(function)
    parameters = [
        each.replace(
            annotation=annotation(written.get(each.name, each.annotation)),
            default=_default(each.default),
        )
        for each in whole.parameters.values()
        if each.name not in ("self", "cls") and not each.name.startswith("_")
    ]
    returns = annotation(None if isinstance(function, type) else whole.return_annotation)
    return str(whole.replace(parameters=parameters, return_annotation=returns))


def members(kind):
    """The public methods and properties that rdmapy's own classes, C ones too, give `kind`."""
    found = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("rdmapy"):
            found.update(
                (name, member)
                for name, member in vars(base).items()
                if (not name.startswith("_") or name in SPECIAL)
                and (inspect.isroutine(member) or isinstance(member, property))
            )
    return sorted(found.items())


def heading(name, thing):
    if isinstance(thing, property):
        returns = thing.fget.__annotations__.get("return")
        return f"{name}: {returns}" if returns else name
    thing = getattr(thing, "__func__", thing)
    if inspect.isroutine(inspect.unwrap(thing)):
        prefix = "async " if inspect.iscoroutinefunction(thing) else ""
        return f"{prefix}{name}{signature(thing)}"
    if isinstance(thing, type) and (
        dataclasses.is_dataclass(thing) or thing.__name__ in CONSTRUCTED
    ):
        return f"{name}{signature(thing)}"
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


def prose(thing):
    """A docstring as Markdown."""
    text = inspect.cleandoc(getattr(thing, "__func__", thing).__doc__ or "")
    text = text.removesuffix("\n\nPYTEST_DONT_REWRITE")
    text = re.sub(r"^(Args|Attributes|Raises|Returns):$", r"\1:\n", text, flags=re.MULTILINE)
    return re.sub(r"^    ([\w.]+(?:, \w+)*): ", r"- `\1`: ", text, flags=re.MULTILINE)


def index():
    """A paragraph for each module. An anchor is its heading's text, and a number if that recurs."""
    seen = collections.Counter()

    def link(title):
        slug = re.sub(r"[^\w-]", "", title.lower())
        seen[slug] += 1
        return f"[{title}](#{slug}" + (f"-{seen[slug] - 1})" if seen[slug] > 1 else ")")

    for module, things in exported():
        yield f"**{link(module.__name__)}**\n" + ",\n".join(link(name) for name, _ in things)


def reference_parts():
    yield "# API reference\n\nBuilt from the docstrings by `tools/reference`."
    yield "## Index"
    yield from index()
    for module, things in exported():
        yield f"## {module.__name__}\n\n{prose(module)}"
        for name, thing in things:
            title = heading(name, thing)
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
                    yield f"**`{heading(key, member)}`**\n{prose(member)}".strip()


def reference():
    return "\n\n".join(filter(None, reference_parts())) + "\n"


if __name__ == "__main__":
    REFERENCE.write_text(reference())

"""Says how today's code breaks a promise that a release made. Additions break none.

Names are looked up as a program would look them up, so neither the file that defines one nor the
language that it is written in matters.
"""

import ast
import dataclasses
import enum
import inspect
import pkgutil
import re
from inspect import Parameter

import click

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
NAMED = (Parameter.KEYWORD_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
NO_DEFAULT = Parameter.empty


class Broken(Exception):
    pass


def require(condition, complaint):
    if not condition:
        raise Broken(complaint)


def literal(value):
    """A value as source text, alike on every version of Python."""
    if isinstance(value, enum.Enum):
        # The signature of a C method can give only the number.
        name = f"{type(value).__name__}.{value.name}"
        return repr(value.value) if isinstance(value, int) else name
    if isinstance(value, float) and value.is_integer():
        return repr(int(value))
    if isinstance(value, type):
        return value.__name__
    if dataclasses.is_dataclass(value):
        # Fields at their defaults are left out, so that the class can gain more.
        given = [f.name for f in dataclasses.fields(value) if getattr(value, f.name) != f.default]
        fields = ", ".join(f"{name}={literal(getattr(value, name))}" for name in given)
        return f"{type(value).__name__}({fields})"
    return "..." if repr(value).startswith("<") else repr(value)


def find(path):
    """`path` is `module:name` or `module:Class.member`."""
    module, _, name = path.partition(":")
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise Broken(f"it is gone: {error}") from None
    name = name.partition(".")[0]
    exported = getattr(pkgutil.resolve_name(f"{module}:"), "__all__", [name])
    require(name in exported, f"{name} is not in __all__")
    return found


def parse_parameters(text):
    """The parameters of a signature such as `(a, *, b=1)`, with defaults as source text."""
    parsed = ast.parse(f"def f{text}: ...").body[0].args
    defaults = [None] * (len(parsed.posonlyargs + parsed.args) - len(parsed.defaults))
    defaults += [*parsed.defaults, None, *parsed.kw_defaults, None]
    declared = [
        *((each, Parameter.POSITIONAL_ONLY) for each in parsed.posonlyargs),
        *((each, Parameter.POSITIONAL_OR_KEYWORD) for each in parsed.args),
        (parsed.vararg, Parameter.VAR_POSITIONAL),
        *((each, Parameter.KEYWORD_ONLY) for each in parsed.kwonlyargs),
        (parsed.kwarg, Parameter.VAR_KEYWORD),
    ]
    return [
        Parameter(each.arg, kind, default=ast.unparse(default) if default else NO_DEFAULT)
        for (each, kind), default in zip(declared, defaults, strict=True)
        if each
    ]


def successor(old, position, parameters):
    """The parameter that now gets the argument which `old` got."""
    if old.kind in VARIADIC:
        new = next((each for each in parameters if each.kind == old.kind), None)
        require(new, f"{old} is gone")
    elif old.kind == Parameter.KEYWORD_ONLY:
        new = next((each for each in parameters if each.name == old.name), None)
        require(new and new.kind in NAMED, f"{old.name} is gone")
    else:
        new = parameters[position] if position < len(parameters) else None
        require(new and new.kind in POSITIONAL, f"{old.name} can no longer be given by position")
        # Nobody passes self by name, and a C method cannot take it so.
        if old.kind == Parameter.POSITIONAL_OR_KEYWORD and old.name != "self":
            require(new.name == old.name, f"{new.name} has taken the place of {old.name}")
            require(new.kind == old.kind, f"{old.name} can no longer be given by name")
    return new


def check_call(prefix, path, signature):
    function = find(path)
    require(callable(function), "it cannot be called")
    is_async = inspect.iscoroutinefunction(function)
    require(is_async == bool(prefix), "it is now async" if is_async else "it is no longer async")
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        raise Broken("it shows no signature; in C, begin its docstring with one") from None
    known = set()
    for position, old in enumerate(parse_parameters(signature)):
        new = successor(old, position, parameters)
        known.add(new.name)
        if old.default is not NO_DEFAULT:
            require(new.default is not NO_DEFAULT, f"{old.name} is now required")
            default = literal(new.default)
            require(default == old.default, f"the default of {old.name} is now {default}")
    for new in parameters:
        optional = new.default is not NO_DEFAULT or new.kind in VARIADIC
        require(optional or new.name in known, f"{new.name} is new and required")


def check_value(path, expected):
    value = find(path)
    now = literal(value.value if isinstance(value, enum.Enum) else value)
    require(now == expected, f"it is now {now}")


def check_base(path, base):
    kind = find(path)
    require(isinstance(kind, type), "it is not a class")
    require(issubclass(kind, pkgutil.resolve_name(base)), "it has lost that base")


def check_fields(path, names):
    kind = find(path)
    require(dataclasses.is_dataclass(kind), "it is not a dataclass")
    lost = set(names.split(", ")) - {field.name for field in dataclasses.fields(kind)}
    require(not lost, f"it has lost {', '.join(sorted(lost))}")


def declared_attributes(kind):
    """What only instances have is known from annotations, and from "Attributes:" in docstrings."""
    for base in kind.__mro__:
        yield from inspect.get_annotations(base)
        listed = inspect.cleandoc(base.__doc__ or "").partition("Attributes:\n")[2]
        yield from re.findall(r"^    (\w+):", listed.partition("\n\n")[0], re.MULTILINE)


def check_attribute(path):
    owner, _, name = path.rpartition(".")
    kind = find(owner)
    require(hasattr(kind, name) or name in declared_attributes(kind), "it is gone")
    member = getattr(kind, name, None)
    require(not callable(member) or isinstance(member, type), "it is now a method")


def check_alias(path, other):
    require(find(path) is find(other), "they are now two objects")


FORMS = {
    r"(async )?([\w.:]+)(\(.*\))": check_call,
    r"(\S+) = (.+)": check_value,
    r"(\S+) is an attribute": check_attribute,
    r"(\S+) is a (\S+)": check_base,
    r"(\S+) is (\S+)": check_alias,
    r"(\S+) has the fields (.+)": check_fields,
    r"(\S+) exists": find,
}


def python_breaks(lines):
    """Each line is a promise in one of the `FORMS`."""
    for line in lines:
        [(check, match)] = [(f, m) for form, f in FORMS.items() if (m := re.fullmatch(form, line))]
        try:
            check(*match.groups())
        except Broken as complaint:
            yield f"{line.partition('(')[0]}: {complaint}"


def describe_commands(command, path):
    """For each command, its options by every spelling, and its arguments by position."""
    described = {path: {}}
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    for parameter in command.params:
        is_flag = getattr(parameter, "is_flag", False)
        # Versions of click mark the lack of a default differently.
        has_default = isinstance(parameter.default, int | float | str) and not is_flag
        facts = {
            "values": 0 if is_flag else parameter.nargs,
            "default": parameter.default if has_default else None,
            "required": parameter.required,
            "repeats": parameter.multiple,
            "choices": list(getattr(parameter.type, "choices", ())),
        }
        if parameter in arguments:
            described[path][f"argument {arguments.index(parameter) + 1}"] = facts
        else:
            described[path].update(dict.fromkeys(parameter.opts + parameter.secondary_opts, facts))
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            described |= describe_commands(command.get_command(context, name), f"{path} {name}")
    return described


def check_option(old, new):
    require(new, "it is gone")
    require(old is not None or not new["required"], "it is new and required")
    if old is None:
        return
    require(new["values"] == old["values"], f"it now takes {new['values']} values")
    require(old["required"] or not new["required"], "it is now required")
    same_default = old["required"] or new["default"] == old["default"]
    require(same_default, f"its default is now {new['default']}")
    require(new["repeats"] or not old["repeats"], "it can no longer be repeated")
    keeps_choices = old["choices"] and set(old["choices"]) <= set(new["choices"])
    require(keeps_choices or not new["choices"], f"it now takes only {new['choices']}")


def command_breaks(released, now):
    """Both are results of `describe_commands`."""
    for path, options in released.items():
        if path not in now:
            yield f"{path}: it is gone"
            continue
        # An option that was always required may gain a spelling.
        kept = [now[path].get(name) for name in options]
        added = [name for name, facts in now[path].items() if not any(facts is k for k in kept)]
        for name in (*options, *added):
            try:
                check_option(options.get(name), now[path].get(name))
            except Broken as complaint:
                yield f"{path} {name}: {complaint}"


def key_paths(value, path=""):
    """Every key of a JSON document, written as for jq: `.devices[].name`."""
    if isinstance(value, list):
        return {found for item in value for found in key_paths(item, f"{path}[]")}
    paths = set()
    if isinstance(value, dict):
        for key, item in value.items():
            paths |= {f"{path}.{key}", *key_paths(item, f"{path}.{key}")}
    return paths

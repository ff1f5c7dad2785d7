"""Programs written against a release keep working: public_api.txt may gain lines, and never loses one."""

import argparse
import dataclasses
import importlib
import inspect
import re
from pathlib import Path

from fx_passes._cli import _parser
from tools.make_reference import MODULES, is_ours

PINNED = Path(__file__).parent / "fixtures" / "public_api.txt"


def parameters(name, function):
    """A line for each, so that adding an optional parameter changes no other line."""
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = f"{index} " if parameter.kind < parameter.VAR_POSITIONAL else ""
        text = re.sub(r" at 0x\w+", "", str(parameter.replace(annotation=parameter.empty)))
        yield f"{name}({place}{text})"


def surface(name, value):
    yield name
    if inspect.isroutine(value) and is_ours(value):
        yield from parameters(name, value)
    elif inspect.isclass(value) and is_ours(value):
        yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-1] if base.__name__[0] != "_")
        members = {member for base in value.__mro__ if is_ours(base) for member in vars(base)}
        members |= (
            {field.name for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else set()
        )
        for member in members:
            if not member.startswith("_") or member in ("__init__", "__call__", "__getitem__", "__len__"):
                yield from surface(f"{name}.{member}", getattr(value, member, None))


def flags(command):
    for action in command._actions:
        yield from (f"{command.prog} {flag}" for flag in action.option_strings or [action.dest.upper()])
        if isinstance(action, argparse._SubParsersAction):
            yield from (line for subcommand in action.choices.values() for line in flags(subcommand))


def public_api():
    lines = set(flags(_parser()))
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            lines.update(surface(f"{module.__name__}.{name}", getattr(module, name)))
    return lines


def test_nothing_public_is_lost():
    assert sorted(set(PINNED.read_text().splitlines()) - public_api()) == []


def test_nothing_is_public_by_accident():
    assert sorted(public_api() - set(PINNED.read_text().splitlines())) == []

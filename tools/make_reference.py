"""Writes docs/reference.md from the signatures and docstrings of the public names: `make reference`."""

import enum
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"
MODULES = [
    "tensorlike",
    "tensorlike.adapters",
    "tensorlike.storage",
    "tensorlike.tensordict",
    "tensorlike.tensordict.errors",
    "fx_passes",
    "fx_passes.testing",
]
# Public values that cannot have a docstring.
VALUES = {
    "TensorAdapterImplementation": "The union of the four adapter classes, for annotations.",
    "tensor_adapters": "A dict from each library's name to its adapter class.",
}
INTRODUCTION = """\
# Reference

<!-- fmt:off -->

Every public name, with its signature and an example. `make reference` writes this page from the docstrings.
The examples assume these imports:

```python
from typing import Annotated

import torch
from torch import Tensor, nn

import fx_passes
import tensorlike as tl
```"""


def is_ours(value: object) -> bool:
    return str(getattr(value, "__module__", "")).startswith(("tensorlike", "fx_passes"))


def exports(module_name: str) -> dict[str, object]:
    module = importlib.import_module(module_name)
    found = {name: getattr(module, name) for name in module.__all__}
    return {name: value for name, value in found.items() if not inspect.ismodule(value)}


def members(cls: type) -> dict[str, object]:
    """The public methods and properties of a class, but for those that a public base class describes."""
    found: dict[str, object] = {}
    for base in filter(is_ours, cls.__mro__):
        is_public_base = base is not cls and any(base.__name__ in exports(module) for module in MODULES)
        for name in vars(base):
            value = getattr(cls, name, None)
            if is_public_base:
                found.pop(name, None)
            elif (not name.startswith("_") or name in ("__call__", "__getitem__")) and (
                inspect.isfunction(value) or inspect.ismethod(value) or isinstance(value, property)
            ):
                found[name] = value
    return found


class _Named(str):
    """A default whose `repr` would hold an address, or differ between versions of Python."""

    def __repr__(self) -> str:
        return str(self)


def _plain(parameter: inspect.Parameter) -> inspect.Parameter:
    default = parameter.default
    if isinstance(default, enum.Enum):
        default = _Named(f"{type(default).__name__}.{default.name}")
    elif inspect.isroutine(default):
        default = _Named(default.__name__)
    return parameter.replace(annotation=parameter.empty, default=default)


def _signature(value: object) -> str:
    """The parameters, if it can be called. Annotations are left out, since they name private aliases."""
    called = inspect.getattr_static(value, "__init__") if isinstance(value, type) else value
    if not (callable(value) and is_ours(called)):
        return ""
    parameters = inspect.signature(value).parameters.values()
    return str(inspect.Signature([_plain(each) for each in parameters if each.name != "self"]))


def _description(value: object) -> str:
    """The docstring as Markdown."""
    text = inspect.cleandoc(value.__doc__ or "")
    if isinstance(value, enum.EnumMeta):
        text += "\n\nMembers: " + ", ".join(f"`{name}`" for name in value.__members__) + "."
    text = re.sub(r"^ *>>> .*(?:\n.+)*", lambda found: _fenced(found[0]), text, flags=re.MULTILINE)
    return text.replace("```\n\n```pycon\n", "\n")


def _fenced(example: str) -> str:
    return "```pycon\n" + inspect.cleandoc("\n" + example) + "\n```"


def _entry(name: str, value: object, seen: list[tuple[str, object]]) -> Iterator[str]:
    first = next((other for other, earlier in seen if earlier == value), None)
    if first is not None:
        yield f"The same as `{first}`."
        return
    seen.append((name, value))
    if signature := _signature(value):
        yield f"`{name}{signature}`"
    yield VALUES.get(name) or _description(value)
    for member, attribute in members(value).items() if isinstance(value, type) else ():
        yield f"#### `{name}.{member}`"
        yield from _entry(f"{name}.{member}", attribute, seen)


def _paragraphs() -> Iterator[str]:
    yield INTRODUCTION
    yield "| Module | Names |\n|---|---|\n" + "\n".join(
        f"| `{module}` | "
        + ", ".join(f"[{name}](#{(module + name).replace('.', '').lower()})" for name in exports(module))
        + " |"
        for module in MODULES
    )
    seen: list[tuple[str, object]] = []
    for module in MODULES:
        yield f"## `{module}`"
        for name, value in exports(module).items():
            yield f"### `{module}.{name}`"
            yield from _entry(name, value, seen)


def reference() -> str:
    return "\n\n".join(filter(None, _paragraphs())) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")

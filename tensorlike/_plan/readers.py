"""Generated straight-line code that reads trees made of exactly the same types and keys as one seen before.

It only ever answers "surely the same structure". Keys and types reach it as values, never as source text.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tensorlike._base.torch_private import MODULE_TABLES, module_tables
from tensorlike._trees.containers import DATACLASS, MODULE, NAMED_TUPLE, REGISTERED, ContainerKind, kind_of
from tensorlike._trees.layout import Layout
from tensorlike._trees.walks import is_closed, leaves

Reader = Callable[[Any], list[Any] | None]

# The stock tracer replaces this method to hand out Proxies, which reading the tables would miss.
_UNTRACED_GETATTR: object = nn.Module.__getattr__
_NO_TENSORS: Layout = ("", ())


def generate_reader(tree: object, layout: Layout) -> Reader:
    """A function that gives the tensors of trees like `tree`, which has `layout`, and None for others."""
    writer = _Writer()
    writer.visit(tree, layout, "tree", 0)
    if writer.reads_modules:
        writer.lines.insert(0, f"if Module.__getattr__ is not {writer.name(_UNTRACED_GETATTR)}: return None")
    body = "".join(f"        {line}\n" for line in writer.lines)
    result = ", ".join(f"t{index}" for index in sorted(writer.seen))
    source = (
        f"def read(tree):\n    try:\n{body}    except (LookupError, AttributeError):\n        return None\n"
        f"    return [{result}]"
    )
    exec(compile(source, "<tensorlike plan>", "exec"), writer.namespace)
    reader: Reader = writer.namespace["read"]
    return reader


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.seen: set[int] = set()
        self.reads_modules = False
        self.namespace: dict[str, Any] = {"Module": nn.Module, "leaves": leaves, "Tensor": torch.Tensor}
        self._names: dict[int, str] = {}

    def name(self, value: object) -> str:
        name = self._names.setdefault(id(value), f"c{len(self._names)}")
        self.namespace[name] = value
        return name

    def refuse(self, condition: str) -> None:
        self.lines.append(f"if {condition}: return None")

    def visit(self, node: Any, layout: Layout, source: str, depth: int) -> None:
        kind, cls = kind_of(node), self.name(type(node))
        if isinstance(layout, int) and layout in self.seen:
            self.refuse(f"{source} is not t{layout}")
        elif isinstance(layout, int):
            self.seen.add(layout)
            self.refuse(f"type(t{layout} := {source}) is not {cls} and not isinstance(t{layout}, Tensor)")
        elif kind is None:
            self.refuse(f"type({source}) is not {cls}")
            if is_closed(node):
                self.refuse(f"leaves({source})")
        elif not layout[1] and kind is not MODULE and depth > 0:
            self.refuse(f"leaves({source})")
        else:
            self.refuse(f"type(n{depth} := {source}) is not {cls}")
            self._visit_children(node, kind, dict(layout[1]), depth)

    def _visit_children(self, node: Any, kind: ContainerKind, layouts: dict[Any, Layout], depth: int) -> None:
        here, table = f"n{depth}", f"d{depth}"
        if kind is MODULE:
            self.reads_modules = True
            for attribute, children in zip(MODULE_TABLES, module_tables(node), strict=True):
                self._visit_table(children.items(), f"({table} := {here}.{attribute})", table, layouts, depth)
        elif type(node) in (dict, OrderedDict):
            self._visit_table(node.items(), here, here, layouts, depth)
        elif type(node) in (list, tuple):
            self._visit_table(enumerate(node), here, here, layouts, depth)
        elif kind is NAMED_TUPLE:
            for position, (key, child) in enumerate(kind.children(node).items()):
                self.visit(child, layouts.get(key, _NO_TENSORS), f"{here}[{position}]", depth + 1)
        elif kind is DATACLASS and len(kind.children(node)) == len(node.__dataclass_fields__):
            for key, child in kind.children(node).items():
                self.visit(
                    child, layouts.get(key, _NO_TENSORS), f"getattr({here}, {self.name(key)})", depth + 1
                )
        else:
            # The type does not say whether a tensorclass is a lazy stack, or what a pytree context holds.
            self.refuse(f"{self.name(kind_of)}({here}) is not {self.name(kind)}")
            if kind is REGISTERED:
                self.refuse(f"{self.name(kind)}.label({here}) != {self.name(kind.label(node))}")
            fetch = f"({table} := {self.name(kind)}.children({here}))"
            self._visit_table(kind.children(node).items(), fetch, table, layouts, depth)

    def _visit_table(
        self, items: Any, fetch: str, table: str, layouts: dict[Any, Layout], depth: int
    ) -> None:
        items = list(items)
        self.refuse(f"len({fetch}) != {len(items)}")
        for key, child in items:
            self.visit(child, layouts.get(key, _NO_TENSORS), f"{table}[{self.name(key)}]", depth + 1)

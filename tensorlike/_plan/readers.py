"""Generated straight-line code that reads trees made of exactly the same types and keys as one seen before.

It only ever answers "surely the same structure". Keys and types reach it as values, never as source text.
"""

import operator
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from torch import Tensor, nn

from tensorlike._base.codegen import CodeWriter
from tensorlike._base.collector import uncollected
from tensorlike._base.torch_private import MODULE_TABLES, module_tables
from tensorlike._trees.containers import DATACLASS, MODULE, NAMED_TUPLE, REGISTERED, ContainerKind, kind_of
from tensorlike._trees.layout import Layout
from tensorlike._trees.walks import is_closed, leaves

Reader = Callable[[object], list[Tensor] | None]
_Layouts = dict[Hashable, Layout]  # of the children that lead to a tensor

# The stock tracer replaces this method to hand out Proxies, which reading the tables would miss.
_UNTRACED_GETATTR: object = nn.Module.__getattr__
_NO_TENSORS: Layout = ("", ())
_SHORTEST_RUN = 16


@uncollected
def generate_reader(tree: object, layout: Layout) -> Reader:
    """A function that gives the tensors of trees like `tree`, which has `layout`, and None for others."""
    writer = _ReaderWriter()
    writer.visit(tree, layout, "tree", 0)
    result = "[" + ", ".join(code for _, code in sorted(writer.seen.items())) + "]"
    return writer.function("read", ["tree"], result, "<tensorlike plan>", (LookupError, AttributeError))


def _are_tensors(values: Iterable[object]) -> bool:
    return all(isinstance(value, Tensor) for value in values)


class _ReaderWriter(CodeWriter):
    """In its code `t3` is tensor 3, and `n2` and `d2` are a container at depth 2 and its table."""

    def __init__(self) -> None:
        super().__init__(
            Module=nn.Module, leaves=leaves, kind_of=kind_of, Tensor=Tensor, are_tensors=_are_tensors
        )
        self.seen: dict[int, str] = {}  # what the result lists, by the index of its first tensor
        self._reads_modules = False

    def visit(self, node: object, layout: Layout, source: str, depth: int) -> None:
        kind, cls = kind_of(node), self.shared_constant(type(node))
        if isinstance(layout, int) and layout in self.seen:
            self.reject(f"{source} is not t{layout}")
        elif isinstance(layout, int):
            self.seen[layout] = f"t{layout}"
            self.reject(f"type(t{layout} := {source}) is not {cls} and not isinstance(t{layout}, Tensor)")
        elif kind is None:
            self.reject(f"type({source}) is not {cls}")
            if is_closed(node):
                self.reject(f"leaves({source})")
        elif not layout[1] and kind is not MODULE and depth > 0:
            self.reject(f"leaves({source})")
        else:
            self.reject(f"type(n{depth} := {source}) is not {cls}")
            self._visit_children(node, kind, dict(layout[1]), depth)

    def _visit_children(self, node: Any, kind: ContainerKind[object], layouts: _Layouts, depth: int) -> None:
        here, table = f"n{depth}", f"d{depth}"
        if kind is MODULE:
            if not self._reads_modules:
                self._reads_modules = True
                untraced = self.constant(_UNTRACED_GETATTR)
                self.lines.insert(0, f"if Module.__getattr__ is not {untraced}: return None")
            for attribute, children in zip(MODULE_TABLES, module_tables(node), strict=True):
                fetch = f"({table} := {here}.{attribute})"
                self._visit_table(children.items(), fetch, table, layouts, depth, may_tie=True)
        elif type(node) in (dict, OrderedDict):
            self._visit_table(node.items(), here, here, layouts, depth)
        elif type(node) in (list, tuple):
            self._visit_table(enumerate(node), here, here, layouts, depth)
        elif kind is NAMED_TUPLE:
            for position, (key, child) in enumerate(kind.children(node).items()):
                self.visit(child, layouts.get(key, _NO_TENSORS), f"{here}[{position}]", depth + 1)
        elif kind is DATACLASS and len(kind.children(node)) == len(node.__dataclass_fields__):
            for key, child in kind.children(node).items():
                source = f"getattr({here}, {self.shared_constant(key)})"
                self.visit(child, layouts.get(key, _NO_TENSORS), source, depth + 1)
        else:
            # The type does not say whether a tensorclass is a lazy stack, or what a pytree context holds.
            known = self.shared_constant(kind)
            self.reject(f"kind_of({here}) is not {known}")
            if kind is REGISTERED:
                self.reject(f"{known}.label({here}) != {self.constant(kind.label(node))}")
            fetch = f"({table} := {known}.children({here}))"
            self._visit_table(kind.children(node).items(), fetch, table, layouts, depth)

    def _visit_table(
        self,
        items: Iterable[tuple[Hashable, object]],
        fetch: str,
        table: str,
        layouts: _Layouts,
        depth: int,
        may_tie: bool = False,
    ) -> None:
        items = list(items)
        self.reject(f"len({fetch}) != {len(items)}")
        indices = [index for index in layouts.values() if isinstance(index, int)]
        if not may_tie and len(indices) == len(items) >= _SHORTEST_RUN:
            given = dict(items)  # perhaps in another order than the plan's
            self._visit_run({key: given[key] for key in layouts}, table, indices[0])
            return
        for key, child in items:
            source = f"{table}[{self.shared_constant(key)}]"
            self.visit(child, layouts.get(key, _NO_TENSORS), source, depth + 1)

    def _visit_run(self, tensors: dict[Hashable, object], table: str, first: int) -> None:
        """A table of nothing but tensors, such as a state dict, is read by loops in C. `r3` starts at 3."""
        self.seen[first] = f"*r{first}"
        self.line(f"r{first} = {self.constant(operator.itemgetter(*tensors))}({table})")
        classes = self.constant(frozenset(type(tensor) for tensor in tensors.values()))
        self.reject(f"not {classes}.issuperset(map(type, r{first})) and not are_tensors(r{first})")

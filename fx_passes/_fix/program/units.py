"""`Unit`: a module, class or function of the program."""

import ast
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

from fx_passes._fix.syntax import bindings

Definition: TypeAlias = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_DEFINITIONS = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
CONSTRUCTORS = ("__init__", "__post_init__", "__new__", "__setstate__")
_PLAIN_TYPES: frozenset[str] = frozenset(
    {"int", "float", "bool", "str", "None", "Tensor", "torch", "dtype", "device", "Size", "ndarray", "np"}
    | {"Optional", "Union", "Sequence", "Tuple", "List", "tuple", "list"}
)
_MOST_INPUTS = 3
_NO_PARAMETERS = ast.arguments([], [], None, [], [], None, [])


class Unit:
    """A module, a class or a function. As a value, it is that class or function itself."""

    def __init__(self, node: Definition, file: Path, outer: "Unit | None") -> None:
        self.node = node
        self.file = file
        self.outer = outer
        self.name: str = getattr(node, "name", "lambda")
        self.is_class: bool = isinstance(node, ast.ClassDef)
        self.is_function: bool = isinstance(node, FUNCTIONS)
        self.owner: Unit | None = outer if self.is_function and outer is not None and outer.is_class else None
        self.line: int = getattr(node, "lineno", 0)
        self.decorators: list[ast.expr] = getattr(node, "decorator_list", [])
        self.bases: list[ast.expr] = getattr(node, "bases", [])
        self.marks: set[str] = {getattr(each, "attr", getattr(each, "id", "")) for each in self.decorators}
        self.body: Sequence[ast.stmt] = [ast.Return(node.body)] if isinstance(node, ast.Lambda) else node.body
        self.nodes: list[ast.AST] = list(_run_by(self.body))
        self.is_deferred: bool = isinstance(node, ast.AsyncFunctionDef) or any(  # a call runs none of it
            isinstance(each, (ast.Yield, ast.YieldFrom)) for each in self.nodes
        )
        given = node.args if isinstance(node, FUNCTIONS) else _NO_PARAMETERS
        self.signature: ast.arguments = given
        self.positional: list[str] = [each.arg for each in given.posonlyargs + given.args]
        self.starred: list[ast.arg] = [each for each in (given.vararg, given.kwarg) if each is not None]
        self.arguments: list[ast.arg] = [*given.posonlyargs, *given.args, *given.kwonlyargs, *self.starred]
        is_bound = self.owner is not None and self.positional and "staticmethod" not in self.marks
        self.receiver: str | None = self.positional[0] if is_bound else None  # what a method calls `self`
        # The parameters that are declared as data, and so hold no code.
        annotated = (each for each in self.arguments if each.annotation is not None)
        self.plain: set[str] = {each.arg for each in annotated if _is_plain(words_of(each.annotation))}
        shared = [each for each in self.nodes if isinstance(each, (ast.Global, ast.Nonlocal))]
        self.borrowed: set[str] = {name for each in shared for name in each.names}
        binders = (each for each in [*self.nodes, *self.arguments] if _may_bind(each))
        own = {name for each in binders for name, _ in bindings(each)}
        self.variables: set[str] = own - self.borrowed
        definitions = (each for each in self.nodes if isinstance(each, _DEFINITIONS))
        self.inner: dict[ast.AST, Unit] = {each: Unit(each, file, self) for each in definitions}

    def __lt__(self, other: "Unit") -> bool:
        """The order of the source, so that a message names the first culprit and not any one of a set."""
        return (self.file.parts, self.line) < (other.file.parts, other.line)

    @property
    def title(self) -> str:
        return self.name if self.owner is None else f"{self.owner.name}.{self.name}"

    def may_be_a_layer(self) -> bool:
        """Whether it needs a few arguments, of which the first may be a tensor."""
        given, own = self.signature, [each for each in self.arguments if each.arg != self.receiver]
        needed = len(self.positional) - len(given.defaults) - (self.receiver is not None)
        if not own or not (0 < needed <= _MOST_INPUTS or own[0] is given.vararg):
            return False
        words = words_of(own[0].annotation)
        return not words or ("Tensor" in words and words.isdisjoint(("dict", "Dict", "Mapping")))

    def home_of(self, name: str) -> "Unit":
        """The unit whose variable `name` is; the module if it is nobody's."""
        unit = self
        while unit.outer is not None and (name not in unit.variables or (unit.is_class and unit is not self)):
            unit = unit.outer
        return unit

    def walk(self) -> Iterator["Unit"]:
        yield self
        for unit in self.inner.values():
            yield from unit.walk()


def words_of(annotation: ast.expr | None) -> set[str]:
    return set() if annotation is None else set(re.findall(r"\w+", ast.unparse(annotation)))


def _is_plain(words: set[str]) -> bool:
    return words <= _PLAIN_TYPES and not words <= {"Sequence", "Tuple", "List", "tuple", "list", "None"}


def _may_bind(node: ast.AST) -> bool:
    """A quick way past the great majority of nodes."""
    return not isinstance(node, ast.expr) or (type(node) is ast.Name and type(node.ctx) is not ast.Load)


def _run_by(body: Sequence[ast.stmt]) -> Iterator[ast.AST]:
    """The nodes that run when the body does, in the order of the source."""
    pending = list[ast.AST](reversed(body))
    while pending:
        node = pending.pop()
        if not isinstance(node, (ast.expr_context, ast.Constant)):
            yield node
        if isinstance(node, _DEFINITIONS):
            given = getattr(node, "args", None)
            defaults = [each for each in [*given.defaults, *given.kw_defaults] if each] if given else []
            pending += [*getattr(node, "decorator_list", ()), *getattr(node, "bases", ()), *defaults]
        else:
            pending += [*ast.iter_child_nodes(node)][::-1]

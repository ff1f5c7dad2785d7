"""The modules, classes and functions of a program, and the values that stand for things in it."""

import ast
import dataclasses
import enum
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeAlias

from fx_passes._fix.names import bindings

Definition: TypeAlias = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
CONSTRUCTORS = ("__init__", "__post_init__", "__new__", "__setstate__")
_STEPS = (ast.stmt, ast.withitem, ast.comprehension, ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Lambda)
_PLAIN_TYPES: frozenset[str] = frozenset(
    {"int", "float", "bool", "str", "None", "Tensor", "torch", "dtype", "device", "Size", "ndarray", "np"}
    | {"Optional", "Union", "Sequence", "Tuple", "List", "tuple", "list"}
)
_MOST_INPUTS = 3
ITEMS = "<items>"  # the attribute that stands for all that has no name of its own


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
        self.marks: set[str] = {
            getattr(each, "attr", None) or getattr(each, "id", "")
            for each in getattr(node, "decorator_list", ())
        }
        self.body: list[ast.stmt] = []
        self.body += [ast.Return(node.body)] if isinstance(node, ast.Lambda) else node.body
        self.nodes: list[ast.AST] = list(_run_by(self.body))
        self.is_deferred: bool = isinstance(node, ast.AsyncFunctionDef) or any(  # a call runs none of it
            isinstance(each, (ast.Yield, ast.YieldFrom)) for each in self.nodes
        )
        self.arguments: list[ast.arg] = []
        self.positional: list[str] = []
        if isinstance(node, FUNCTIONS):
            given = node.args
            self.positional = [each.arg for each in given.posonlyargs + given.args]
            starred = [each for each in (given.vararg, given.kwarg) if each is not None]
            self.arguments = [*given.posonlyargs, *given.args, *given.kwonlyargs, *starred]
        # The parameters that are declared as data, and so hold no code.
        annotated = (each for each in self.arguments if each.annotation is not None)
        self.plain: set[str] = {each.arg for each in annotated if _is_plain(words_of(each.annotation))}
        shared = [each for each in self.nodes if isinstance(each, (ast.Global, ast.Nonlocal))]
        self.borrowed: set[str] = {name for each in shared for name in each.names}
        binders = (each for each in [*self.nodes, *self.arguments] if _may_bind(each))
        own = {name for each in binders for name, _ in bindings(each)}
        self.variables: set[str] = own - self.borrowed
        self.inner: dict[ast.AST, Unit] = {
            each: Unit(each, file, self)
            for each in self.nodes
            if isinstance(each, (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda))
        }

    @property
    def title(self) -> str:
        return self.name if self.owner is None else f"{self.owner.name}.{self.name}"

    @property
    def receiver(self) -> str | None:
        """What a method calls `self`."""
        return (
            self.positional[0]
            if self.owner and self.positional and "staticmethod" not in self.marks
            else None
        )

    def may_be_a_layer(self) -> bool:
        """Whether it needs a few arguments, of which the first may be a tensor."""
        assert isinstance(self.node, FUNCTIONS)
        given, own = self.node.args, [each for each in self.arguments if each.arg != self.receiver]
        needed = len(self.positional) - len(given.defaults) - (self.receiver is not None)
        if not own or not (0 < needed <= _MOST_INPUTS or own[0] is given.vararg):
            return False
        words = words_of(own[0].annotation)
        return not words or ("Tensor" in words and words.isdisjoint(("dict", "Dict", "Mapping")))

    def place(self) -> tuple[Path, int]:
        return self.file, getattr(self.node, "lineno", 0)

    def home_of(self, name: str) -> "Unit":
        """The unit whose variable `name` is; the module if it is nobody's."""
        unit = self
        while unit.outer is not None and (name not in unit.variables or (unit.is_class and unit is not self)):
            unit = unit.outer
        return unit

    def steps(self) -> Iterator[ast.AST]:
        """Each statement, and each other node that assigns or returns, without what is under it."""
        yield from (node for node in self.nodes if isinstance(node, _STEPS))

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


def _run_by(body: list[ast.stmt]) -> Iterator[ast.AST]:
    """The nodes that run when the body does, in the order of the source."""
    pending = list[ast.AST](reversed(body))
    while pending:
        node = pending.pop()
        if not isinstance(node, (ast.expr_context, ast.Constant)):
            yield node
        if isinstance(node, (ast.ClassDef, *FUNCTIONS)):
            given = getattr(node, "args", None)
            defaults = [each for each in [*given.defaults, *given.kw_defaults] if each] if given else []
            pending += [*getattr(node, "decorator_list", ()), *getattr(node, "bases", ()), *defaults]
        else:
            pending += [*ast.iter_child_nodes(node)][::-1]


class Method(NamedTuple):
    function: Unit


@dataclasses.dataclass(frozen=True)
class Super:
    kind: Unit


class Instance(NamedTuple):
    kind: Unit
    is_exact: bool  # else it may be of a subclass


class Box(NamedTuple):
    """The containers that one expression makes, which others may fill later."""

    unit: Unit
    site: ast.expr
    is_model: bool  # as a Sequential is


class Mark(enum.Enum):
    OPEN = "comes from a caller outside the program, so it may be any module"
    COLLECTION = "a list, tuple or dict, whose items are listed beside it"


# A Path is a module of the program. Text names what a library has, with `()` after what was called.
Value: TypeAlias = Unit | Method | Super | Instance | Box | Mark | Path | str
Values: TypeAlias = frozenset[Value]
NOTHING: Values = frozenset()

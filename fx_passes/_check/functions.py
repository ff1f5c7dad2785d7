"""The user's functions behind their decorators, with what their annotations and their source say."""

import ast
import contextlib
import functools
import inspect
import linecache
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

from fx_passes._check.comments import first_line
from fx_passes._check.inputs.guards import BodyGuards
from fx_passes._torch_private.execution import python_source_of
from tensorlike import SpecError
from tensorlike._internal import (
    Contract,
    HintNamespace,
    ParsedPattern,
    ParsedSpec,
    Pattern,
    PatternReader,
    Site,
    annotations_of,
    contract_of,
)

RESULT = "return"
Definition = ast.FunctionDef | ast.AsyncFunctionDef


class Function:
    """One `def`. Its annotations are read on first use, whether or not it has `@checked`."""

    def __init__(self, plain: FunctionType) -> None:
        self.plain = plain
        self.code: CodeType = plain.__code__
        self.site = Site(self.code.co_filename, self.code.co_firstlineno, plain.__qualname__)
        self.unreadable: SpecError | None = None

    @functools.cached_property
    def contract(self) -> Contract | None:
        """None if no annotation holds a Spec, or if they cannot be read."""
        try:
            contract = Contract(self.plain, {}) if annotations_of(self.plain) else None
            patterns = {} if contract is None else contract.patterns()
            reader = PatternReader(HintNamespace(self.plain.__globals__, {}, {}), final=False)
            for annotation in [each for name, each in annotations_of(self.plain).items() if name in patterns]:
                with contextlib.suppress(NameError):  # of the class, which only the contract knows
                    reader.refuse_foreign_arrays(reader.hint(annotation))
        except Exception as error:  # noqa: BLE001  # a postponed annotation is the user's code
            self.unreadable = (
                error if isinstance(error, SpecError) else SpecError(f"{type(error).__name__}: {error}")
            )
            return None
        return contract if any(ParsedPattern(each).specs() for each in patterns.values()) else None

    @functools.cached_property
    def patterns(self) -> dict[str, Pattern]:
        return {} if self.contract is None else self.contract.patterns()

    @functools.cached_property
    def specs(self) -> list[ParsedSpec]:
        return [spec for pattern in self.patterns.values() for spec in ParsedPattern(pattern).specs()]

    @functools.cached_property
    def node(self) -> Definition | None:
        return definitions_in(self.site.file).get(self.site.line)

    @functools.cached_property
    def guards(self) -> BodyGuards | None:
        """None if its body has no guard on an argument."""
        node = self.node if _may_have_guards(self.site.file) else None
        guards = None if node is None else BodyGuards(node, self.plain.__globals__)
        return guards if guards is not None and guards.found else None


@functools.cache
def _may_have_guards(file: str) -> bool:
    return any(
        word in line for line in linecache.getlines(file) for word in ("tensorlike", "assert_", ".check(")
    )


@functools.cache
def definitions_in(file: str) -> dict[int, Definition]:
    """Each `def` of a file, by the line at which its code starts."""
    return {
        first_line(node): node for node in ast.walk(Site(file).syntax_tree()) if isinstance(node, Definition)
    }


def plain_function(member: Any) -> FunctionType | None:
    """The function as it was written, inside a method, a property or decorators that use `wraps`."""
    for _ in range(32):
        if isinstance(member, (staticmethod, classmethod)):
            member = member.__func__
        elif isinstance(member, (property, functools.cached_property, functools.singledispatchmethod)):
            member = member.fget if isinstance(member, property) else member.func
        elif isinstance(member, type) or not callable(member):
            return None
        elif (
            isinstance(member, FunctionType)
            and (contract := contract_of(member))
            and "__wrapped__" not in vars(member)
        ):
            member = contract.function
        elif inner := inspect.getattr_static(member, "__wrapped__", None):
            member = inner
        elif type(member).__name__ == "ScriptFunction":
            member = python_source_of(member)
        else:
            break
    return member if isinstance(member, FunctionType) else None


def classes_in(namespace: Mapping[str, object], module: object, outer: str = "") -> Iterator[type[object]]:
    """The classes that a module defines, those inside classes included."""
    for name, value in list(namespace.items()):
        if isinstance(value, type) and value.__module__ == module and value.__qualname__ == outer + name:
            yield value
            yield from classes_in(vars(value), module, f"{outer}{name}.")


_tables: dict[int, tuple[Mapping[str, object], dict[CodeType, Function]]] = {}


def function_of(code: CodeType, globals_: Mapping[str, object]) -> Function | None:
    """The function of a code object, if its module or a class there holds it."""
    if id(globals_) not in _tables:
        holders = [globals_, *map(vars, classes_in(globals_, globals_.get("__name__")))]
        found = [plain_function(member) for members in holders for member in list(members.values())]
        own = [Function(plain) for plain in found if plain is not None and plain.__globals__ is globals_]
        _tables[id(globals_)] = globals_, {each.code: each for each in own}
    return _tables[id(globals_)][1].get(code)

"""What hooked modules call. It differs from `@checked` in that it was not asked for by each definition.

So it leaves alone what has no Spec, and an annotation that cannot be enforced costs only a warning.
"""

import ast
import contextlib
import functools
import re
import sys
import warnings
from collections.abc import Callable, Set
from types import FunctionType

from torch.compiler import is_dynamo_compiling
from typing_extensions import is_protocol, is_typeddict

from tensorlike._base.errors import SpecError
from tensorlike._base.signatures import annotations_of
from tensorlike._base.sites import Site
from tensorlike._base.torch_private import inline_only
from tensorlike._guards.annotations.hints import Hint, Unresolved, is_spec
from tensorlike._guards.annotations.namespaces import HintNamespace, Locals, visible_locals
from tensorlike._guards.annotations.reader import PatternReader
from tensorlike._guards.annotations.resolver import RecordField, has_declared_fields
from tensorlike._guards.checked.classes import check_instances
from tensorlike._guards.checked.contract import Contract, contract_of, refuse_inner_streams
from tensorlike._guards.checked.wrapper import checked_function
from tensorlike._match.patterns import Pattern

_OF_A_WRAPPER = ("__signature__", "_tensorlike_contract", "__prepare_scriptable__")
_warned: set[tuple[str, str]] = set()


class _LenientReader(PatternReader):
    """Passes over each argument, result or field whose annotation cannot be enforced."""

    def __init__(self, site: Site, namespace: HintNamespace | None = None, final: bool = True) -> None:
        super().__init__(namespace, final)
        self._site = site

    def pattern(self, hint: Hint) -> "Pattern | None":
        read: Callable[[Hint], Pattern | None] = super().pattern
        return read(hint) if self._reading else self._or_none(hint, lambda: read(hint), is_outermost=True)

    def field_pattern(self, field: RecordField) -> "Pattern | None":
        read: Callable[[RecordField], Pattern | None] = super().field_pattern
        return self._or_none(field.hint, lambda: read(field), is_outermost=False)

    def _or_none(
        self, hint: Hint, read: "Callable[[], Pattern | None]", is_outermost: bool
    ) -> "Pattern | None":
        depth = len(self._reading)
        try:
            parts = self.reachable([hint], through_records=False)
            missing = [part.origin for part in parts if isinstance(part.origin, Unresolved)]
            for each in missing:
                if any(map(is_spec, parts)) or _may_be_a_spec(each.text, self._site):
                    raise SpecError(f"it cannot be resolved, since {each.cause}")
            if missing:
                return None
            self.refuse_foreign_arrays(hint)
            pattern = read()
            if pattern is not None:
                refuse_inner_streams(pattern, self._site.function, is_outermost)
        except ValueError as error:  # a SpecError, or jaxtyping's
            del self._reading[depth:]
            _warn(self._site, "an annotation", error)
            return None
        return pattern


def _may_be_a_spec(text: str, site: Site) -> bool:
    """Whether it has a shape or a call in it, or a name that its file defines only for type checkers."""
    names: set[str] = set()
    for node in ast.walk(site.syntax_tree()):
        if isinstance(node, ast.ImportFrom):
            names.update(alias.asname or alias.name for alias in node.names)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return re.search(r"""["'(]""", text) is not None or not names.isdisjoint(re.findall(r"\w+", text))


class _LenientContract(Contract):
    def _read_patterns(self, reader: PatternReader) -> dict[str, Pattern]:
        return super()._read_patterns(_LenientReader(self._site, reader._namespace, reader._final))

    def _refuse_lost_specs(self, checked: Set[str], reader: PatternReader) -> None:
        try:
            super()._refuse_lost_specs(checked, reader)
        except SpecError as error:
            _warn(self._site, "an overload", error)


def _warn(site: Site, what: str, error: Exception) -> None:
    """Once for each cause in a file."""
    if (site.file, str(error)) not in _warned:
        _warned.add((site.file, str(error)))
        problem = f"tensorlike's hook does not check {what} of {site.function}: {error}"
        warnings.warn_explicit(problem, UserWarning, site.file, site.line)


@inline_only
def hooked_function(function: FunctionType) -> FunctionType:
    if is_dynamo_compiling():  # a function inside a compiled one; dynamo cannot follow a wrapper's making
        return function
    site, locals_ = Site.of_code(function.__code__), visible_locals(sys._getframe(1))
    try:
        if _may_hold_specs(function, locals_):
            return checked_function(function, locals_, _LenientContract)
    except (ValueError, NameError) as error:  # Python 3.14 evaluates annotations only when asked
        _warn(site, "the calls", error)
    return function


def _may_hold_specs(annotated: FunctionType, locals_: Locals) -> bool:
    reader = PatternReader(HintNamespace(annotated.__globals__, locals_, {}), final=False)
    return reader.may_hold_specs(annotations_of(annotated).values())


@inline_only
def hooked_class(cls: type[object]) -> type[object]:
    if is_dynamo_compiling() or not has_declared_fields(cls):
        return cls
    checks_itself = any(base.__module__.partition(".")[0] == "tensorlike" for base in cls.__mro__)
    if checks_itself or is_typeddict(cls) or is_protocol(cls) or issubclass(cls, tuple):
        return cls
    frame = sys._getframe(1)
    site, locals_ = Site(frame.f_code.co_filename, frame.f_lineno, cls.__name__), visible_locals(frame)
    reader = PatternReader(HintNamespace(frame.f_globals, {**locals_, cls.__name__: cls}, {}), final=False)
    try:
        if reader.may_hold_specs(annotations_of(cls).values()):
            check_instances(cls, frame, locals_, functools.partial(_LenientReader, site))
    except (ValueError, NameError) as error:
        _warn(site, "the instances", error)
    return cls


def release_those_without_specs(module: str) -> None:
    """Unwraps the functions that were wrapped only because they name something from later in the module."""
    if module not in sys.modules:  # as under `runpy`
        return
    holders: list[object] = [sys.modules[module]]
    for holder in holders:
        for name, member in list(vars(holder).items()):
            if issubclass(type(member), type) and member.__module__ == module:
                holders += [] if any(member is seen for seen in holders) else [member]
            elif type(member) is FunctionType and member.__module__ == module:
                with contextlib.suppress(ValueError):  # the first call reports it
                    _release(holder, name, member)


def _release(holder: object, name: str, wrapper: FunctionType) -> None:
    contract = contract_of(wrapper)
    if not isinstance(contract, _LenientContract) or hasattr(wrapper, "__wrapped__"):
        return
    if not _may_hold_specs(contract.function, dict(vars(holder))):
        # Decorators such as `abstractmethod` have left their marks on the wrapper.
        marks = {key: value for key, value in vars(wrapper).items() if key not in _OF_A_WRAPPER}
        vars(contract.function).update(marks)
        setattr(holder, name, contract.function)

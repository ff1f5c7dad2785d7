"""Reads annotations, ours and jaxtyping's, into patterns."""

import ast
import dataclasses
import inspect
import sys
import types
import typing
import warnings
from collections import OrderedDict, abc, defaultdict
from typing import Annotated, Any, Union, get_args, get_origin

import typing_extensions

from tensorlike._arrays import library_of
from tensorlike._dtypes import FAMILIES, admits, short_name
from tensorlike._errors import SpecError
from tensorlike._patterns import (
    ALL,
    EACH,
    EITHER,
    FIELDS,
    ITEMS,
    KEYS,
    NO_ARRAY,
    OPTIONAL,
    OWN_NAMES,
    VALUES,
    Pattern,
    subpatterns,
)
from tensorlike._spec import Spec, spec_parts, statement

_SEQUENCES: tuple[object, ...] = (list, abc.Sequence, abc.MutableSequence)
_MAPPINGS: tuple[object, ...] = (dict, abc.Mapping, abc.MutableMapping, OrderedDict, defaultdict)
_TRANSPARENT: tuple[object, ...] = (
    typing.Final,
    typing_extensions.Required,
    typing_extensions.NotRequired,
    typing_extensions.ReadOnly,
)
_JAXTYPING_FAMILIES = {
    "Float": "floating", "Int": "signed", "UInt": "unsigned", "Integer": "integer",
    "Complex": "complex", "Inexact": "inexact", "Real": "real", "Num": "numeric",
}  # fmt: skip


class Reader:
    """Reads annotations written in one namespace. A missing name raises NameError unless `final`."""

    def __init__(self, globals_: dict[str, Any], locals_: dict[str, Any], final: bool) -> None:
        self._globals = globals_
        self._locals = locals_
        self._final = final
        self._open: list[object] = []

    def pattern(self, annotation: Any) -> "Pattern | None":
        """None if the annotation says nothing that we check."""
        if isinstance(annotation, (str, typing.ForwardRef)):
            text = annotation if isinstance(annotation, str) else annotation.__forward_arg__
            return self.pattern(self._evaluated(text))
        if any(annotation is outer for outer in self._open):
            return None  # a type that contains itself is checked at its outermost level
        self._open.append(annotation)
        try:
            return self._read(annotation)
        finally:
            self._open.pop()

    def _evaluated(self, text: str) -> Any:
        try:
            # The user's own annotation, which Python would have evaluated but for the quotes.
            return eval(text, self._globals, self._locals)
        except NameError as error:
            if not self._final:
                raise
            problem = f"@checked cannot resolve the annotation {text!r}: {error}"
            if any(
                isinstance(node, (ast.Call, ast.Constant)) and getattr(node, "value", 0) not in (None, ...)
                for node in ast.walk(ast.parse(text))
            ):
                raise SpecError(f"{problem}; import it outside `if TYPE_CHECKING`") from None
            warnings.warn(f"{problem}, so it is not checked", stacklevel=2)
            return Any

    def _read(self, annotation: Any) -> "Pattern | None":
        origin, arguments = get_origin(annotation), get_args(annotation)
        if isinstance(annotation, Spec):
            raise SpecError(f"write Annotated[Tensor, {annotation!r}] rather than a bare Spec")
        if origin is Annotated:
            return self._annotated(arguments[0], [item for item in arguments[1:] if isinstance(item, Spec)])
        if origin in (Union, types.UnionType):
            return self._union(arguments)
        if origin is typing.Literal:
            return None
        if origin is None:
            inner = getattr(annotation, "__supertype__", None) or getattr(annotation, "__value__", None)
            if isinstance(annotation, dataclasses.InitVar):
                self._refuse_specs(annotation, [annotation.type])
                return None
            return self.pattern(inner) if inner is not None else self._class(annotation)
        if origin in _TRANSPARENT:
            return self.pattern(arguments[0])
        if origin is tuple and arguments[-1:] != (...,):
            items = [self.pattern(argument) for argument in arguments]
            return (ITEMS, *items) if any(items) else None
        if arguments and (origin is tuple or origin in _SEQUENCES or origin in _MAPPINGS):
            inner = self.pattern(arguments[-1 if origin in _MAPPINGS else 0])
            return inner and (VALUES if origin in _MAPPINGS else EACH, inner)
        # A Callable's or a class's annotations describe other calls, not this value.
        if origin not in (abc.Callable, type, typing.ClassVar):
            self._refuse_specs(annotation, arguments)
        return self.pattern(origin) if origin is not type else None

    def _refuse_specs(self, annotation: object, arguments: abc.Sequence[Any]) -> None:
        if any(self.pattern(argument) for argument in arguments):
            raise SpecError(
                f"@checked looks inside tuples, lists, dicts and dataclasses, but not inside {annotation}"
            )

    def _annotated(self, base: Any, specs: list[Spec]) -> "Pattern | None":
        inner = self.pattern(base)
        if not specs:
            return inner
        base = self._evaluated(base.__forward_arg__) if isinstance(base, typing.ForwardRef) else base
        members = get_args(base) if get_origin(base) in (Union, types.UnionType) else (base,)
        libraries = {_library(member) for member in members if member is not types.NoneType}
        if any(get_origin(member) in [tuple, *_SEQUENCES, *_MAPPINGS] for member in members):
            raise SpecError(
                f"a Spec describes one tensor, not {base}; write list[Annotated[Tensor, Spec(...)]]"
            )
        implied: dict[str, Any] = {"library": libraries.pop()} if len(libraries) == 1 else {}
        implied["optional"] = types.NoneType in members
        texts = [spec_parts(Spec(**{**implied, **spec.options}))[0] for spec in specs]
        parts = [part for part in (inner, *texts) if part]
        return parts[0] if len(parts) == 1 else (ALL, *parts)

    def _union(self, members: tuple[Any, ...]) -> "Pattern | None":
        present = [member for member in members if member is not types.NoneType]
        patterns = [self.pattern(member) for member in present]
        if not any(patterns):
            return None
        filled = [
            pattern or _unchecked_member(member) for pattern, member in zip(patterns, present, strict=True)
        ]
        merged = filled[0] if len(filled) == 1 else (EITHER, *dict.fromkeys(filled))
        return optional(merged) if len(present) < len(members) else merged

    def _class(self, cls: Any) -> "Pattern | None":
        if not isinstance(cls, type):
            return None
        jaxtyping = sys.modules.get("jaxtyping")
        if jaxtyping is not None and issubclass(cls, jaxtyping.AbstractArray):
            return _from_jaxtyping(cls)
        if jaxtyping is not None and hasattr(cls, "leaftype"):  # PyTree[...]
            self._refuse_specs(cls.__name__, [vars(cls)["leaftype"]])
        if typing_extensions.is_typeddict(cls):
            keys = self._members(cls, list(cls.__annotations__), vars(cls)["__optional_keys__"])
            return (KEYS, *keys) if keys else None
        if dataclasses.is_dataclass(cls):
            fields = dataclasses.fields(cls)
            members = self._members(
                cls, [f.name for f in fields], {f.name for f in fields if f.default is None}
            )
        else:
            members = self._members(cls, getattr(cls, "_fields", ()) if issubclass(cls, tuple) else (), ())
        pattern = (FIELDS, *members)
        return (OWN_NAMES, pattern, *braced_names(pattern)) if members else None

    def _members(
        self, cls: type[Any], names: abc.Sequence[str], optionals: abc.Container[str]
    ) -> list[tuple[str, Pattern]]:
        members = []
        for name in names:
            owner = next((base for base in cls.__mro__ if name in inspect.get_annotations(base)), None)
            if owner is not None:
                reader = Reader(vars(sys.modules.get(owner.__module__, typing)), self._locals, self._final)
                reader._open = self._open
                pattern = reader.pattern(inspect.get_annotations(owner)[name])
                if pattern is not None:
                    members.append((name, optional(pattern) if name in optionals else pattern))
        return members


def _library(annotation: Any) -> str | None:
    cls = get_origin(annotation) or annotation
    return library_of(cls) if isinstance(cls, type) else None


def _unchecked_member(member: Any) -> Pattern:
    library = _library(member)
    return (NO_ARRAY,) if library is None else str(Spec(library=library))


def _from_jaxtyping(annotation: Any) -> str:
    names = annotation.dtypes if isinstance(annotation.dtypes, tuple) else None  # else it is `Shaped`
    if names is not None and not all(isinstance(name, str) for name in names):
        raise SpecError(
            f"{annotation.__name__} matches dtypes by regular expression; list their names instead"
        )
    family = _JAXTYPING_FAMILIES.get(annotation.dtype.__name__, "")
    if names is not None and family in FAMILIES and names == annotation.dtype.dtypes:
        names = (family,) if all(admits((family,), short_name(name)) for name in names) else names
    return str(Spec(annotation.dim_str, dtype=names, library=_library(annotation.array_type)))


def optional(pattern: Pattern) -> Pattern:
    if isinstance(pattern, str):
        return str(Spec.parse(pattern).replace(optional=True))
    return pattern if pattern[0] == OPTIONAL else (OPTIONAL, pattern)


def braced_names(pattern: Pattern) -> list[str]:
    """The `{...}` that the owner of `pattern` must supply."""
    if isinstance(pattern, str):
        return statement(pattern).braced_names()
    inner = [] if pattern[0] == OWN_NAMES else subpatterns(pattern)
    return list(dict.fromkeys(name for part in inner for name in braced_names(part)))


def sharing_a_lone_record(patterns: dict[str, Pattern]) -> dict[str, Pattern]:
    """Lets a dataclass share the call's names if it is the only one; two batches may differ in size."""

    def count(pattern: Pattern) -> int:
        return 1 if pattern[0] == OWN_NAMES else sum(map(count, subpatterns(pattern)))

    def shared(pattern: Pattern) -> Pattern:
        if pattern[0] == OPTIONAL:
            return OPTIONAL, shared(pattern[1])
        return pattern[1] if pattern[0] == OWN_NAMES and len(pattern) == 2 else pattern

    lone = sum(map(count, patterns.values())) == 1
    return {name: shared(pattern) for name, pattern in patterns.items()} if lone else patterns

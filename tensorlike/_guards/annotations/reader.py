"""Turns hints into patterns. A Spec in a place that no pattern can reach is refused."""

import ast
import contextlib
import types
import warnings
from collections import abc
from typing import Annotated, Any, Union, get_origin

import typing_extensions
from typing_extensions import Unpack

from tensorlike._base.errors import SpecError
from tensorlike._guards.annotations.hints import (
    ANY,
    NONE,
    SCHEMA,
    Hint,
    Quoted,
    Unresolved,
    is_jaxtyping,
    is_pytree,
    is_spec,
    is_standard,
    text_of,
)
from tensorlike._guards.annotations.names import Names, cannot_resolve
from tensorlike._guards.annotations.opening import Field, Hints, is_record
from tensorlike._match.instances import class_name
from tensorlike._match.patterns import (
    AGAIN,
    ALL,
    EACH,
    EITHER,
    FIELDS,
    IF_SET,
    INSTANCE,
    ITEMS,
    ITERABLE,
    KEYS,
    NO_ARRAY,
    OPTIONAL,
    OWN_NAMES,
    RECURSIVE,
    SPREAD,
    STREAM,
    UNRESOLVED,
    VALUES,
    Pattern,
    subpatterns,
    unrolled,
)
from tensorlike._spec.arrays import library_of
from tensorlike._spec.dtypes import FAMILIES, admits, short_name
from tensorlike._spec.spec import Spec, parsed_spec, spec_parts

_STREAMS: tuple[object, ...] = (
    abc.Iterator,
    abc.Generator,
    abc.AsyncIterable,
    abc.AsyncIterator,
    abc.AsyncGenerator,
)
_WHOLE_LIBRARY = ("Tensor", "ndarray", "Array", "array")  # unlike `Parameter`, or NumPy's scalars
_JAXTYPING_FAMILIES = {
    "Float": "floating", "Int": "signed", "UInt": "unsigned", "Integer": "integer",
    "Complex": "complex", "Inexact": "inexact", "Real": "real", "Num": "numeric",
}  # fmt: skip


class Reader:
    """Reads annotations written in one namespace. A missing name raises NameError unless `final`."""

    def __init__(self, names: Names, final: bool) -> None:
        self.hints: Hints = Hints(names, final)
        self._open: list[Hint] = []
        self._met_again: set[Hint] = set()

    def holds_specs(self, hint: Hint, through_records: bool = True) -> bool:
        """What cannot be resolved may hold one."""
        parts = self.hints.reachable([hint], through_records)
        return any(is_spec(part) or isinstance(part.origin, Unresolved) for part in parts)

    def may_hold_specs(self, annotations: abc.Iterable[object], through_records: bool = True) -> bool:
        """The same for annotations whose names need not exist yet."""
        try:
            return any(self.holds_specs(self.hints.of(part), through_records) for part in annotations)
        except NameError:
            return True

    def pattern(self, hint: Hint) -> "Pattern | None":
        """None if the hint says nothing that we check."""
        if not self.holds_specs(hint):
            return None
        if hint in self._open:
            self._met_again.add(hint)
            return AGAIN, str(self._open.index(hint))
        self._open.append(hint)
        pattern = self._read(hint)
        self._open.pop()
        if pattern is None or hint not in self._met_again:
            return pattern
        self._met_again.remove(hint)
        # With its first level in the open, a record can share a call's names.
        return unrolled((RECURSIVE, pattern, str(len(self._open))))

    def field_pattern(self, field: Field) -> "Pattern | None":
        pattern = self.pattern(field.hint)
        return optional(pattern) if pattern is not None and field.defaults_to_none else pattern

    def _read(self, hint: Hint) -> "Pattern | None":
        origin, arguments = hint
        inner = self.hints.opened(hint)
        if inner is not None:
            return self.pattern(inner)
        if isinstance(origin, Unresolved):
            return _unresolved(origin)
        if is_spec(hint):
            return _stated(origin)
        if origin is Annotated:
            return self._annotated(arguments[0], arguments[1:])
        if origin is Union:
            return self._union(self.hints.members(hint))
        if origin is abc.Iterable:
            return ITERABLE, self.pattern(arguments[0])
        if origin in _STREAMS:
            return STREAM, *map(self.pattern, (*arguments, ANY, ANY)[:3])
        container = self._container(hint, self.pattern)
        if container is not None:
            return container
        # What a generic class does not pass on to a field or a container describes something out of reach.
        fields, bases = self.hints.fields(hint) or [], self.hints.container_bases(hint)
        used = self.hints.reachable([*(field.hint for field in fields), *bases])
        for part in self.hints.reachable(argument for argument in arguments if argument not in used):
            if is_spec(part) and (part not in used or not (fields or bases)):
                raise _out_of_reach(hint)
        return _all([*map(self.pattern, bases), self._record(hint)])

    def _container(self, hint: Hint, read: "abc.Callable[[Hint], Pattern | None]") -> "Pattern | None":
        origin, arguments = hint
        if not (is_standard(origin) and arguments and issubclass(origin, abc.Collection)):
            return None
        if origin is tuple:
            return self._tuple(arguments, read)
        is_mapping = issubclass(origin, abc.Mapping)
        if len(arguments) != 1 + is_mapping or any(map(is_spec, self.hints.reachable(arguments[:-1]))):
            return None
        items = read(arguments[-1])
        return items and (VALUES if is_mapping else EACH, items)

    def _tuple(
        self, items: tuple[Hint, ...], read: "abc.Callable[[Hint], Pattern | None]"
    ) -> "Pattern | None":
        if items[-1:] == (Hint(...),):
            each = read(items[0])
            return each and (EACH, each)
        for index, item in enumerate(items):
            unpacked = self.hints.layers(item)[-1]
            if unpacked.origin is Unpack:
                inner = self.hints.layers(unpacked.arguments[0])[-1]
                more = inner.arguments if inner.origin is tuple else (ANY, Hint(...))  # or a TypeVarTuple
                if more[-1:] != (Hint(...),):
                    return self._tuple(items[:index] + more + items[index + 1 :], read)
                head, tail = ((ITEMS, *map(read, part)) for part in (items[:index], items[index + 1 :]))
                return SPREAD, head, read(more[0]), tail
        return ITEMS, *map(read, items)

    def _record(self, hint: Hint) -> "Pattern | None":
        members = []
        for field in self.hints.fields(hint) or ():
            # An instance does not keep an InitVar, so only a checked constructor can see it.
            pattern = None if field.is_init_only else self.field_pattern(field)
            if pattern is not None:
                members.append((field.name, (IF_SET, pattern) if field.may_be_absent else pattern))
        if not members:
            return None
        if typing_extensions.is_typeddict(hint.origin):
            return KEYS, *members
        return OWN_NAMES, (FIELDS, *members), *braced_names((FIELDS, *members))

    def _annotated(self, base: Hint, metadata: tuple[Hint, ...]) -> "Pattern | None":
        specs = [item.origin for item in metadata if isinstance(item.origin, Spec)]
        others = [self.pattern(item) for item in (base, *metadata) if not isinstance(item.origin, Spec)]
        if not specs:
            return _all(others)
        members = self._bases(base)
        for member in members:
            if isinstance(member.origin, Unresolved):
                raise cannot_resolve(member.origin.text, member.origin.cause)
        present = [member for member in members if member != NONE]
        arrays = [member for member in present if _library(member.origin) is not None]
        plain = [member for member in present if is_standard(member.origin) and member.origin is not object]
        if not arrays and any(issubclass(member.origin, abc.Iterable) for member in plain):
            raise SpecError(
                f"a Spec describes one tensor, not {text_of(base)}; write list[Annotated[Tensor, Spec(...)]]"
            )
        libraries = {_library(member.origin) for member in present if member not in plain}
        implied: dict[str, Any] = {"library": libraries.pop()} if len(libraries) == 1 else {}
        implied["optional"] = NONE in members
        texts = [spec_parts(Spec(**{**implied, **spec.options}))[0] for spec in specs]
        stated = _all([*others, *texts])
        # A number has no shape to check, but it must not get round a rule about values.
        if arrays and plain and all(parsed_spec(text).rules is None for text in texts):
            return EITHER, stated, *(self._plain(member) for member in plain)
        return stated

    def _bases(self, hint: Hint) -> list[Hint]:
        """The classes that a value may have, without what is said about them."""
        return [
            base
            for member in self.hints.members(hint)
            for base in (self._bases(member.arguments[0]) if member.origin is Annotated else [member])
        ]

    def _union(self, members: list[Hint]) -> "Pattern | None":
        present = sorted((member for member in members if member != NONE), key=self._generality)
        patterns = [self.pattern(member) for member in present]
        if not any(patterns):
            return None
        if len(present) > 1:
            pairs = list(zip(present, patterns, strict=True))
            patterns = [self._of_its_class(member, pattern) for member, pattern in pairs if pattern]
            patterns += [self._plain(member) or (NO_ARRAY,) for member, pattern in pairs if not pattern]
        merged = _either(patterns)
        return optional(merged) if NONE in members else merged

    def _generality(self, member: Hint) -> int:
        """Sorts records first, each before its bases, and leaves the other members in their order."""
        cls = self._bases(member)[0].origin
        return -len(cls.__mro__) if is_record(cls) and _is_nominal(cls) else 0

    def _of_its_class(self, member: Hint, pattern: Pattern) -> Pattern:
        """Two records may have the same fields, so in a union the class decides whose Specs hold."""
        cls = self._bases(member)[0].origin
        return (ALL, (INSTANCE, class_name(cls)), pattern) if self._generality(member) < 0 else pattern

    def _plain(self, hint: Hint, outer: tuple[Hint, ...] = ()) -> "Pattern | None":
        """Tells the values of a union's member that has no Spec from those of the others. None admits all."""
        if hint in outer:
            if isinstance(hint.origin, Quoted) and _is_generic(hint.origin):
                raise SpecError(
                    f"a Spec does not reach the type variable in the quoted {hint.origin.text!r}; "
                    "define the alias with TypeAliasType or a `type` statement"
                )
            return None
        patterns: list[Pattern | None] = []
        for member in self._bases(hint):
            cls = member.origin
            container = self._container(member, lambda part: self._plain(part, (*outer, hint)))
            if _library(cls) is not None and cls.__name__ in _WHOLE_LIBRARY:
                patterns.append(str(Spec(library=_library(cls))))
            elif container is not None or cls in (Any, object):
                patterns.append(container)
            elif isinstance(cls, type) and _is_nominal(cls) and cls is not abc.Iterable:
                patterns.append((INSTANCE, class_name(cls)))
            else:
                patterns.append((NO_ARRAY,))
        return _either(patterns) if all(patterns) else None


def _is_generic(quoted: Quoted) -> bool:
    parameters = getattr(quoted.names.evaluate(quoted.text, final=True), "__parameters__", ())
    return bool(parameters) and not quoted.variables and "[" in quoted.text


def _is_nominal(cls: type[Any]) -> bool:
    return not (typing_extensions.is_typeddict(cls) or typing_extensions.is_protocol(cls) or is_pytree(cls))


def _all(patterns: "abc.Iterable[Pattern | None]") -> "Pattern | None":
    parts = [part for part in patterns if part]
    return (ALL, *parts) if len(parts) > 1 else next(iter(parts), None)


def _either(patterns: "abc.Iterable[Pattern | None]") -> Pattern:
    parts = [*dict.fromkeys(part for part in patterns if part)]
    return parts[0] if len(parts) == 1 else (EITHER, *parts)


def _out_of_reach(hint: Hint) -> SpecError:
    advice = "guard the tensors where they come out of it"
    if hint.origin is abc.Callable:
        advice = "put @checked on the function that is passed"
    elif is_pytree(hint.origin):
        advice = "validate the tree with a Schema"
    return SpecError(
        f"@checked looks inside containers, records and iterators, but not inside {text_of(hint)}; "
        f"write a plain Tensor there, and {advice}"
    )


def _unresolved(missing: Unresolved) -> Pattern:
    with contextlib.suppress(SyntaxError):
        if any(
            isinstance(node, (ast.Call, ast.Constant)) and getattr(node, "value", 0) not in (None, ...)
            for node in ast.walk(ast.parse(missing.text))
        ):
            raise cannot_resolve(missing.text, missing.cause) from None
    problem = str(cannot_resolve(missing.text, missing.cause))
    warnings.warn(f"{problem}. Until then it admits no tensor", stacklevel=2)
    return UNRESOLVED, problem


def _stated(origin: Any) -> str:
    if isinstance(origin, Spec):
        raise SpecError(f"write Annotated[Tensor, {origin!r}] rather than a bare Spec")
    if origin is SCHEMA:
        raise SpecError("a Schema is no annotation; call its validate(), or annotate with a SchemaModel")
    if is_pytree(origin):
        raise SpecError(
            f"@checked cannot compare the PyTree structure {origin.structure!r}; "
            "leave the name out, and call assert_same_structure"
        )
    if is_jaxtyping(origin, "AbstractDtype") or not hasattr(origin, "dim_str"):
        raise SpecError(f'{origin.__name__} needs an array type and a shape, as in Float[Tensor, "..."]')
    return _from_jaxtyping(origin)


def _library(annotation: Any) -> str | None:
    cls = get_origin(annotation) or annotation
    if is_jaxtyping(cls, "AbstractArray"):
        return _library(getattr(cls, "array_type", None))
    return library_of(cls) if isinstance(cls, type) and cls is not types.NoneType else None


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
        return parsed_spec(pattern).braced_names()
    inner = [] if pattern[0] == OWN_NAMES else subpatterns(pattern)
    return list(dict.fromkeys(name for part in inner for name in braced_names(part)))

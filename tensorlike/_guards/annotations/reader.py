"""Turns hints into patterns. A Spec in a place that no pattern can reach is refused."""

import ast
import contextlib
import types
import warnings
from collections import abc
from typing import Annotated, Any, TypeAlias, Union, get_origin

from typing_extensions import Unpack, is_protocol, is_typeddict

from tensorlike._base.errors import SpecError
from tensorlike._guards.annotations import hints
from tensorlike._guards.annotations.hints import ANY, NONE, Hint, Quoted, Unresolved, is_spec, text_of
from tensorlike._guards.annotations.namespaces import HintNamespace
from tensorlike._guards.annotations.resolver import HintResolver, RecordField, has_declared_fields, is_record
from tensorlike._match import patterns as tags
from tensorlike._match.instances import class_name
from tensorlike._match.patterns import ParsedPattern, Pattern, subpatterns, unrolled
from tensorlike._spec.arrays import library_of
from tensorlike._spec.dtypes import FAMILIES, admits, short_name
from tensorlike._spec.spec import Spec, parsed_spec

_Read: TypeAlias = "abc.Callable[[Hint], Pattern | None]"

_WHOLE_LIBRARY = ("Tensor", "ndarray", "Array", "array")  # unlike `Parameter`, or NumPy's scalars
_JAXTYPING_FAMILIES = {
    "Float": "floating", "Int": "signed", "UInt": "unsigned", "Integer": "integer",
    "Complex": "complex", "Inexact": "inexact", "Real": "real", "Num": "numeric",
}  # fmt: skip


class PatternReader(HintResolver):
    """A resolver that also makes the pattern of a hint."""

    def __init__(self, namespace: HintNamespace | None = None, final: bool = True) -> None:
        super().__init__(namespace, final)
        self.record_classes: dict[object, type[object]] = {}  # of the patterns so far, by `record_key`
        self._reading: list[Hint] = []
        self._met_again: set[Hint] = set()

    def holds_specs(self, hint: Hint, through_records: bool = True) -> bool:
        """Whether a value of this type has anything to check. What cannot be resolved may have."""
        parts = self.reachable([hint], through_records)
        return any(is_spec(part) or isinstance(part.origin, Unresolved) for part in parts)

    def may_hold_specs(self, annotations: abc.Iterable[object], through_records: bool = True) -> bool:
        """`holds_specs`, for annotations whose names need not exist yet."""
        try:
            return any(self.holds_specs(self.hint(part), through_records) for part in annotations)
        except NameError:
            return True

    def refuse_foreign_arrays(self, hint: Hint) -> None:
        """jaxtyping takes any class that has a shape and a dtype, but the matcher needs an adapter for it."""
        for part in self.reachable([hint], through_records=False):
            cls = getattr(part.origin, "array_type", None) if is_spec(part) else None
            if isinstance(cls, type) and cls not in (Any, object) and _is_nominal(cls) and not _library(cls):
                raise SpecError(f"{cls.__name__} is no array that tensorlike has an adapter for")

    def pattern(self, hint: Hint) -> "Pattern | None":
        """What a value of this type must be like; None if the hint says nothing that we check."""
        if not self.holds_specs(hint):
            return None
        if hint in self._reading:
            self._met_again.add(hint)
            return tags.AGAIN, str(self._reading.index(hint))
        self._reading.append(hint)
        pattern = self._read(hint)
        self._reading.pop()
        if pattern is None or hint not in self._met_again:
            return pattern
        self._met_again.remove(hint)
        # With its first level in the open, a record can share a call's names.
        return unrolled((tags.RECURSIVE, pattern, str(len(self._reading))))

    def field_pattern(self, field: RecordField) -> "Pattern | None":
        pattern = self.pattern(field.hint)
        return optional(pattern) if pattern is not None and field.defaults_to_none else pattern

    def _read(self, hint: Hint) -> "Pattern | None":
        origin, arguments = hint
        inner = self.opened(hint)
        if inner is not None:
            return self.pattern(inner)
        if isinstance(origin, Unresolved):
            return _unresolved(origin)
        if is_spec(hint):
            return _from_jaxtyping(origin)
        if origin is Annotated:
            return self._annotated(arguments[0], arguments[1:])
        if origin is Union:
            return self._union(self.members(hint))
        if origin is abc.Iterable:
            return tags.ITERABLE, self.pattern(arguments[0])
        if origin in (abc.Iterator, abc.Generator, abc.AsyncIterable, abc.AsyncIterator, abc.AsyncGenerator):
            return tags.STREAM, *map(self.pattern, (*arguments, ANY, ANY)[:3])
        container = self._container(hint, self.pattern)
        if container is not None:
            return container
        # What a generic class does not pass on to a field or a container describes something out of reach.
        fields, bases = self.fields(hint), self.container_bases(hint)
        used = self.reachable([*(field.hint for field in fields), *bases])
        for part in self.reachable(argument for argument in arguments if argument not in used):
            if is_spec(part) and (part not in used or not (fields or bases)):
                raise _out_of_reach(hint)
        return _all([*map(self.pattern, bases), self._record(hint)])

    def _container(self, hint: Hint, read: _Read) -> "Pattern | None":
        origin, arguments = hint
        if not (arguments and hints.is_standard(origin, abc.Collection)):
            return None
        if origin is tuple:
            return self._tuple(arguments, read)
        is_mapping = hints.is_standard(origin, abc.Mapping)
        if len(arguments) != 1 + is_mapping or any(map(is_spec, self.reachable(arguments[:-1]))):
            return None
        items = read(arguments[-1])
        return items and (tags.VALUES if is_mapping else tags.EACH, items)

    def _tuple(self, items: tuple[Hint, ...], read: _Read) -> "Pattern | None":
        if items[-1:] == (Hint(...),):
            each = read(items[0])
            return each and (tags.EACH, each)
        for index, item in enumerate(items):
            unpacked = self.layers(item)[-1]
            if unpacked.origin is Unpack:
                inner = self.layers(unpacked.arguments[0])[-1]
                more = inner.arguments if inner.origin is tuple else (ANY, Hint(...))  # or a TypeVarTuple
                if more[-1:] != (Hint(...),):
                    return self._tuple(items[:index] + more + items[index + 1 :], read)
                head, tail = ((tags.ITEMS, *map(read, part)) for part in (items[:index], items[index + 1 :]))
                return tags.SPREAD, head, read(more[0]), tail
        return tags.ITEMS, *map(read, items)

    def _record(self, hint: Hint) -> "Pattern | None":
        members: list[Pattern] = []
        for field in self.fields(hint):
            # An instance does not keep an InitVar, so only a checked constructor can see it.
            pattern = None if field.is_init_only else self.field_pattern(field)
            if pattern is not None:
                members.append((field.name, (tags.IF_SET, pattern) if field.may_be_absent else pattern))
        if not members:
            return None
        members.sort(key=lambda member: has_named_index((tags.FIELDS, member)))
        if is_typeddict(hint.origin):
            return tags.KEYS, *members
        fields: Pattern = (tags.FIELDS, *members)
        if has_declared_fields(cls := hint.origin):
            self.record_classes.setdefault(record_key(fields), cls)
        return tags.OWN_NAMES, fields, *braced_names(fields)

    def _annotated(self, base: Hint, metadata: tuple[Hint, ...]) -> "Pattern | None":
        specs = [item.origin for item in metadata if isinstance(item.origin, Spec)]
        others = [self.pattern(item) for item in (base, *metadata) if not isinstance(item.origin, Spec)]
        if not specs:
            return _all(others)
        members = self.classes(base)
        for member in members:
            if isinstance(missing := member.origin, Unresolved):
                raise _cannot_resolve(missing)
        present = [member for member in members if member != NONE]
        arrays = [member for member in present if _library(member.origin) is not None]
        plain = [each for each in present if hints.is_standard(each.origin) and each.origin is not object]
        if not arrays and any(hints.is_standard(member.origin, abc.Iterable) for member in plain):
            raise SpecError(
                f"a Spec describes one tensor, not {text_of(base)}; write list[Annotated[Tensor, Spec(...)]]"
            )
        libraries = {_library(member.origin) for member in present if member not in plain}
        library = libraries.pop() if len(libraries) == 1 else None
        implied = {"library": library, "optional": NONE in members}
        texts = [str(Spec(**{**implied, **spec.options})) for spec in specs]
        stated = _all([*others, *texts])
        # A number has no shape to check, but it must not get round a rule about values.
        if arrays and plain and all(parsed_spec(text).rules is None for text in texts):
            return tags.EITHER, stated, *(self._plain(member) for member in plain)
        return stated

    def _union(self, members: list[Hint]) -> "Pattern | None":
        # Records come first, each before its bases, and the other members keep their order.
        present = sorted((member for member in members if member != NONE), key=self._depth, reverse=True)
        patterns = [self.pattern(member) for member in present]
        if not any(patterns):
            return None
        if len(present) > 1:
            pairs = list(zip(present, patterns, strict=True))
            patterns = [self._of_its_class(member, pattern) for member, pattern in pairs if pattern]
            patterns += [self._plain(member) or (tags.NO_ARRAY,) for member, pattern in pairs if not pattern]
        merged = _either(patterns)
        return optional(merged) if NONE in members else merged

    def _depth(self, member: Hint) -> int:
        """The length of a record's MRO; 0 for a member that `isinstance` cannot tell as a record."""
        cls = self.classes(member)[0].origin
        return len(cls.__mro__) if is_record(cls) and _is_nominal(cls) else 0

    def _of_its_class(self, member: Hint, pattern: Pattern) -> Pattern:
        """Two records may have the same fields, so in a union the class decides whose Specs hold."""
        cls = self.classes(member)[0].origin
        if is_record(cls) and _is_nominal(cls):
            return tags.ALL, (tags.INSTANCE, class_name(cls)), pattern
        return pattern

    def _plain(self, hint: Hint, outer: tuple[Hint, ...] = ()) -> "Pattern | None":
        """Tells the values of a union's member that has no Spec from those of the others. None admits all."""
        if hint in outer:
            if isinstance(quoted := hint.origin, Quoted) and _is_generic(quoted):
                raise SpecError(
                    f"a Spec does not reach the type variable in the quoted {quoted.text!r}; "
                    "define the alias with TypeAliasType or a `type` statement"
                )
            return None
        patterns: list[Pattern | None] = []
        for member in self.classes(hint):
            cls = member.origin
            container = self._container(member, lambda part: self._plain(part, (*outer, hint)))
            if _library(cls) is not None and text_of(Hint(cls)) in _WHOLE_LIBRARY:
                patterns.append(str(Spec(library=_library(cls))))
            elif container is not None or cls in (ANY.origin, object):
                patterns.append(container)
            elif isinstance(cls, type) and _is_nominal(cls) and cls is not abc.Iterable:
                patterns.append((tags.INSTANCE, class_name(cls)))
            else:
                patterns.append((tags.NO_ARRAY,))
        return _either(patterns) if all(patterns) else None


def _is_generic(quoted: Quoted) -> bool:
    parameters = getattr(quoted.namespace.evaluate(quoted.text, final=True), "__parameters__", ())
    return bool(parameters) and not quoted.variables and "[" in quoted.text


def _is_nominal(cls: type[object]) -> bool:
    """Whether `isinstance` tells its instances."""
    return not (is_typeddict(cls) or is_protocol(cls) or hints.is_pytree(cls))


def _all(patterns: "abc.Iterable[Pattern | None]") -> "Pattern | None":
    parts = [part for part in patterns if part]
    return (tags.ALL, *parts) if len(parts) > 1 else next(iter(parts), None)


def _either(patterns: "abc.Iterable[Pattern | None]") -> Pattern:
    parts = [*dict.fromkeys(part for part in patterns if part)]
    return parts[0] if len(parts) == 1 else (tags.EITHER, *parts)


def _out_of_reach(hint: Hint) -> SpecError:
    advice = "guard the tensors where they come out of it"
    if hint.origin is abc.Callable:
        advice = "put @checked on the function that is passed"
    elif hints.is_pytree(hint.origin):
        advice = "validate the tree with a Schema"
    return SpecError(
        f"@checked looks inside containers, records and iterators, but not inside {text_of(hint)}; "
        f"write a plain Tensor there, and {advice}"
    )


def _cannot_resolve(missing: Unresolved) -> SpecError:
    return SpecError(
        f"cannot resolve the annotation {missing.text!r}: {missing.cause}; "
        "import it outside `if TYPE_CHECKING`"
    )


def _unresolved(missing: Unresolved) -> Pattern:
    with contextlib.suppress(SyntaxError):
        if any(
            isinstance(node, (ast.Call, ast.Constant)) and getattr(node, "value", 0) not in (None, ...)
            for node in ast.walk(ast.parse(missing.text))
        ):
            raise _cannot_resolve(missing) from None
    problem = str(_cannot_resolve(missing))
    warnings.warn(f"{problem}. Until then it admits no tensor", stacklevel=2)
    return tags.UNRESOLVED, problem


def _library(annotation: object) -> str | None:
    cls = get_origin(annotation) or annotation
    if hints.is_jaxtyping(cls, "AbstractArray"):
        return _library(getattr(cls, "array_type", None))
    return library_of(cls) if isinstance(cls, type) and cls is not types.NoneType else None


def _from_jaxtyping(origin: Any) -> str:
    """The Spec of a jaxtyping annotation. Whatever else `is_spec` admits is a mistake."""
    if isinstance(origin, Spec):
        raise SpecError(f"write Annotated[Tensor, {origin!r}] rather than a bare Spec")
    if origin is hints.SCHEMA:
        raise SpecError("a Schema is no annotation; call its validate(), or annotate with a SchemaModel")
    if hints.is_pytree(origin):
        raise SpecError(
            f"@checked cannot compare the PyTree structure {origin.structure!r}; "
            "leave the name out, and call assert_same_structure"
        )
    if hints.is_jaxtyping(origin, "AbstractDtype") or not hasattr(origin, "dim_str"):
        raise SpecError(f'{origin.__name__} needs an array type and a shape, as in Float[Tensor, "..."]')
    names = origin.dtypes if isinstance(origin.dtypes, tuple) else None  # else it is `Shaped`
    if names is not None and not all(isinstance(name, str) for name in names):
        raise SpecError(f"{origin.__name__} matches dtypes by regular expression; list their names instead")
    family = _JAXTYPING_FAMILIES.get(origin.dtype.__name__, "")
    if names is not None and family in FAMILIES and names == origin.dtype.dtypes:
        names = (family,) if all(admits((family,), short_name(name)) for name in names) else names
    return str(Spec(origin.dim_str, dtype=names, library=_library(origin.array_type)))


def has_named_index(pattern: Pattern) -> bool:
    """Whether it holds indices whose size is a name, so that what binds the name must be checked first."""
    return any(spec.index_axis() is not None for spec in ParsedPattern(pattern).specs())


def record_key(fields: Pattern) -> object:
    """What tells a FIELDS pattern from others, however far a recursion in it has been unrolled."""
    return tuple((key, isinstance(part, str) and part) for key, _, part in ParsedPattern(fields).children())


def optional(pattern: Pattern) -> Pattern:
    if isinstance(pattern, str):
        return str(Spec.parse(pattern).replace(optional=True))
    return pattern if pattern[0] == tags.OPTIONAL else (tags.OPTIONAL, pattern)


def braced_names(pattern: Pattern) -> list[str]:
    """The `{...}` that the owner of `pattern` must supply."""
    if isinstance(pattern, str):
        return parsed_spec(pattern).braced_names()
    inner = [] if pattern[0] == tags.OWN_NAMES else subpatterns(pattern)
    return list(dict.fromkeys(name for part in inner for name in braced_names(part)))

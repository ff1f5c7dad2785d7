"""One form for the many ways to write a type: generics, unions, type variables and so on."""

import dataclasses
import inspect
import sys
import types
import typing
from collections import abc
from typing import Annotated, Any, NamedTuple, TypeGuard, TypeVar, Union, get_args, get_origin

import torch
import typing_extensions
from typing_extensions import TypeAliasType, Unpack

from tensorlike._guards.annotations.namespaces import HintNamespace
from tensorlike._spec.spec import Spec

SCHEMA = "a Schema"  # the origin that stands for any


class Hint(NamedTuple):
    """A hashable annotation. Aliases, quotes and records stay closed, since they may contain themselves.

    `Annotated` has its base and then its metadata as arguments, and a Spec is the origin of its own Hint.
    """

    origin: object
    arguments: "tuple[Hint, ...]" = ()


ANY = Hint(Any)
NONE = Hint(types.NoneType)
Variables = tuple[tuple[object, Hint], ...]  # what each type variable stands for


@dataclasses.dataclass(frozen=True)
class Quoted:
    """The origin of an annotation that is still text."""

    text: str
    variables: Variables
    module: int  # tells the same text in two modules apart
    namespace: HintNamespace = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True)
class Unresolved:
    """The origin of an annotation that could not be evaluated."""

    text: str
    cause: str


def is_standard(cls: object, base: type[object] = object) -> bool:
    """Whether it is a subclass of `base` among the built-in classes and the standard collections."""
    modules = ("builtins", "collections", "collections.abc")
    return isinstance(cls, type) and cls.__module__ in modules and issubclass(cls, base)


def is_alias(origin: object) -> TypeGuard[TypeAliasType]:
    """Whether it is a type alias or a NewType. `typing` and `typing_extensions` each have their own."""
    return type(origin).__name__ in ("TypeAliasType", "NewType")


def is_jaxtyping(origin: object, base: str) -> bool:
    jaxtyping = sys.modules.get("jaxtyping")
    return jaxtyping is not None and isinstance(origin, type) and issubclass(origin, getattr(jaxtyping, base))


def is_pytree(origin: object) -> bool:
    """Whether it is jaxtyping's PyTree. It goes by name, since asking for the class would import JAX."""
    return isinstance(origin, type) and type(origin).__name__ == "_MetaPyTree"


def is_spec(hint: Hint) -> bool:
    """Whether it is a statement about tensors, ours or jaxtyping's, well formed or not."""
    origin = hint.origin
    return (
        _is_spec_or_schema(origin)
        or is_jaxtyping(origin, "AbstractArray")
        or is_jaxtyping(origin, "AbstractDtype")
        or (is_pytree(origin) and getattr(origin, "structure", None) is not None)
    )


def _is_spec_or_schema(value: object) -> bool:
    is_schema = (type(value).__module__.partition(".")[0], type(value).__name__) == ("tensorlike", "Schema")
    return isinstance(value, Spec) or value is SCHEMA or is_schema


def hint_of(annotation: object, namespace: HintNamespace, variables: Variables = ()) -> Hint:
    def hints(parts: abc.Iterable[object]) -> tuple[Hint, ...]:
        return tuple(item for part in parts for item in _spliced(hint_of(part, namespace, variables)))

    origin: object = get_origin(annotation)
    arguments = get_args(annotation)
    if annotation is None:
        return NONE
    if isinstance(annotation, typing.ForwardRef):
        module = sys.modules.get(annotation.__forward_module__ or "")
        home = namespace if module is None else namespace._replace(globals_=vars(module))
        return hint_of(annotation.__forward_arg__, home, variables)
    if isinstance(annotation, str):
        return Hint(Quoted(annotation, variables, id(namespace.globals_), namespace))
    # The backports of `Unpack` and `TypeVarTuple` fool `isinstance`.
    if isinstance(annotation, TypeVar) and type(annotation) is TypeVar:
        return _variable(annotation, namespace.inside(annotation), dict(variables[::-1]).get(annotation))
    if isinstance(annotation, dataclasses.InitVar):
        return Hint(dataclasses.InitVar, hints([annotation.type]))
    if origin is Annotated:
        return Hint(Annotated, hints([arguments[0], *filter(_may_hold_specs, arguments[1:])]))
    if origin in (typing.Literal, typing_extensions.Literal):
        return Hint(Union, hints(dict.fromkeys(type(value) for value in arguments)))
    if origin is not None:
        is_unpack = origin in (Unpack, getattr(typing, "Unpack", Unpack))
        hint = Hint(Union if origin is types.UnionType else Unpack if is_unpack else origin, hints(arguments))
        return Hint(Unpack, (hint,)) if getattr(annotation, "__unpacked__", False) is True else hint
    if isinstance(annotation, (list, tuple, set, dict)):  # no type, but Specs inside must not go unseen
        parts = annotation.values() if isinstance(annotation, dict) else annotation
        return Hint(ANY.origin, hints(part for part in parts if not isinstance(part, str)))
    if is_pytree(annotation) and (leaf := getattr(annotation, "leaftype", ...)) is not ...:
        return Hint(annotation, hints([leaf]))
    if annotation is inspect.Parameter.empty or annotation is ANY.origin:
        return ANY
    if isinstance(annotation, (type, torch.dtype, Spec)) or annotation is ... or is_alias(annotation):
        return Hint(annotation)
    if _is_spec_or_schema(annotation):
        return Hint(SCHEMA)
    return next((hint for variable, hint in variables if variable is annotation), ANY)  # a TypeVarTuple


def _may_hold_specs(metadata: object) -> bool:
    if isinstance(metadata, (list, tuple, set, dict)):
        return any(map(_may_hold_specs, metadata.values() if isinstance(metadata, dict) else metadata))
    return (
        _is_spec_or_schema(metadata)
        or get_origin(metadata) is not None
        or isinstance(metadata, (type, typing.ForwardRef))
    )


def _spliced(hint: Hint) -> tuple[Hint, ...]:
    """`*tuple[A, B]` is `A, B`."""
    inner = hint.arguments[0] if hint.origin is Unpack else ANY
    is_fixed = inner.origin is tuple and Hint(...) not in inner.arguments
    return inner.arguments if is_fixed else (hint,)


def _variable(variable: TypeVar, namespace: HintNamespace, given: Hint | None) -> Hint:
    """What a type variable stands for: the argument `given` for it, within its bound."""
    if variable.__bound__ is None:
        options = tuple(hint_of(option, namespace) for option in variable.__constraints__)
        return given or (Hint(Union, options) if options else ANY)
    bound = hint_of(variable.__bound__, namespace)
    if given is None or given == bound or (given.origin is Annotated and bound in given.arguments):
        return given or bound
    return Hint(Annotated, (given, bound)) if bound.origin is Annotated or is_spec(bound) else given


def bound_variables(parameters: object, generic: Hint, namespace: HintNamespace) -> Variables:
    """Pairs the `parameters` of a generic with its arguments, or else with their defaults."""
    pending = list(generic.arguments)
    variables: Variables = ()
    parameters = parameters if isinstance(parameters, tuple) else ()
    for index, parameter in enumerate(parameters):
        if type(parameter).__name__ == "TypeVarTuple" and generic.arguments:
            count = max(len(generic.arguments) - len(parameters) + 1, 0)
            pending[index : index + count] = [Hint(tuple, tuple(pending[index : index + count]))]
        if index < len(pending):
            variables += ((parameter, pending[index]),)
        elif getattr(parameter, "has_default", bool)():
            variables += ((parameter, hint_of(parameter.__default__, namespace, variables)),)
    return variables


def text_of(hint: Hint) -> str:
    origin = hint.origin
    if isinstance(origin, (Quoted, Unresolved)):
        return origin.text
    name = "..." if origin is ... else getattr(origin, "__name__", None) or repr(origin)
    has_own_text = not hint.arguments or is_pytree(origin)
    return name if has_own_text else f"{name}[{', '.join(map(text_of, hint.arguments))}]"
